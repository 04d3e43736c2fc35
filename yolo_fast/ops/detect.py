"""``detect``: decoding, the score filter and NMS in one call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.detections import Detections, Options, documents_options, read_options
from yolo_fast.geometry import Prediction, Shape, as_tensors, check_image_size
from yolo_fast.heads import Head, YOLOv1, check_head
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.multiclass_nms import (
    CPU,
    allocate,
    fake_detections,
    from_op_arguments,
    pack,
    read_constant_options,
    schema,
    suppress,
    to_op_arguments,
)
from yolo_fast.ops.plan import Plan, head_of
from yolo_fast.reference.detect import candidates
from yolo_fast.torch_internals import is_plain


@documents_options
def detect(
    pred: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    backend: str | None = None,
    **options: Any,
) -> Detections:
    """``multiclass_nms`` of ``decode(pred, head)``, decoding only the boxes that can pass.

    Two heads choose a box's one label by a rule of their own, unless ``multi_label`` is set. YOLOv1 takes
    each cell's most confident box and highest class output. A WordTree is descended while its certainty is
    above ``head.tree_threshold``, and the score is the objectness.
    """
    check_head(head)
    tensors = as_tensors(pred)
    plain = is_plain(tensors)
    if plain and (direct := backends.direct.get(backend)) and tensors[0].is_cpu:
        try:
            size = None if image_size is None else check_image_size(image_size)
            arguments = _direct_arguments(head.spec, tuple([x.shape for x in tensors]), size, **options)
        except (TypeError, ValueError):
            pass  # the usual way takes this call, or says why not
        else:
            if found := direct.detect(tensors, *arguments):
                return tuple.__new__(Detections, found)
    chosen = read_options(options)
    if not plain and onnx_export.is_exporting():
        boxes, scores = candidates(tensors, head, image_size, chosen.multi_label)
        chosen.check_for_head(*scores.shape[1:])
        geometry = head.geometry_of([tensor.shape for tensor in tensors], image_size)
        return onnx_export.multiclass_nms(boxes, scores, chosen, geometry.image_size)
    double = torch.float64 in [tensor.dtype for tensor in tensors]
    if backends.runs_reference(
        backend, tensors[0].device, double, "detect", head.spec, chosen.rule(head.box_columns)
    ):
        with profiled("detect"):
            return reference.detect(tensors, head, image_size=image_size, **options)
    size = None if image_size is None else check_image_size(image_size)
    if plain:
        return _run(tensors, head.spec, size, chosen, backend)
    return Detections(*_op(tensors, head.spec, size, *to_op_arguments(chosen, backend)))


@functools.lru_cache(maxsize=256)
def _plan(spec: str, shapes: tuple[Shape, ...], image_size: Shape | None, device: torch.device) -> Plan:
    head = head_of(spec)
    return Plan(head, head.geometry_of(shapes, image_size), device)


@functools.lru_cache(maxsize=256, typed=True)
def _direct_arguments(
    spec: str, shapes: tuple[Shape, ...], image_size: Shape | None, /, **options: Any
) -> tuple[Any, ...]:
    if not backends.supports("cpu", "detect", spec):
        raise TypeError("a direct call takes only built-in heads")
    chosen, plan = read_constant_options(options), _plan(spec, shapes, image_size, CPU)
    head, geometry = plan.head, plan.geometry
    chosen.check_for_head(geometry.boxes, head.num_classes)
    chosen.rule(head.box_columns)
    return (
        plan,
        pack(chosen, head.num_classes, CPU, geometry.image_size),
        chosen.max_detections,
        head.box_columns,
    )


def _run(
    pred: Sequence[Tensor], spec: str, image_size: Shape | None, options: Options, backend: str | None
) -> Detections:
    device = pred[0].device
    check_tensors("pred", pred, device)
    shapes = tuple([tensor.shape for tensor in pred])
    plan = _plan(spec, shapes, None if image_size is None else tuple(image_size), device)
    head, geometry = plan.head, plan.geometry
    options.check_for_head(geometry.boxes, head.num_classes)
    kernels = backends.kernels(backend, device, "detect", spec, options.rule(head.box_columns))
    if kernels.name == "triton":
        return suppress(*candidates(pred, head, image_size, options.multi_label), options, "triton")
    found = allocate(geometry.batch, options.max_detections, head.box_columns, device)
    if plan.pinned:
        plan.pinned.hold()
    kernels.run("detect", plan, pred, pack(options, head.num_classes, device, geometry.image_size), found)
    return found


def _detect(pred: Sequence[Tensor], spec: str, image_size: Shape | None, *arguments: Any) -> Detections:
    if not pred:
        raise ValueError("pred must hold a tensor or more")
    return _run(pred, spec, image_size, *from_op_arguments(arguments))


def _fake(pred: Sequence[Tensor], spec: str, image_size: Shape | None, *arguments: Any) -> tuple[Tensor, ...]:
    return fake_detections(pred[0], head_of(spec).box_columns, arguments)


_op = define_without_gradient(schema("detect(Tensor[] pred, str head, SymInt[]? image_size"), _detect, _fake)
