"""Box arithmetic. Coordinates come first, as in ``[4, ...]``, so that each one is a contiguous plane."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.transfers import constant

EPSILON = 1e-7
MAX_SIZE_LOGIT = 30.0


class Boxes(NamedTuple):
    """Each field is ``[2, ...]``, x before y."""

    low: Tensor
    high: Tensor
    size: Tensor


def centred(centre: Tensor, size: Tensor) -> Boxes:
    return Boxes(centre - size / 2, centre + size / 2, size)


def cornered(low: Tensor, high: Tensor) -> Boxes:
    return Boxes(low, high, high - low)


def as_xyxy(boxes: Boxes) -> Tensor:
    """``[..., 4]``."""
    return torch.stack([*boxes.low, *boxes.high], -1)


def blocks(count: int, step: int) -> list[slice]:
    """``range(count)`` in one slice or more. A compiled graph, which cannot loop, gets it whole."""
    if torch.compiler.is_compiling():
        return [slice(None)]
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def anchor_sizes(anchors: Sequence[Sequence[float]], mask: Sequence[int], like: Tensor) -> Tensor:
    """``[2, len(mask)]``: the widths and heights of one level's anchors."""
    return constant([side for i in mask for side in anchors[i]], like.dtype, like.device).view(-1, 2).T


def pair(x: float, y: float, like: Tensor) -> Tensor:
    """``(x, y)``, shaped to broadcast against ``like [2, ...]``."""
    return constant((x, y), like.dtype, like.device).view(2, *[1] * (like.dim() - 1))


def cell_grid(rows: int, columns: int, like: Tensor) -> Tensor:
    """``[2, rows, columns]``: each cell's column and row."""
    sides = [torch.arange(side, dtype=like.dtype, device=like.device) for side in (columns, rows)]
    return torch.stack(torch.meshgrid(*sides, indexing="xy"))


def nearest_cell(position: Tensor, rows: int, columns: int) -> Tensor:
    """The column and row of the cell that holds, or is nearest to, ``position [2, ...]`` in cells."""
    return position.floor().clamp(min=0).minimum(pair(columns - 1, rows - 1, position))


def size_factor(logit: Tensor) -> Tensor:
    # Unlike clamp, this lets the gradient of a NaN through.
    return logit.masked_fill(logit > MAX_SIZE_LOGIT, MAX_SIZE_LOGIT).exp()


def iou(a: Boxes, b: Boxes, epsilon: float = 0.0) -> Tensor:
    """0 without an intersection, and NaN if a coordinate is."""
    intersection = _area((a.high.minimum(b.high) - a.low.maximum(b.low)).relu())
    union = _area(a.size) + _area(b.size) - intersection + epsilon
    return intersection / union.masked_fill(intersection == 0, 1)


def ciou(a: Boxes, b: Boxes) -> Tensor:
    """IoU less the penalties for the distance between the centres and for a different aspect."""
    overlap = iou(a, b, EPSILON)
    diagonal = (a.high.maximum(b.high) - a.low.minimum(b.low)).square().sum(0) + EPSILON
    distance = ((b.low + b.high - a.low - a.high) / 2).square().sum(0)
    aspect = 4 / math.pi**2 * (_angle(b.size) - _angle(a.size)).square()
    weight = (aspect / (1 - overlap + aspect + EPSILON)).detach()
    return overlap - distance / diagonal - weight * aspect


def _area(size: Tensor) -> Tensor:
    width, height = size
    return width * height


def _angle(size: Tensor) -> Tensor:
    width, height = size
    height = height.masked_fill(height.abs() < EPSILON, EPSILON)
    return torch.atan2(width * height.sign(), height.abs())
