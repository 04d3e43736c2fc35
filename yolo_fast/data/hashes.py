"""What a checkpoint remembers of its training images: enough to recognise one, and too little to show it.

An image's hash is 46 sums of its thumbnail's values, with random weights, and a byte each for its boxes and
its size. Plain sums would give away a blurred picture by least squares, so each is stored modulo 256. A copy
moves each sum by a few units. Between different photos the sums wrap round, and their bytes are unrelated.
Checkpoints store hashes, so a change to them or to the thumbnail needs a migration.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from yolo_fast.data import copies
from yolo_fast.data.dataset import Sample

HASH_BYTES = 48

_SUMS, _BOXES, _SIDE = 46, 46, 47  # the number of sums, and the positions of the other two bytes
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"yolo_fast").digest(copies.VALUES * _SUMS), np.int8)
_RADIANS = 2 * np.pi / 256  # per unit of a sum
_MIN_COSINE = 0.62  # of a copy's hash. Unrelated hashes come this near in one pair of 10^9 or fewer.
_BLOCK = 2**20  # pairs that are compared at once

# The gain is how far the sums move (RMS) when a thumbnail changes by one grey level (RMS). A higher one hides
# fainter pictures, but the copies of a small image, whose short side is under 128 pixels, differ too much.
_SMALL_GAIN, _GAIN, _SMALL_SIDE = 8, 16, 128 // copies.SIDE_UNIT
_WEIGHTS_GAIN = 1448  # of the weights alone: 73.9, their RMS, times the root of their number in a sum


def image_hashes(samples: Sequence[Sample], gain: int | None = None) -> np.ndarray:
    """uint8 ``[len(samples), HASH_BYTES]``. Without a ``gain``, each image has that of its size."""
    records = copies.as_records(samples)
    sums = np.matmul(records["values"], _WEIGHTS.reshape(-1, _SUMS), dtype=np.int32)
    sums = sums * (gain or _gains(records["side"])[:, None]) // _WEIGHTS_GAIN
    return (np.column_stack([sums, records["boxes"], records["side"]]) % 256).astype(np.uint8)


def merge(known: bytes, samples: Sequence[Sample]) -> bytes:
    """Stored hashes with those of these samples, each once."""
    return np.unique(np.frombuffer(known + image_hashes(samples).tobytes(), f"V{HASH_BYTES}")).tobytes()


def recognised(known: bytes, samples: Sequence[Sample]) -> np.ndarray:
    """For each sample, whether it is the image of one of the ``known`` hashes, or a copy of that image."""
    own, stored = image_hashes(samples), np.frombuffer(known, np.uint8).reshape(-1, HASH_BYTES)
    own_keys, stored_keys = (hashes.view(f"V{HASH_BYTES}").ravel() for hashes in (own, stored))
    found, changed_or_absent = np.isin(own_keys, stored_keys), stored[~np.isin(stored_keys, own_keys)]
    gains = _gains(changed_or_absent[:, _SIDE])
    for gain in set(gains.tolist()):
        found |= _nearest(changed_or_absent[gains == gain], image_hashes(samples, gain), gain)
    return copies.Copies(samples).of(np.flatnonzero(found)) if found.any() else found


def _gains(sides: np.ndarray) -> np.ndarray:
    return np.where(sides < _SMALL_SIDE, _SMALL_GAIN, _GAIN)


def _nearest(stored: np.ndarray, own: np.ndarray, gain: int) -> np.ndarray:
    """For each of the ``own`` hashes, whether it could be a copy's, and is among a stored one's nearest."""
    found, points, step = np.zeros(len(own), bool), _on_circles(own), max(1, _BLOCK // len(own))
    for start in range(0, len(stored), step):
        block = stored[start : start + step]
        cosines = _on_circles(block) @ points.T
        rows, columns = np.nonzero(cosines > _MIN_COSINE)
        differences, least = _grey_levels(np.array([cosines[rows, columns], cosines.max(axis=1)[rows]]), gain)
        # A fixed camera's frames may all be within the tolerance, so only the nearest count.
        is_copy = differences <= np.minimum(2 * least, _tolerances(block[rows], own[columns]))
        found[columns[is_copy]] = True
    return found


def _on_circles(hashes: np.ndarray) -> np.ndarray:
    """Unit vectors, whose product is the mean cosine of the differences of two hashes' sums, as angles."""
    angles = hashes[:, :_SUMS] * np.float32(_RADIANS)
    return np.hstack([np.cos(angles), np.sin(angles)]) / np.float32(np.sqrt(_SUMS))


def _grey_levels(cosines: np.ndarray, gain: int) -> np.ndarray:
    """The RMS difference of two thumbnails. Normal angles of deviation s have a mean cosine of exp(-s²/2)."""
    return np.sqrt(-2 * np.log(cosines.clip(max=0.9999))) / (gain * _RADIANS)


def _tolerances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The grey levels that resizing and JPEG explain, as measured on images of 24 to 500 pixels."""
    pixels = copies.SIDE_UNIT * np.minimum(a[:, _SIDE], b[:, _SIDE]).astype(np.float32)
    may_be_another_frame = (a[:, _SIDE] == b[:, _SIDE]) & (a[:, _BOXES] != b[:, _BOXES])
    return np.where(may_be_another_frame, 0.75, 1.5) + 130 / pixels
