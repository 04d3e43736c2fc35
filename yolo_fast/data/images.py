"""Reading images. Training and detection both come through here."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from yolo_fast.data.dataset import DataError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


class Picture(NamedTuple):
    image: Image.Image  # upright RGB, perhaps reduced
    size: tuple[int, int]  # (height, width), upright and unreduced
    turned: bool  # its EXIF orientation swaps height and width


def read_picture(path: str | Path, long_side: int | None = None) -> Picture:
    """Decode an image. Given ``long_side``, a JPEG may come out smaller, but no smaller than that."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            width, height = file.size
            turned = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            if long_side is not None:
                scale = long_side / max(width, height)
                file.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
            reduced = file.size != (width, height)
            image = _to_rgb(ImageOps.exif_transpose(file))
    except Exception as error:  # Pillow's decoders raise a dozen kinds on damaged files
        raise DataError(f"{path}: not a readable image ({error})") from error
    if not reduced:
        return Picture(image, (image.height, image.width), turned)
    return Picture(image, (width, height) if turned else (height, width), turned)


def read_image(path: str | Path) -> Image.Image:
    """An image as upright 8-bit RGB."""
    return read_picture(path).image


def upright(image: Image.Image) -> Image.Image:
    """An open image as ``read_image`` would give it."""
    return _to_rgb(ImageOps.exif_transpose(image))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's convert() would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def xyxy(size: tuple[int, int]) -> np.ndarray:
    """``(height, width)`` as the factors of a box's four coordinates."""
    return np.array(size[::-1] * 2, dtype=np.float64)
