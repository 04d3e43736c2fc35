"""Reading images. Training and detection both come through here."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from yolo_fast.data.dataset import DataError

MAX_PIXELS = 500_000_000
UNSUPPORTED = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".exr")  # to be reported

# Pillow knows these, but has no decoder for them, or would run another program on the file.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_LIMIT_LOCK = threading.Lock()


class Picture(NamedTuple):
    """A decoded image."""

    image: Image.Image  # upright RGB, perhaps reduced
    size: tuple[int, int]  # (height, width), upright and unreduced
    turned: bool  # its EXIF orientation swaps height and width


@cache
def image_suffixes() -> tuple[str, ...]:
    formats = Image.registered_extensions()
    return ".mpo", *(suffix for suffix, name in formats.items() if name in Image.OPEN.keys() - _NOT_DECODED)


def read_picture(path: str | Path, long_side: int | None = None, aligned: bool = False) -> Picture:
    """Decode an image. Given ``long_side``, a JPEG may come out smaller, but no smaller than that.

    A reduced JPEG is padded by up to a pixel, unless ``aligned``, which resamples it.
    """
    try:
        try:
            return _decode(path, long_side, aligned)
        except OSError as error:
            if "truncated" not in str(error):
                raise
            # Given an end marker, a JPEG's decoder fills what is missing with grey. A tenth is too much.
            picture = _decode(io.BytesIO(Path(path).read_bytes() + b"\xff\xd9"), long_side, aligned)
            is_grey = np.asarray(picture.image) == 128
            views = is_grey, is_grey.swapaxes(0, 1)  # the image may have been turned, so try all four edges
            if any(rows[int(share * len(rows))].all() for rows in views for share in (0.1, 0.9)):
                raise
            return picture
    except Image.DecompressionBombError as error:
        raise DataError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise a dozen kinds on damaged files
        raise DataError(f"{path}: not a readable image ({error})") from error


def _decode(source: str | Path | io.BytesIO, long_side: int | None, aligned: bool) -> Picture:
    Image.init()
    formats = [name for name in Image.ID if name not in _NOT_DECODED]
    with ExitStack() as large:
        usual_limit = large.enter_context(_own_size_limit())
        with Image.open(source, formats=formats) as file:
            width, height = file.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if width * height <= usual_limit:
                large.close()
            turned = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            scale = (long_side or math.inf) / max(width, height)
            reduced = scale < 1 and file.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
            image = upright(file.resize(file.size, box=reduced[1]) if reduced and aligned else file)
    size = (image.height, image.width) if not reduced else (width, height) if turned else (height, width)
    return Picture(image, size, turned)


@contextmanager
def _own_size_limit() -> Iterator[float]:
    """Raise Pillow's limit, which is below an aerial photo and is global, for one image at a time."""
    with _LIMIT_LOCK:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield usual or math.inf
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def read_image(path: str | Path) -> Image.Image:
    """An image as upright 8-bit RGB."""
    return read_picture(path).image


def upright(image: Image.Image) -> Image.Image:
    """An open image as ``read_image`` would give it."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's convert() would clip these at 255
        image = Image.fromarray(_to_bytes(np.asarray(image, dtype=np.float32)))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha, luma = image.getchannel("A"), image.convert("L")
        # A fourth channel that hides nothing of a varied picture may be infrared, and is left out.
        if alpha.getbbox() and (alpha.histogram()[0] or np.ptp(luma.getextrema()) < 64):
            counts = np.array(luma.histogram(alpha))  # the background is the grey least like what shows
            grey = min((255, 0, 128), key=lambda grey: counts[max(0, grey - 64) : grey + 64].sum())
            image = Image.alpha_composite(Image.new("RGBA", image.size, (grey, grey, grey)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Values that fill a quarter of 0 to 1, 255 or 65535 keep that scale. Others are stretched."""
    known = (np.abs(values) < 1e30) & (values != -9999) & (values != -32768)  # the usual marks of no data
    usable = values[known] if known.any() else np.zeros(1)
    low, high = np.percentile(usable, [0.1, 99.9])  # a few hot pixels do not count
    low, high = (low, high) if low < high else (usable.min(), usable.max())
    white = next((white for white in (1, 255, 65535) if high <= 1.05 * white), math.inf)
    if high == low or (low >= -0.05 * white and high - low >= white / 4):
        low, high = 0, white
    return ((np.where(known, values, low) - low) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)


def xyxy(size: tuple[int, int]) -> np.ndarray:
    """``(height, width)`` as the factors of a box's four coordinates."""
    return np.array(size[::-1] * 2, dtype=np.float64)
