"""Fitting an image to a network's input. Training, evaluation and detection all come through here."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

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

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the image, on the canvas."""
        return boxes * xyxy(self.inner) / xyxy(self.size) + self.corner * 2

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Pixel xyxy boxes of the canvas, on the image and clipped to it."""
        return ((boxes - self.corner * 2) * xyxy(self.size) / xyxy(self.inner)).clip(0, xyxy(self.size))


def stack(images: Sequence[Image.Image]) -> Tensor:
    """RGB images of one size as uint8 ``[N, 3, H, W]``, channels last."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)
