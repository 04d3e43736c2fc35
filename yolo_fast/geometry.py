"""The grids behind a head's tensors, and the checks of their shapes. Nothing here reads a value."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Prediction = Tensor | Sequence[Tensor]
Shape = Sequence[int]

MAX_SIDE = 2**24  # float32 counts pixels exactly up to here


class Level(NamedTuple):
    """One grid of a head."""

    anchors: int  # boxes per cell
    rows: int
    columns: int


class Geometry(NamedTuple):
    """A head's grids on a batch of images."""

    batch: int
    image_size: tuple[int, int]  # (height, width)
    levels: tuple[Level, ...]

    @property
    def boxes(self) -> int:
        """The boxes that one image predicts."""
        return sum(level.anchors * level.rows * level.columns for level in self.levels)


def as_tensors(value: Prediction, name: str = "pred") -> list[Tensor]:
    """A tensor, or a list or tuple of them, as a list."""
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    checked = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    if not checked or len(checked) != len(tensors):
        raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(value).__name__}")
    return checked


def check_image_size(image_size: Shape) -> tuple[int, int]:
    if (
        not isinstance(image_size, list | tuple)
        or len(image_size) != 2
        or any(isinstance(side, float) or not 0 < side <= MAX_SIDE for side in image_size)
    ):
        raise ValueError(f"image_size must be (height, width) in whole pixels, got {image_size!r}")
    return image_size[0], image_size[1]


def check_shapes(name: str, shapes: Sequence[Shape], expected: Sequence[tuple[int, ...]]) -> None:
    if [tuple(shape) for shape in shapes] != list(expected):
        raise ValueError(f"{name} must be {show(expected)}, got {show(shapes)}")


def show(shapes: Sequence[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
