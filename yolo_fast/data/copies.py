"""Knowing a photo by its content, after renaming, resizing and recompression.

Two images are copies if no value of their thumbnails differs by more than resampling and JPEG explain. The
largest difference counts, so one object that moved tells two frames apart. A thumbnail can be viewed, and so
is never saved: hashes.py has what checkpoints store.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from yolo_fast.data.dataset import Sample
from yolo_fast.data.images import Picture

DECODED_SIDE = 128  # enough for the thumbnail
VALUES = 384  # of a thumbnail: 16 x 16 of luma, and twice 8 x 8 of chroma
SIDE_UNIT = 8  # pixels
_TREES, _LEAF = 8, 8


def thumbnail(picture: Picture, path: Path, checksum: int) -> bytes:
    luma, *chroma = picture.image.resize((16, 16), Image.Resampling.BILINEAR).convert("YCbCr").split()
    planes = [np.asarray(plane) for plane in (luma, *(plane.reduce(2) for plane in chroma))]
    contrast = max(map(np.ptp, planes))
    if contrast > 8:
        return b"".join(plane.tobytes() for plane in planes)
    # A featureless image is known by its bytes, and a blank one by its name too.
    identity = checksum.to_bytes(4) + os.fsencode("" if contrast else path.stem)
    return hashlib.shake_128(identity).digest(VALUES)


def as_records(samples: Sequence[Sample]) -> np.ndarray:
    """What is compared of each image: the thumbnail's values, a checksum of the boxes, and the short side."""
    records = np.zeros(len(samples), [("values", np.uint8, VALUES), ("boxes", np.uint32), ("side", np.uint8)])
    for at, sample in enumerate(samples):
        boxes = zlib.crc32(np.sort(sample.boxes.round().astype("<i8"), axis=0).tobytes())
        side = min(max(min(sample.size) // SIDE_UNIT, 3), 255)
        records[at] = np.frombuffer(sample.thumbnail, np.uint8), boxes, side
    return records


class Copies:
    """Which of these samples are copies of each other."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        records = as_records(samples)
        # Equal images share a node, as do those that Roboflow names after one photo. Pairs join the nodes.
        unique, inverse = np.unique(records.view(f"V{records.itemsize}"), return_inverse=True)
        nodes, photos = np.arange(len(unique)), dict[str, int]()
        for at, sample in zip(inverse, samples, strict=True):
            photo, is_roboflows, _ = sample.path.name.partition(".rf.")
            nodes[at] = photos.setdefault(photo, nodes[at]) if is_roboflows else nodes[at]
        pairs = _near_pairs(unique.view(records.dtype)) if len(unique) > 1 else []
        self._nodes, self._pairs = nodes[inverse], nodes[np.vstack([np.zeros((0, 2), int), *pairs])]

    def of(self, originals: Iterable[int]) -> np.ndarray:
        """For each image, whether it is one of those at these positions, or a copy of one."""
        marked = np.zeros(len(self._nodes), bool)
        marked[self._nodes[list(originals)]] = True
        marked[self._pairs[marked[self._pairs].any(axis=1)]] = True
        return marked[self._nodes]

    def groups(self) -> list[int]:
        """A number for each image, shared with its copies and with theirs in turn."""
        parents = list(range(len(self._nodes)))

        def root(at: int) -> int:
            while parents[at] != at:
                parents[at] = parents[parents[at]]
                at = parents[at]
            return at

        for a, b in np.unique(self._pairs, axis=0).tolist():
            parents[root(a)] = root(b)
        return [root(at) for at in self._nodes.tolist()]


def _tolerances(records: np.ndarray) -> np.ndarray:
    """How far each value of a thumbnail may be off: by noise, and by a shift of a pixel across an edge."""
    values, sides = records["values"], SIDE_UNIT * records["side"][:, None].astype(np.float32)
    slopes = []
    for planes in (values[:, :256].reshape(-1, 1, 16, 16), values[:, 256:].reshape(-1, 2, 8, 8)):
        padded = np.pad(planes, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
        around = [np.roll(padded, step, axis)[..., 1:-1, 1:-1] for step in (-1, 0, 1) for axis in (2, 3)]
        slopes.append(np.ptp(around, axis=0).reshape(len(records), -1))
    return (3 + (400 + np.float32(12) * np.hstack(slopes)) / sides).astype(np.uint8)


def _near_pairs(records: np.ndarray) -> Iterator[np.ndarray]:
    """The pairs that are copies. Only neighbours in random projection trees are compared: O(n log² n)."""
    count, random, tolerances = len(records), np.random.default_rng(0), _tolerances(records)
    points, depth = records["values"].astype(np.float32), (count // _LEAF).bit_length() + 1
    for _ in range(_TREES):
        ranks = np.zeros(count, np.int64)
        for level, projections in enumerate(random.standard_normal((depth, VALUES), np.float32) @ points.T):
            order = np.lexsort((projections, (ranks << level) // count))  # halve each node at its median
            ranks[order] = np.arange(count)
        rows, allowed = records[order], tolerances[order]
        for step in range(1, _LEAF):
            a, b = rows[:-step], rows[step:]
            gaps = np.maximum(a["values"], b["values"]) - np.minimum(a["values"], b["values"])
            near = np.flatnonzero((gaps <= np.maximum(allowed[:-step], allowed[step:])).all(axis=1))
            a, b, gaps = a[near], b[near], gaps[near]
            # Between frames of one size with other boxes, a difference in few places is a small object.
            is_local = gaps.max(axis=1) > 1 + 32 * gaps.mean(axis=1)
            near = near[~(is_local & (a["side"] == b["side"]) & (a["boxes"] != b["boxes"]))]
            yield np.column_stack([order[near], order[near + step]])
