"""The checks and the widening of a prediction."""

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Shape
from yolo_fast.heads import Head, check_head
from yolo_fast.targets import FLOATS


def read_prediction(
    pred: list[Tensor], head: Head, image_size: Shape | None
) -> tuple[list[Tensor], Geometry]:
    """``pred`` in the type of the arithmetic, and its geometry. No op here is one that autocast narrows."""
    geometry, dtype = check_prediction(pred, head, image_size)
    return [tensor.to(dtype) for tensor in pred], geometry


def check_prediction(
    pred: list[Tensor], head: Head, image_size: Shape | None
) -> tuple[Geometry, torch.dtype]:
    """The geometry of ``pred``, and the type of the arithmetic."""
    check_head(head)
    geometry = head.geometry_of([tensor.shape for tensor in pred], image_size)
    for tensor in pred:
        if tensor.dtype not in FLOATS:
            raise TypeError(f"pred must be {' or '.join(map(str, FLOATS))}, got {tensor.dtype}")
        if tensor.device != pred[0].device:
            raise ValueError(f"pred must be on {pred[0].device}, like the other tensors, got {tensor.device}")
    return geometry, torch.float64 if any(tensor.dtype == torch.float64 for tensor in pred) else torch.float32
