"""The IoU of every pair of masks."""

import math

from torch import Tensor

from yolo_fast.geometry import show

MAX_COUNT = 2**30  # of masks, and of a mask's pixels


def mask_iou(masks: Tensor, others: Tensor) -> Tensor:
    """The twin of ``ops.mask_iou``. It counts in float64, which autocast leaves alone."""
    check_masks(masks, others)
    first, second = ((tensor != 0).flatten(1).double() for tensor in (masks, others))
    shared = first @ second.T
    return shared.float() / ((first.sum(1, keepdim=True) + second.sum(1) - shared).float() + 1e-7)


def check_masks(masks: Tensor, others: Tensor) -> None:
    for name, tensor in (("masks", masks), ("others", others)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    shapes = [masks.shape, others.shape]
    if masks.dim() not in (2, 3) or masks.shape[1:] != others.shape[1:] or 0 in masks.shape[1:]:
        raise ValueError(
            f"masks and others must be [n, h, w] and [m, h, w], or both have one axis of pixels, "
            f"got {show(shapes)}"
        )
    if max(masks.shape[0], others.shape[0], math.prod(masks.shape[1:])) > MAX_COUNT:
        raise ValueError(f"there may be {MAX_COUNT} masks of {MAX_COUNT} pixels, got {show(shapes)}")
    if others.device != masks.device:
        raise ValueError(f"others must be on {masks.device}, like masks, got {others.device}")
