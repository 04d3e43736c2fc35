"""Fitting an image to a network's input. Training, evaluation and detection all come through here."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from yolo_fast.data.images import read_picture, xyxy

GREY = (128, 128, 128)


class InputTransform(NamedTuple):
    """Puts an image of ``size`` on a network's input of ``canvas``. Both are ``(height, width)``.

    With ``letterbox`` the image keeps its shape, and is centred on grey. Without, it is stretched.
    """

    size: tuple[int, int]
    canvas: tuple[int, int]
    letterbox: bool

    @property
    def inner(self) -> tuple[int, int]:
        """The scaled image's ``(height, width)``."""
        if not self.letterbox:
            return self.canvas
        scale = min(self.canvas[0] / self.size[0], self.canvas[1] / self.size[1])
        return max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))

    @property
    def corner(self) -> tuple[int, int]:
        """The ``(x, y)`` of its top left on the canvas."""
        height, width = self.inner
        return (self.canvas[1] - width) // 2, (self.canvas[0] - height) // 2

    def read(self, path: str | Path) -> Image.Image:
        """The image of this file, scaled but not padded. A large JPEG is decoded at a smaller size."""
        scale = max(inner / side for inner, side in zip(self.inner, self.size, strict=True))
        # A reduced JPEG is up to a pixel off, so it is decoded at twice the size that is needed.
        return self.resize(read_picture(path, math.floor(2 * scale * max(self.size))).image)

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self.inner[::-1], Image.Resampling.BILINEAR)

    def apply(self, image: Image.Image) -> Image.Image:
        canvas = Image.new("RGB", self.canvas[::-1], GREY)
        canvas.paste(self.resize(image), self.corner)
        return canvas

    def apply_to_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """``apply`` for uint8 ``[H, W, 3]``, four times as fast. A rare value differs from Pillow's by 1."""
        if pixels.strides[2] < 0:  # BGR seen as RGB: reversing the channels costs less after the resize
            return self.apply_to_pixels(pixels[..., ::-1]).take([2, 1, 0], axis=2)
        (height, width), (x, y) = self.inner, self.corner
        if (height, width) != self.size:
            image = as_batch(np.require(pixels, requirements=["C", "W"]))
            image = functional.interpolate(image, (height, width), mode="bilinear", antialias=True)
            pixels = image.numpy()[0].transpose(1, 2, 0)
        if (height, width) == self.canvas:
            return np.require(pixels, requirements=["C", "W"])
        canvas = np.full((*self.canvas, 3), GREY[0], np.uint8)
        canvas[y : y + height, x : x + width] = pixels
        return canvas

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the image, on the canvas."""
        return boxes * xyxy(self.inner) / xyxy(self.size) + self.corner * 2

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the canvas, on the image and clipped to it."""
        return ((boxes - self.corner * 2) * xyxy(self.size) / xyxy(self.inner)).clip(0, xyxy(self.size))


def as_batch(pixels: np.ndarray) -> Tensor:
    """``[H, W, 3]`` as ``[1, 3, H, W]``. With NumPy's ``[None]``, torch would not see channels last."""
    return torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)


def stack(images: Sequence[Image.Image | np.ndarray]) -> Tensor:
    """RGB images of one size as uint8 ``[N, 3, H, W]``, channels last."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)
