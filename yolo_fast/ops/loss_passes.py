"""The two passes of the loss: their checks, their results' memory, and the call of a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends
from yolo_fast.geometry import Geometry, Shape, is_encoded, of_prediction
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8
from yolo_fast.loss_options import TERMS
from yolo_fast.ops.library import KERNEL_TYPES, check_tensors
from yolo_fast.ops.plan import Plan, head_of
from yolo_fast.ops.rows import check_row_layout, to_device
from yolo_fast.targets import check_rows

Tensors = Sequence[Tensor]

_MAX_CHECKED = 1024
_checked: dict[tuple[Any, ...], Plan] = {}  # by everything that _check looks at


def forward(
    pred: Tensors,
    targets: Tensors,
    seen: Tensor | None,
    spec: str,
    image_size: Shape | None,
    mean: bool,
    backend: str | None,
    complete: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Loss, terms, ``dropped`` and what backward needs. Unless ``complete``, those that can be are None."""
    plan, first = _plan_for(pred, targets, seen, spec, image_size, mean), pred[0]
    device, rows = first.device, targets[0]
    kernels = backends.kernels(backend, device, "yolo_loss", spec)
    if kernels.name != "cpu":
        if rows.is_cpu and not plan.encoded:
            check_rows(rows, plan.geometry.batch, plan.head.num_classes)
        targets = [to_device(tensor, device) for tensor in targets]
    results = _results(first, plan.saved, complete)
    if kernels.run("loss_forward", plan, pred, targets, seen, *results):
        check_rows(rows, plan.geometry.batch, plan.head.num_classes)
    return results


def backward(
    grad_loss: Tensor | None,
    grad_terms: Tensor | None,
    pred: Tensors,
    targets: Tensors,
    seen: Tensor | None,
    saved: Tensor | None,
    spec: str,
    image_size: Shape | None,
    mean: bool,
    backend: str | None,
) -> list[Tensor]:
    plan = _plan_for(pred, targets, seen, spec, image_size, mean)
    device = pred[0].device
    if grad_loss is not None:
        _check_small("grad_loss", grad_loss, (), torch.float32, device)
    if grad_terms is not None:
        _check_small("grad_terms", grad_terms, (len(TERMS),), torch.float32, device)
    if plan.saved:
        if saved is None or not saved.is_contiguous():
            raise ValueError("saved must be the last result of yolo_loss")
        _check_small("saved", saved, (plan.saved,), torch.int32, device)
    kernels = backends.kernels(backend, device, "yolo_loss", spec)
    if kernels.name != "cpu":
        targets = [to_device(tensor, device) for tensor in targets]
    grads = [torch.empty_like(tensor) for tensor in pred]
    kernels.run(
        "loss_backward",
        plan,
        pred,
        targets,
        seen,
        saved if plan.saved else None,
        grad_loss,
        grad_terms,
        grads,
    )
    return grads


def fake_forward(
    pred: Tensors, targets: Tensors, seen: Tensor | None, spec: str, image_size: Shape | None, *_: Any
) -> Any:
    head = head_of(spec)
    geometry, _encoded = _check(pred, targets, head, image_size)
    return _results(pred[0], _saved_size(head, geometry), True)


def fake_backward(
    grad_loss: Tensor | None, grad_terms: Tensor | None, pred: Tensors, *_: Any
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in pred]


def _results(
    like: Tensor, saved: int, complete: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return (
        like.new_empty((), dtype=torch.float32),
        like.new_empty(len(TERMS), dtype=torch.float32) if complete else None,
        like.new_empty((), dtype=torch.int64) if complete else None,
        like.new_empty(saved, dtype=torch.int32) if complete or saved else None,
    )


def _saved_size(head: Head, geometry: Geometry) -> int:
    boxes = geometry.batch * geometry.boxes
    if isinstance(head, YOLOv2 | YOLOv3 | YOLOv5):
        return boxes  # whether each is ignored, or its objectness logit
    if isinstance(head, YOLOv8 | YOLOX):
        return 1 + boxes * (2 if isinstance(head, YOLOv8) else 1)  # the divisor, the owners, their weights
    return 0


def _plan_for(
    pred: Tensors, targets: Tensors, seen: Tensor | None, spec: str, image_size: Shape | None, mean: bool
) -> Plan:
    key: tuple[Any, ...] = (spec, image_size if image_size is None else tuple(image_size), mean, len(pred))
    for tensor in (*pred, *targets):
        key += (tensor.shape, tensor.dtype, tensor.device)
    plan = _checked.get(key)
    if plan is None:
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        plan = _checked[key] = _plan(
            spec, *_check(pred, targets, head_of(spec), image_size), pred[0].device, mean
        )
    if seen is not None:
        _check_small("seen", seen, (), torch.int64, pred[0].device)
    return plan


@functools.lru_cache(maxsize=256)
def _plan(spec: str, geometry: Geometry, encoded: bool, device: torch.device, mean: bool) -> Plan:
    head = head_of(spec)
    plan = Plan(head, geometry, device)
    plan.encoded, plan.saved = encoded, _saved_size(head, geometry)
    if isinstance(head, YOLOv1 | YOLOv2 | YOLOv3):  # darknet sums over images; the later heads take means
        plan.scale = 1 / max(geometry.batch, 1) if mean else 1
    else:
        plan.scale = 1 if mean else geometry.batch
    return plan


def _check(pred: Tensors, targets: Tensors, head: Head, image_size: Shape | None) -> tuple[Geometry, bool]:
    """The geometry, and whether the targets are an encoding."""
    geometry = of_prediction(head, [tensor.shape for tensor in pred], image_size)
    encoded = is_encoded(head, geometry, [tensor.shape for tensor in targets])
    device = pred[0].device
    check_tensors("pred", pred, device)
    for tensor in targets:
        if tensor.device != device and not (tensor.is_cpu and device.type != "cpu"):
            raise ValueError(f"targets must be on {device}, like pred, or on the CPU, got {tensor.device}")
        if encoded:
            check_tensors("encoded targets", [tensor], tensor.device, (*KERNEL_TYPES, torch.float64))
        else:
            check_row_layout(tensor)
    return geometry, encoded


def _check_small(name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
