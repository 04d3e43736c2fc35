"""From what a user calls a detector with to pixels."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolo_fast.data import read_image
from yolo_fast.data.images import upright

ImageLike = str | Path | Image.Image | np.ndarray | Tensor


def is_batch(images: object) -> bool:
    """Whether this is several images: a list or tuple, or an array or tensor of four dimensions."""
    return isinstance(images, list | tuple) or (isinstance(images, np.ndarray | Tensor) and images.ndim == 4)


def as_pixels(image: ImageLike) -> np.ndarray:
    """An image as upright RGB uint8 ``[H, W, 3]``. It may share memory with ``image``."""
    if isinstance(image, str | os.PathLike):
        return np.array(read_image(image))
    if isinstance(image, Image.Image):
        return _checked(np.array(upright(image)))
    if isinstance(image, Tensor):
        if image.dtype != torch.uint8 or image.dim() != 3 or len(image) not in (1, 3, 4):
            raise _refusal("a tensor must be RGB uint8 [3, H, W]", image)
        image = image.cpu().permute(1, 2, 0).numpy()
    if not isinstance(image, np.ndarray):
        raise TypeError(
            f"an image is a path, a PIL image, a NumPy array or a tensor, got {type(image).__name__}"
        )
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise _refusal("an array must be RGB uint8 [H, W, 3]", image)
    if _checked(image).shape[2:] == (3,):
        return image
    return np.array(upright(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)))


def _checked(pixels: np.ndarray) -> np.ndarray:
    if not pixels.size:
        raise ValueError(f"the image is empty: {pixels.shape[1]} x {pixels.shape[0]}")
    return pixels


def _refusal(rule: str, image: np.ndarray | Tensor) -> ValueError:
    return ValueError(f"{rule} with values from 0 to 255, got {image.dtype} {list(image.shape)}")
