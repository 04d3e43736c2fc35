"""The checks and the widening of a prediction."""

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Shape
from yolo_fast.heads import Head, check_head

_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_types(name: str, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype not in _TYPES:
            raise TypeError(f"{name} must be {' or '.join(map(str, _TYPES))}, got {tensor.dtype}")


def read_prediction(
    pred: list[Tensor], head: Head, image_size: Shape | None
) -> tuple[list[Tensor], Geometry]:
    """``pred`` in the type of the arithmetic, and its geometry. No op here is one that autocast narrows."""
    check_head(head)
    geometry = head.geometry_of([tensor.shape for tensor in pred], image_size)
    check_types("pred", pred)
    for tensor in pred:
        if tensor.device != pred[0].device:
            raise ValueError(f"pred must be on {pred[0].device}, like the other tensors, got {tensor.device}")
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in pred) else torch.float32
    return [tensor.to(dtype) for tensor in pred], geometry
