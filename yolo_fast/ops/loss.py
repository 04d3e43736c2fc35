"""``yolo_loss``, and its way into autograd."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from yolo_fast import backends
from yolo_fast.geometry import Prediction, Shape, as_tensors, check_image_size
from yolo_fast.heads import Head, YOLOv1, check_head
from yolo_fast.loss_options import is_mean, name_terms, read_seen
from yolo_fast.ops import loss_passes
from yolo_fast.ops.library import LIBRARY, profiled
from yolo_fast.ops.loss_transforms import (
    Call,
    TransformedLoss,
    backward_op,
    forward_op,
    refuse_second_derivative,
)
from yolo_fast.reference import loss as reference
from yolo_fast.targets import as_extras, as_targets
from yolo_fast.torch_internals import is_plain, is_transformed, plain_apply


@overload
def yolo_loss(
    pred: Prediction,
    targets: Prediction,
    head: Head = ...,
    *,
    image_size: Shape | None = ...,
    reduction: str = ...,
    seen: int | Tensor | None = ...,
    return_terms: Literal[False] = ...,
    backend: str | None = ...,
    **extras: Tensor | None,
) -> Tensor: ...
@overload
def yolo_loss(
    pred: Prediction,
    targets: Prediction,
    head: Head = ...,
    *,
    image_size: Shape | None = ...,
    reduction: str = ...,
    seen: int | Tensor | None = ...,
    return_terms: Literal[True],
    backend: str | None = ...,
    **extras: Tensor | None,
) -> tuple[Tensor, dict[str, Tensor]]: ...
def yolo_loss(
    pred: Prediction,
    targets: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    reduction: str = "mean",
    seen: int | Tensor | None = None,
    return_terms: bool = False,
    backend: str | None = None,
    **extras: Tensor | None,
) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
    """The head's loss, as a float32 scalar (float64 for float64), with assignment and all terms fused.

    ``pred`` has the layout that ``head`` describes. ``targets`` are rows ``[T, 6]`` of
    ``(image, class, cx, cy, w, h)``, normalised and in any order, with image -1 for padding; or what
    ``encode_targets`` gives. ``image_size`` is ``(height, width)``; only YOLOv8's family needs it.
    ``"sum"`` is N times ``"mean"``. ``seen`` counts training images for YOLOv2's prior phase, and None is
    past it.
    ``extras`` are ``masks=`` or ``mask_map=`` for ``YOLOv8Seg``, and ``keypoints=`` for ``YOLOv8Pose``.

    With ``return_terms`` the result is ``(loss, terms)``: detached terms that add up to the loss, and
    ``dropped``, the number of boxes lost to collisions or zero size.
    """
    result = _run(pred, targets, head, image_size, reduction, seen, backend, return_terms, extras)
    return (result[0], name_terms(head, *result[1:])) if return_terms else result[0]


def loss_terms(
    pred: Prediction,
    targets: Prediction,
    head: Head,
    *,
    image_size: Shape | None = None,
    reduction: str = "mean",
    seen: int | Tensor | None = None,
    backend: str | None = None,
    **extras: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As ``yolo_loss``, as a differentiable vector in the order of ``head.terms``, and ``dropped``."""
    _, terms, dropped = _run(pred, targets, head, image_size, reduction, seen, backend, True, extras)
    return terms, dropped


def _run(
    pred: Prediction,
    targets: Prediction,
    head: Head,
    image_size: Shape | None,
    reduction: str,
    seen: int | Tensor | None,
    backend: str | None,
    with_terms: bool,
    extras: dict[str, Tensor | None],
) -> Sequence[Tensor]:
    """The loss and, at least if asked for, the terms and ``dropped``."""
    check_head(head)
    pred = as_tensors(pred)
    device, double = pred[0].device, False
    for tensor in pred:
        double |= tensor.dtype == torch.float64
    if backends.runs_reference(backend, device, double, "yolo_loss", head.spec):
        with profiled("yolo_loss"):
            terms, dropped = reference.loss_terms(
                pred, targets, head, image_size=image_size, reduction=reduction, seen=seen, **extras
            )
        return terms.sum(), terms, dropped

    targets = as_targets(targets, head)
    if extras or head.extra_targets:
        targets += as_extras(extras, head)
    if seen is not None:
        seen = read_seen(seen, head, device)
    options = (
        head.spec,
        None if image_size is None else check_image_size(image_size),
        is_mean(reduction),
        backend,
    )
    if is_transformed():
        detached = [tensor.detach() for tensor in targets]
        return TransformedLoss.apply(Call(len(pred), options), seen, *pred, *detached)[:3]
    if is_plain(pred + targets):
        return _apply_plain((targets, seen, options, with_terms, torch.is_grad_enabled()), *pred)
    return forward_op(pred, [tensor.detach() for tensor in targets], seen, *options)[:3]


def _keep(
    ctx: Any,
    pred: Sequence[Tensor],
    targets: Sequence[Tensor],
    seen: Tensor | None,
    saved: Tensor | None,
    options: Sequence[Any],
) -> None:
    ctx.save_for_backward(seen, saved, *pred, *targets)
    ctx.call = len(pred), options
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_loss: Tensor | None, grad_terms: Tensor | None) -> list[Tensor]:
    (seen, saved, *tensors), (levels, options) = ctx.saved_tensors, ctx.call
    given = [grad for grad in (grad_loss, grad_terms) if grad is not None]
    forecast, early, ctx.early = ctx.forecast, ctx.early, None
    # With create_graph, only the registered op leaves a node that refuses a second derivative.
    is_direct = not torch.is_grad_enabled() and is_plain(tensors + given)
    if is_direct and forecast and (grads := forecast.settle(early, grad_loss, grad_terms)):
        return grads
    del early  # before others take their place
    run = loss_passes.backward if is_direct else backward_op
    return run(grad_loss, grad_terms, tensors[:levels], tensors[levels:], seen, saved, *options)


class _PlainLoss(torch.autograd.Function):
    """The two passes without the dispatcher, which takes longer than a small head's kernels."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *pred: Tensor) -> tuple[Tensor | None, ...]:
        targets, seen, options, with_terms, is_recorded = call
        spec, image_size, mean, backend = options
        plan = loss_passes.checked_plan(pred, targets, seen, spec, image_size, mean)
        kernels = backends.kernels(backend, pred[0].device, "yolo_loss", spec)
        forecast = plan.forecast if kernels.name == "cpu" and is_recorded else None
        early = forecast.begin(pred) if forecast and any(ctx.needs_input_grad) else None
        loss, terms, dropped, saved = loss_passes.run_forward(
            plan, kernels, pred, targets, seen, with_terms, early
        )
        _keep(ctx, pred, targets, seen, saved, options)
        ctx.forecast, ctx.early = forecast, early
        return (loss, terms, dropped) if with_terms else (loss,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads[0], grads[1] if len(grads) > 1 else None)


_apply_plain = plain_apply(_PlainLoss)


def _setup_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    pred, targets, seen, *options = inputs
    _keep(ctx, pred, targets, seen, output[3], options)
    ctx.forecast = ctx.early = None
    ctx.no_gradients = ([None] * len(targets), *[None] * (len(inputs) - 2))


def _differentiate_op(
    ctx: Any, grad_loss: Tensor | None, grad_terms: Tensor | None, *_: Any
) -> tuple[Any, ...]:
    return _gradients(ctx, grad_loss, grad_terms), *ctx.no_gradients


torch.library.register_autograd(forward_op, _differentiate_op, setup_context=_setup_op, lib=LIBRARY)
torch.library.register_autograd(backward_op, refuse_second_derivative, lib=LIBRARY)
