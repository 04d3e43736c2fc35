"""``multiclass_nms``: a batch's score filter and NMS in one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.detections import Detections, Options, as_classes, check_batch
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.nms import is_double
from yolo_fast.torch_internals import is_plain

# How the schemas of multiclass_nms and detect end.
OPTIONS_AND_RESULT = (
    "float score_threshold, float iou_threshold, int max_detections, bool multi_label, bool class_agnostic, "
    "int[]? classes, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    multi_label: bool = False,
    class_agnostic: bool = False,
    classes: Sequence[int] | Tensor | None = None,
    backend: str | None = None,
) -> Detections:
    """Filter ``scores [N, A, C]``, and run greedy NMS on their xyxy ``boxes [N, A, 4]``, image by image.

    A box competes under its best class, or with ``multi_label`` under each, if that score is strictly above
    ``score_threshold`` and the class is among ``classes``. Ties go to the lower box, then the lower class.
    A candidate falls if a kept one of its class (of any, with ``class_agnostic``) has an IoU with it strictly
    above ``iou_threshold``. The first ``max_detections`` that stand are returned, padded. Any strides are
    read in place, and nothing waits for a GPU.
    """
    options = Options(
        score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, as_classes(classes)
    )
    check_batch(boxes, scores, options)
    plain = is_plain((boxes, scores))
    if not plain and onnx_export.is_exporting():
        return onnx_export.multiclass_nms(boxes, scores, options)
    if backends.runs_reference(backend, boxes.device, is_double(boxes, scores), "multiclass_nms"):
        with profiled("multiclass_nms"):
            return reference.multiclass_nms(boxes, scores, **options._asdict())
    if plain:
        return suppress(boxes, scores, options, backend)
    return Detections(*_op(boxes, scores, *options, backend))


def suppress(boxes: Tensor, scores: Tensor, options: Options, backend: str | None) -> Detections:
    """Run the kernel on checked arguments."""
    device, (batch, _, num_classes) = scores.device, scores.shape
    found = allocate(batch, options.max_detections, device)
    kernels = backends.kernels(backend, device, "multiclass_nms")
    kernels.run("multiclass_nms", boxes, scores, settings(options, num_classes, device), found)
    return found


def allocate(batch: int, limit: int, device: torch.device) -> Detections:
    return Detections(
        torch.empty(batch, limit, 4, dtype=torch.float32, device=device),
        torch.empty(batch, limit, dtype=torch.float32, device=device),
        torch.empty(batch, limit, dtype=torch.int64, device=device),
        torch.empty(batch, limit, dtype=torch.int64, device=device),
        torch.empty(batch, dtype=torch.int64, device=device),
    )


def settings(
    options: Options, num_classes: int, device: torch.device
) -> tuple[float, float, bool, bool, Tensor | None]:
    """``options`` as the kernels take them, with ``classes`` as a bit a class."""
    allowed = None if options.classes is None else _as_bits(options.classes, num_classes, device)
    return (
        options.score_threshold,
        options.iou_threshold,
        options.multi_label,
        options.class_agnostic,
        allowed,
    )


def _as_bits(classes: Sequence[int], num_classes: int, device: torch.device) -> Tensor:
    words = [0] * ((num_classes + 63) // 64)
    for label in classes:
        words[label // 64] |= -(2**63) if label % 64 == 63 else 1 << label % 64
    if device.type == "cpu":
        return torch.tensor(words, dtype=torch.int64, device=device)
    bits = torch.zeros(len(words), dtype=torch.int64, device=device)
    for index, word in enumerate(words):
        if word:
            bits[index].fill_(word)  # unlike a copy from the host, a CUDA graph can replay it
    return bits


def _multiclass_nms(boxes: Tensor, scores: Tensor, *arguments: Any) -> Detections:
    options = Options(*arguments[:-1])
    check_batch(boxes, scores, options)
    check_tensors("boxes and scores", (boxes, scores), boxes.device)
    return suppress(boxes, scores, options, arguments[-1])


def _fake(boxes: Tensor, scores: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(allocate(scores.shape[0], Options(*arguments[:-1]).max_detections, scores.device))


_op = define_without_gradient(
    f"multiclass_nms(Tensor boxes, Tensor scores, {OPTIONS_AND_RESULT}", _multiclass_nms, _fake
)
