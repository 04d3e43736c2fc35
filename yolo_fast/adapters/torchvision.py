"""Exact, fast NMS for torchvision's Faster R-CNN (and Mask and Keypoint R-CNN), RetinaNet, FCOS and SSD."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from yolo_fast import ops
from yolo_fast.adapters.fallback import log, missing_kernel
from yolo_fast.adapters.patching import ModuleFunction, patch_method, unpatch_methods

Model = TypeVar("Model", bound=nn.Module)

_BATCHED_NMS = ModuleFunction("torchvision.ops.boxes", "batched_nms")
_METHODS = ("postprocess_detections", "filter_proposals")


def accelerate(model: Model) -> Model:
    """Make the detectors in ``model``, and no others, use our NMS. Returns ``model``."""
    found = [(module, name) for module in model.modules() for name in _METHODS if hasattr(module, name)]
    if not found:
        raise TypeError(
            f"expected torchvision's Faster R-CNN, RetinaNet, FCOS or SSD, got {type(model).__name__}"
        )
    for module, name in found:
        patch_method(module, name, [_BATCHED_NMS.replaced_by(_batched_nms)])
    return model


def restore(model: Model) -> Model:
    """Undo ``accelerate``. Returns ``model``."""
    for module in model.modules():
        unpatch_methods(module)
    return model


def _batched_nms(
    original: Callable[..., Tensor], boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Tensor:
    # torchvision gives thresholds outside [0, 1] a meaning.
    if not 0 <= iou_threshold <= 1 or not _has_kernel(boxes.device, boxes.dtype):
        return original(boxes, scores, idxs, iou_threshold)
    return ops.batched_nms(boxes, scores, idxs, iou_threshold)


@functools.cache
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    reason = "there is no float64 kernel" if dtype == torch.float64 else missing_kernel(device, "batched_nms")
    if reason:
        log.warning("yolo_fast: keeping torchvision's NMS: %s", reason)
    return not reason
