"""``detect``: decoding, the score filter and NMS in one call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.detections import Detections, Options, as_classes
from yolo_fast.geometry import Prediction, Shape, as_tensors, check_image_size
from yolo_fast.heads import Head, YOLOv1, check_head
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.multiclass_nms import OPTIONS_AND_RESULT, allocate, settings, suppress
from yolo_fast.ops.plan import Plan, head_of
from yolo_fast.reference.detect import candidates
from yolo_fast.torch_internals import is_plain


def detect(
    pred: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    multi_label: bool = False,
    class_agnostic: bool = False,
    classes: Sequence[int] | Tensor | None = None,
    backend: str | None = None,
) -> Detections:
    """``multiclass_nms`` of ``decode(pred, head)``, decoding only the boxes that can pass.

    Two heads choose a box's one label by a rule of their own, unless ``multi_label`` is set. YOLOv1 takes
    each cell's most confident box and highest class output. A WordTree is descended while its certainty is
    above ``head.tree_threshold``, and the score is the objectness.
    """
    check_head(head)
    tensors = as_tensors(pred)
    options = Options(
        score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, as_classes(classes)
    )
    plain = is_plain(tensors)
    if not plain and onnx_export.is_exporting():
        boxes, scores = candidates(tensors, head, image_size, multi_label)
        options.check(*scores.shape[1:])
        return onnx_export.multiclass_nms(boxes, scores, options)
    double = torch.float64 in [tensor.dtype for tensor in tensors]
    if backends.runs_reference(backend, tensors[0].device, double, "detect", head.spec):
        with profiled("detect"):
            return reference.detect(tensors, head, image_size=image_size, **options._asdict())
    size = None if image_size is None else check_image_size(image_size)
    run = _detect if plain else _op
    return Detections(*run(tensors, head.spec, size, *options, backend))


@functools.lru_cache(maxsize=256)
def _plan(spec: str, shapes: tuple[Shape, ...], image_size: Shape | None, device: torch.device) -> Plan:
    head = head_of(spec)
    return Plan(head, head.geometry_of(shapes, image_size), device)


def _detect(pred: Sequence[Tensor], spec: str, image_size: Shape | None, *arguments: Any) -> Detections:
    if not pred:
        raise ValueError("pred must hold a tensor or more")
    options, backend, device = Options(*arguments[:-1]), arguments[-1], pred[0].device
    check_tensors("pred", pred, device)
    shapes = tuple([tensor.shape for tensor in pred])
    plan = _plan(spec, shapes, None if image_size is None else tuple(image_size), device)
    options.check(plan.geometry.boxes, plan.head.num_classes)
    kernels = backends.kernels(backend, device, "detect", spec)
    if kernels.name == "triton":
        return suppress(*candidates(pred, plan.head, image_size, options.multi_label), options, "triton")
    found = allocate(plan.geometry.batch, options.max_detections, device)
    if plan.pinned:
        plan.pinned.hold()
    kernels.run("detect", plan, pred, settings(options, plan.head.num_classes, device), found)
    return found


def _fake(pred: Sequence[Tensor], spec: str, image_size: Shape | None, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(allocate(pred[0].shape[0], Options(*arguments[:-1]).max_detections, pred[0].device))


_op = define_without_gradient(
    f"detect(Tensor[] pred, str head, SymInt[]? image_size, {OPTIONS_AND_RESULT}", _detect, _fake
)
