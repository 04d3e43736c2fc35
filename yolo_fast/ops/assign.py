"""``assign``: which object each point learns, for a loss of one's own."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.geometry import Prediction, Shape, as_tensors, check_image_size
from yolo_fast.heads import Head, check_head
from yolo_fast.ops.library import define_without_gradient, profiled
from yolo_fast.ops.loss_passes import Tensors, check_arguments, check_values, checked_plan, stage
from yolo_fast.ops.plan import head_of
from yolo_fast.reference.assign import check_assignable
from yolo_fast.targets import as_extras, check_layout
from yolo_fast.torch_internals import is_plain


def assign(
    pred: Prediction,
    targets: Tensor,
    head: Head,
    *,
    image_size: Shape | None = None,
    backend: str | None = None,
    **extras: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The assignment that ``yolo_loss`` makes: task-aligned for the YOLOv8 family, SimOTA for YOLOX.

    Gives int64 ``matches [N, A]``, each point's row of ``targets`` or -1 for background, and float32
    ``weights [N, A]`` (float64 for float64), the target of its class score: YOLOv8's normalised alignment
    metric, YOLOX's IoU, and 0 for background. Points are in the order of ``decode``. Neither has a gradient.
    YOLO26's heads for masks and keypoints also need the ``extras`` of ``yolo_loss``.
    """
    check_head(head)
    check_assignable(head)
    pred = as_tensors(pred)
    check_layout(targets, head)
    double = torch.float64 in [tensor.dtype for tensor in pred]
    if backends.runs_reference(backend, pred[0].device, double, "assign", head.spec):
        with profiled("assign"):
            return reference.assign(pred, targets, head, image_size=image_size, **extras)
    size = None if image_size is None else check_image_size(image_size)
    given = [targets, *as_extras(extras, head, head.assigns_by_extras)]
    run = _assign if is_plain(pred + given) else _op
    return run(pred, given, head.spec, size, backend)


def _assign(
    pred: Tensors, targets: Tensors, spec: str, image_size: Shape | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    plan = checked_plan(pred, targets, None, spec, image_size, True, assigning=True)
    check_assignable(plan.head)
    kernels = backends.kernels(backend, pred[0].device, "assign", spec)
    staged = targets if kernels.name == "cpu" else stage(targets, plan, pred[0].device, check=True)
    results = _results(pred[0], plan.geometry.batch, plan.geometry.boxes)
    if kernels.run("assign", plan, pred, staged, *results):
        check_values(targets, plan)
    return results


def _fake(pred: Tensors, targets: Tensors, spec: str, image_size: Shape | None, *_: Any) -> Any:
    geometry, _encoded = check_arguments(pred, targets, head_of(spec), image_size, assigning=True)
    return _results(pred[0], geometry.batch, geometry.boxes)


def _results(like: Tensor, batch: int, points: int) -> tuple[Tensor, Tensor]:
    shape = (batch, points)
    return like.new_empty(shape, dtype=torch.int64), like.new_empty(shape, dtype=torch.float32)


_op = define_without_gradient(
    "assign(Tensor[] pred, Tensor[] targets, str head, SymInt[]? image_size, str? backend)"
    " -> (Tensor matches, Tensor weights)",
    _assign,
    _fake,
)
