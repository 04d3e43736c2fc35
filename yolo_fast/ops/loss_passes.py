"""The two passes of the loss: their checks, their results' memory, and the call of a kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends
from yolo_fast.geometry import Geometry, Shape
from yolo_fast.heads import Head
from yolo_fast.ops.forecast import EarlyGradients
from yolo_fast.ops.library import check_tensors
from yolo_fast.ops.plan import Plan, head_of
from yolo_fast.reference.loss import check_encoding
from yolo_fast.targets import check_extra_values, check_rows, check_targets
from yolo_fast.transfers import to_device

Tensors = Sequence[Tensor]
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_MAX_CHECKED = 1024
_checked: dict[tuple[Any, ...], Plan] = {}  # by everything that check_arguments looks at


def forward(
    pred: Tensors,
    targets: Tensors,
    seen: Tensor | None,
    spec: str,
    image_size: Shape | None,
    mean: bool,
    backend: str | None,
) -> Results:
    """Loss, terms, dropped and saved."""
    plan = checked_plan(pred, targets, seen, spec, image_size, mean)
    return run_forward(
        plan, backends.kernels(backend, pred[0].device, "yolo_loss", spec), pred, targets, seen
    )


def run_forward(
    plan: Plan,
    kernels: backends.Kernels,
    pred: Tensors,
    targets: Tensors,
    seen: Tensor | None,
    complete: bool = True,
    early: EarlyGradients | None = None,
) -> Results:
    """With ``complete=False``, terms and dropped are not allocated. It also fills any ``early``."""
    first, on_cpu = pred[0], kernels.name == "cpu"
    if not on_cpu:
        targets = stage(targets, plan, first.device, check=True)
    results = _results(first, plan.terms, plan.saved, complete)
    if early is None:
        has_bad_row = kernels.run("loss_forward", plan, pred, targets, seen, *results)
    else:
        has_bad_row = kernels.run("loss_fused", plan, pred, targets, seen, *results, *early[0], early[1])
    if has_bad_row:
        check_values(targets, plan)
    if plan.encoded and on_cpu and math.isnan(results[0].item()):
        check_encoding(targets, plan.head)  # the kernels give NaN for one that is not this head's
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
    plan = checked_plan(pred, targets, seen, spec, image_size, mean)
    device = pred[0].device
    if grad_loss is not None:
        _check_small("grad_loss", grad_loss, (), torch.float32, device)
    if grad_terms is not None:
        _check_small("grad_terms", grad_terms, (plan.terms,), torch.float32, device)
    if plan.saved:
        if saved is None or not saved.is_contiguous():
            raise ValueError("saved must be the last result of yolo_loss")
        _check_small("saved", saved, (plan.saved,), torch.int32, device)
    kernels = backends.kernels(backend, device, "yolo_loss", spec)
    if kernels.name != "cpu":
        targets = stage(targets, plan, device, check=False)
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
    geometry, _encoded = check_arguments(pred, targets, head, image_size)
    return _results(pred[0], len(head.terms), head.saved_size(geometry), True)


def fake_backward(
    grad_loss: Tensor | None, grad_terms: Tensor | None, pred: Tensors, *_: Any
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in pred]


def _results(like: Tensor, terms: int, saved: int, complete: bool) -> Results:
    return (
        like.new_empty((), dtype=torch.float32),
        like.new_empty(terms, dtype=torch.float32) if complete else None,
        like.new_empty((), dtype=torch.int64) if complete else None,
        like.new_empty(saved, dtype=torch.int32) if complete or saved else None,
    )


def check_values(targets: Tensors, plan: Plan) -> None:
    """Raise for the first bad row, or bad extra target. It takes longer than a kernel takes to notice one."""
    check_rows(targets[0], plan.geometry.batch, plan.head)
    check_extra_values(targets, plan.head)


def stage(targets: Tensors, plan: Plan, device: torch.device, check: bool) -> Tensors:
    """Bring the targets to a GPU. With ``check``, those that come from the CPU are checked there first."""
    if check and targets[0].is_cpu and not plan.encoded:
        check_values(targets, plan)
    elif check and plan.encoded and all(tensor.is_cpu for tensor in targets):
        check_encoding(targets, plan.head)
    if plan.pinned:
        plan.pinned.hold()
    return [to_device("targets", tensor, device) for tensor in targets]


def checked_plan(
    pred: Tensors,
    targets: Tensors,
    seen: Tensor | None,
    spec: str,
    image_size: Shape | None,
    mean: bool,
    assigning: bool = False,
) -> Plan:
    size = None if image_size is None else tuple(image_size)
    key: tuple[Any, ...] = (spec, size, mean, assigning, len(pred))
    for tensor in (*pred, *targets):
        key += (tensor.shape, tensor.dtype, tensor.device)
    plan = _checked.get(key)
    if plan is None:
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        plan = _checked[key] = _plan(
            spec, *check_arguments(pred, targets, head_of(spec), image_size, assigning), pred[0].device, mean
        )
    if seen is not None:
        _check_small("seen", seen, (), torch.int64, pred[0].device)
    return plan


@functools.lru_cache(maxsize=256)
def _plan(spec: str, geometry: Geometry, encoded: bool, device: torch.device, mean: bool) -> Plan:
    head = head_of(spec)
    plan = Plan(head, geometry, device)
    plan.encoded, plan.saved, plan.terms = encoded, head.saved_size(geometry), len(head.terms)
    if head.sums_over_images:
        plan.scale = 1 / max(geometry.batch, 1) if mean else 1
    else:
        plan.scale = 1 if mean else geometry.batch
    return plan


def check_arguments(
    pred: Tensors, targets: Tensors, head: Head, image_size: Shape | None, assigning: bool = False
) -> tuple[Geometry, bool]:
    """The geometry, and whether the targets are an encoding."""
    geometry = head.geometry_of([tensor.shape for tensor in pred], image_size)
    check_tensors("pred", pred, pred[0].device)
    needs_extras = not assigning or head.assigns_by_extras
    return geometry, check_targets(targets, head, geometry, pred[0].device, needs_extras)


def _check_small(name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
