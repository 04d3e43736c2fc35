"""``nms`` and ``batched_nms``: greedy NMS on one list of boxes."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from yolo_fast import backends, reference
from yolo_fast.detections import check_list
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.torch_internals import is_plain


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, *, backend: str | None = None) -> Tensor:
    """The int64 indices of the boxes that greedy NMS keeps, best first, as ``torchvision.ops.nms`` gives.

    ``boxes [n, 4]`` are xyxy and ``scores`` is ``[n]``. Boxes are taken by descending score, ties by the
    lower index and NaN last. A box is suppressed if a kept one has an IoU with it strictly above
    ``iou_threshold``. On a GPU the call waits for the length of its result.
    """
    direct = not is_dynamo_compiling() and backends.direct.get(backend)
    if direct and (kept := direct.nms(boxes, scores, None, iou_threshold)) is not None:
        return kept
    check_list(boxes, scores, None, iou_threshold)
    device, plain = boxes.device, is_plain((boxes, scores))
    if not plain and onnx_export.is_exporting():
        return onnx_export.nms(boxes, scores, None, iou_threshold)
    if backends.runs_reference(backend, device, is_double(boxes, scores), "nms"):
        with profiled("nms"):
            return reference.nms(boxes, scores, iou_threshold)
    if plain:
        return _keep(boxes, scores, None, iou_threshold, backend, device)
    return _nms_op(boxes, scores, iou_threshold, backend)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, *, backend: str | None = None
) -> Tensor:
    """``nms`` in which only boxes with the same number in ``idxs [n]`` suppress each other.

    The numbers are compared as they are, so any values will do and no coordinate is shifted or rounded.
    """
    direct = not is_dynamo_compiling() and backends.direct.get(backend)
    if direct and idxs is not None and (kept := direct.nms(boxes, scores, idxs, iou_threshold)) is not None:
        return kept
    check_list(boxes, scores, idxs, iou_threshold)
    device, plain = boxes.device, is_plain((boxes, scores, idxs))
    if not plain and onnx_export.is_exporting():
        return onnx_export.nms(boxes, scores, idxs, iou_threshold)
    if backends.runs_reference(backend, device, is_double(boxes, scores), "batched_nms"):
        with profiled("batched_nms"):
            return reference.batched_nms(boxes, scores, idxs, iou_threshold)
    if plain:
        return _keep(boxes, scores, as_groups(idxs), iou_threshold, backend, device)
    return _batched_nms_op(boxes, scores, idxs, iou_threshold, backend)


def is_double(boxes: Tensor, scores: Tensor) -> bool:
    return boxes.dtype is torch.float64 or scores.dtype is torch.float64


def is_plain_list(boxes: Tensor, scores: Tensor, idxs: Tensor | None) -> bool:
    return is_plain((boxes, scores) if idxs is None else (boxes, scores, idxs))


def as_groups(idxs: Tensor | None) -> Tensor | None:
    """Integers that are equal exactly where ``idxs`` are."""
    if idxs is None or idxs.dtype is torch.int64 or idxs.dtype is torch.int32:
        return idxs
    if not idxs.is_floating_point():
        return idxs.long()
    # Equal numbers have equal bits once -0 is 0. A NaN equals nothing, so each gets bits of its own.
    own_nan = -1 - torch.arange(len(idxs), device=idxs.device)
    return own_nan.where(idxs.isnan(), (idxs.detach().double() + 0.0).view(torch.int64))


def _keep(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    backend: str | None,
    device: torch.device,
) -> Tensor:
    keep = torch.empty(scores.shape[0], dtype=torch.int64, device=device)
    kernels = backends.kernels(backend, device, "nms" if groups is None else "batched_nms")
    return keep.resize_(kernels.run("nms", boxes, scores, groups, iou_threshold, keep))


def _batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, backend: str | None = None
) -> Tensor:
    check_list(boxes, scores, idxs, iou_threshold)
    check_tensors("boxes and scores", (boxes, scores), boxes.device)
    return _keep(boxes, scores, as_groups(idxs), iou_threshold, backend, boxes.device)


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, backend: str | None = None) -> Tensor:
    return _batched_nms(boxes, scores, None, iou_threshold, backend)


def fake_indices(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_nms_op = define_without_gradient(
    "nms(Tensor boxes, Tensor scores, float iou_threshold, str? backend=None) -> Tensor", _nms, fake_indices
)
_batched_nms_op = define_without_gradient(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, str? backend=None) -> Tensor",
    _batched_nms,
    fake_indices,
)
