"""``mask_iou``: how much each mask overlaps each other one, as a validator needs it."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.ops.library import KERNEL_TYPES, check_tensors, define_without_gradient, profiled
from yolo_fast.reference.mask_iou import check_masks
from yolo_fast.torch_internals import is_plain

_TYPES = (torch.uint8, torch.bool, torch.int32, torch.int64, *KERNEL_TYPES)


def mask_iou(masks: Tensor, others: Tensor, *, backend: str | None = None) -> Tensor:
    """float32 ``[n, m]``: ``intersection / (union + 1e-7)`` of n ``masks`` with m ``others``, in pixels.

    Both are ``[count, h, w]`` or both ``[count, pixels]``, of any types. A pixel counts if it is not 0.
    """
    check_masks(masks, others)
    if backends.runs_reference(backend, masks.device, False, "mask_iou"):
        with profiled("mask_iou"):
            return reference.mask_iou(masks, others)
    pair = [tensor if tensor.dtype in _TYPES else tensor != 0 for tensor in (masks, others)]
    return (_run if is_plain(pair) else _op)(pair[0], pair[1], backend)


def _run(masks: Tensor, others: Tensor, backend: str | None) -> Tensor:
    iou = _results(masks, others)
    backends.kernels(backend, masks.device, "mask_iou").run("mask_iou", masks, others, iou)
    return iou


def _mask_iou(masks: Tensor, others: Tensor, backend: str | None) -> Tensor:
    check_masks(masks, others)
    check_tensors("masks", [masks, others], masks.device, _TYPES)
    return _run(masks, others, backend)


def _results(masks: Tensor, others: Tensor, *_: Any) -> Tensor:
    return masks.new_empty(masks.shape[0], others.shape[0], dtype=torch.float32)


_op = define_without_gradient(
    "mask_iou(Tensor masks, Tensor others, str? backend) -> Tensor", _mask_iou, _results
)
