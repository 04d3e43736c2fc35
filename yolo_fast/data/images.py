"""Reading images, and fitting them to a network's input. Training and detection both come through here."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from yolo_fast.data.dataset import DataError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
GREY = (128, 128, 128)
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


class Letterbox(NamedTuple):
    """An image of ``size`` scaled to fit ``canvas`` and centred on it. Both are ``(height, width)``."""

    size: tuple[int, int]
    canvas: tuple[int, int]

    @property
    def inner(self) -> tuple[int, int]:
        """The scaled image's ``(height, width)``."""
        scale = min(self.canvas[0] / self.size[0], self.canvas[1] / self.size[1])
        return max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))

    @property
    def corner(self) -> tuple[int, int]:
        """The ``(x, y)`` of its top left on the canvas."""
        return (self.canvas[1] - self.inner[1]) // 2, (self.canvas[0] - self.inner[0]) // 2

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self.inner[::-1], Image.Resampling.BILINEAR)

    def apply(self, image: Image.Image) -> Image.Image:
        canvas = Image.new("RGB", self.canvas[::-1], GREY)
        canvas.paste(self.resize(image), self.corner)
        return canvas

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the image, on the canvas."""
        return boxes * xyxy(self.inner) / xyxy(self.size) + self.corner * 2

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the canvas, on the image and clipped to it."""
        return ((boxes - self.corner * 2) * xyxy(self.size) / xyxy(self.inner)).clip(0, xyxy(self.size))


def xyxy(size: tuple[int, int]) -> np.ndarray:
    """``(height, width)`` as the factors of a box's four coordinates."""
    return np.array(size[::-1] * 2, dtype=np.float64)


def read_fitted(path: str | Path, canvas: tuple[int, int]) -> tuple[Image.Image, Letterbox]:
    """An image scaled to fit ``canvas``, not yet padded, and its mapping."""
    picture = read_picture(path, 2 * max(canvas))  # a reduced JPEG is up to a pixel off, so leave a margin
    letterbox = Letterbox(picture.size, canvas)
    return letterbox.resize(picture.image), letterbox


def stack(images: Sequence[Image.Image]) -> Tensor:
    """RGB images of one size as uint8 ``[N, 3, H, W]``, channels last."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)
