"""Knowing a photo by its content, after renaming, resizing and recompression.

An image's hash is a thumbnail. Two images are copies if no value of their thumbnails differs by more than
resampling and JPEG explain. The largest difference counts, so one object that moved tells two frames apart.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from yolo_fast.data.dataset import Sample
from yolo_fast.data.images import Picture

DECODED_SIDE = 128  # enough for the thumbnail

# A hash is 16 x 16 of luma and twice 8 x 8 of chroma, then a checksum of the boxes, then the short side.
# Checkpoints store hashes, so a change here needs a migration.
_PIXELS, _BOXES, _SIDE, HASH_BYTES = slice(0, 384), slice(384, 388), 388, 389
_SIDE_UNIT = 8  # pixels
_TREES, _LEAF = 8, 8


def thumbnail(picture: Picture, path: Path, checksum: int) -> bytes:
    luma, *chroma = picture.image.resize((16, 16), Image.Resampling.BILINEAR).convert("YCbCr").split()
    planes = [np.asarray(plane) for plane in (luma, *(plane.reduce(2) for plane in chroma))]
    contrast = max(map(np.ptp, planes))
    if contrast > 8:
        return b"".join(plane.tobytes() for plane in planes)
    # A featureless image is known by its bytes, and a blank one by its name too.
    return hashlib.shake_128(checksum.to_bytes(4) + os.fsencode("" if contrast else path.stem)).digest(
        _PIXELS.stop
    )


def image_hashes(samples: Sequence[Sample]) -> np.ndarray:
    """uint8 ``[len(samples), HASH_BYTES]``."""
    hashes = np.zeros((len(samples), HASH_BYTES), np.uint8)
    for row, sample in zip(hashes, samples, strict=True):
        row[_PIXELS] = np.frombuffer(sample.thumbnail, np.uint8)
        row[_BOXES] = list(
            zlib.crc32(np.sort(sample.boxes.round().astype(np.int64), axis=0).tobytes()).to_bytes(4)
        )
        row[_SIDE] = min(min(sample.size) // _SIDE_UNIT, 255)
    return hashes


def merge(known: bytes, samples: Sequence[Sample]) -> bytes:
    """Stored hashes with those of these samples, each once."""
    return np.unique(np.frombuffer(known + image_hashes(samples).tobytes(), f"V{HASH_BYTES}")).tobytes()


class Copies:
    """Which of these samples, followed by the images of these ``known`` hashes, are copies of each other."""

    def __init__(self, samples: Sequence[Sample], known: bytes = b"") -> None:
        rows = np.frombuffer(image_hashes(samples).tobytes() + known, f"V{HASH_BYTES}")
        unique, inverse = np.unique(rows, return_inverse=True)
        nodes, photos = np.arange(len(unique)), dict[str, int]()
        for at, sample in zip(inverse, samples, strict=False):
            photo, is_roboflows, _ = sample.path.name.partition(".rf.")  # as it names augmented copies
            nodes[at] = photos.setdefault(photo, nodes[at]) if is_roboflows else nodes[at]
        pairs = _near_pairs(unique.view(np.uint8).reshape(-1, HASH_BYTES)) if len(unique) > 1 else []
        self._nodes, self._pairs = nodes[inverse], nodes[np.vstack([np.zeros((0, 2), int), *pairs])]

    def of(self, originals: Sequence[int]) -> np.ndarray:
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


def _tolerances(hashes: np.ndarray) -> np.ndarray:
    """How far each value of a thumbnail may be off: by noise, and by a shift of a pixel across an edge."""
    sides = _SIDE_UNIT * hashes[:, _SIDE, None].clip(3).astype(np.float32)
    slopes = []
    for planes in (hashes[:, :256].reshape(-1, 1, 16, 16), hashes[:, 256:384].reshape(-1, 2, 8, 8)):
        padded = np.pad(planes, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
        around = [np.roll(padded, step, axis)[..., 1:-1, 1:-1] for step in (-1, 0, 1) for axis in (2, 3)]
        slopes.append(np.ptp(around, axis=0).reshape(len(hashes), -1))
    return (3 + (400 + np.float32(12) * np.hstack(slopes)) / sides).astype(np.uint8)


def _near_pairs(hashes: np.ndarray) -> Iterator[np.ndarray]:
    """Pairs of rows that are copies. Only neighbours in random projection trees are compared: O(n log² n)."""
    count, random, tolerances = len(hashes), np.random.default_rng(0), _tolerances(hashes)
    pixels, depth = hashes[:, _PIXELS].astype(np.float32), (count // _LEAF).bit_length() + 1
    for _ in range(_TREES):
        ranks = np.zeros(count, np.int64)
        for level, values in enumerate(random.standard_normal((depth, _PIXELS.stop), np.float32) @ pixels.T):
            order = np.lexsort((values, (ranks << level) // count))  # halve each node at its median
            ranks[order] = np.arange(count)
        rows, allowed = hashes[order], tolerances[order]
        for step in range(1, _LEAF):
            gaps = np.maximum(rows[:-step], rows[step:]) - np.minimum(rows[:-step], rows[step:])
            near = np.flatnonzero(
                (gaps[:, _PIXELS] <= np.maximum(allowed[:-step], allowed[step:])).all(axis=1)
            )
            gaps = gaps[near]
            # Between frames of one size with other boxes, a difference in few places is a small object.
            is_local = gaps[:, _PIXELS].max(axis=1) > 1 + 32 * gaps[:, _PIXELS].mean(axis=1)
            near = near[~(is_local & (gaps[:, _SIDE] == 0) & gaps[:, _BOXES].any(axis=1))]
            yield np.column_stack([order[near], order[near + step]])
