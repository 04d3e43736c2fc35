"""The loss's two torch ops, and how they work under ``torch.func`` and forward-mode differentiation.

A registered op can only have a backward formula, so an ``autograd.Function`` gives the transforms the rest.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from yolo_fast.ops import loss_passes
from yolo_fast.ops.library import define
from yolo_fast.torch_internals import in_forward_mode

_tangents_handled = contextvars.ContextVar("tangents_handled", default=False)


def _refusing_tangents(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """Torch drops the tangents that reach a registered op, which would make a derivative 0 in silence."""

    def run(*arguments: Any) -> Any:
        if in_forward_mode() and not _tangents_handled.get():
            raise RuntimeError(
                "torch.ops.yolo_fast.yolo_loss has no forward-mode derivative: "
                'call yolo_fast.ops.yolo_loss uncompiled, or with backend="reference"'
            )
        return implementation(*arguments)

    return run


_OPTIONS = "str head, SymInt[]? image_size, bool mean, str? backend"
forward_op = define(
    f"yolo_loss(Tensor[] pred, Tensor[] targets, Tensor? seen, {_OPTIONS})"
    " -> (Tensor loss, Tensor terms, Tensor dropped, Tensor saved)",
    _refusing_tangents(loss_passes.forward),
    loss_passes.fake_forward,
)
backward_op = define(
    "yolo_loss_backward(Tensor? grad_loss, Tensor? grad_terms, Tensor[] pred, Tensor[] targets, Tensor? seen,"
    f" Tensor? saved, {_OPTIONS}) -> Tensor[]",
    _refusing_tangents(loss_passes.backward),
    loss_passes.fake_backward,
)


@dataclass(frozen=True)
class Call:
    """The arguments that are not tensors. The tensors are ``pred`` and then the targets."""

    pred_tensors: int
    options: Sequence[Any]

    def run(self, op: Any, before: Sequence[Any], tensors: Sequence[Tensor], after: Sequence[Any]) -> Any:
        pred, targets = list(tensors[: self.pred_tensors]), list(tensors[self.pred_tensors :])
        token = _tangents_handled.set(True)
        try:
            with torch.no_grad():
                return tuple(op(*before, pred, targets, *after, *self.options))
        finally:
            _tangents_handled.reset(token)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError('the kernels of yolo_loss have no second derivative: use backend="reference"')


def _one_by_one(
    function: Callable[..., Any], size: int, dims: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    """``vmap`` as a loop: each loss has a normaliser of its own, so they cannot share a call."""
    results = [
        function(
            *(x.select(dim, i) if isinstance(dim, int) else x for x, dim in zip(arguments, dims, strict=True))
        )
        for i in range(size)
    ]
    return tuple(torch.stack(values) for values in zip(*results, strict=True)), (0,) * len(results[0])


class TransformedLoss(torch.autograd.Function):
    """Gives the loss, its terms, ``dropped`` and ``saved``."""

    @staticmethod
    def forward(call: Call, seen: Tensor | None, *tensors: Tensor) -> Any:
        return call.run(forward_op, (), tensors, (seen,))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, ctx.terms = inputs[0], output[1].shape[0]
        ctx.save_for_backward(output[3], *inputs[1:])
        ctx.save_for_forward(output[3], *inputs[1:])
        ctx.mark_non_differentiable(*output[2:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = _Gradients.apply(ctx.call, *upstream[:2], *ctx.saved_tensors)
        return None, None, *grads, *[None] * (len(ctx.saved_tensors) - 2 - len(grads))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        """Each term's derivative is its gradient's product with the tangent."""
        derivatives = []
        for term in torch.eye(ctx.terms, dtype=torch.float32, device=ctx.saved_tensors[0].device):
            grads = _Gradients.apply(ctx.call, None, term, *ctx.saved_tensors)
            products = [
                (grad.float() * tangent).sum() for grad, tangent in zip(grads, tangents[2:], strict=False)
            ]
            derivatives.append(torch.stack(products).sum())
        return torch.stack(derivatives).sum(), torch.stack(derivatives), None, None

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        return _one_by_one(TransformedLoss.apply, info.batch_size, dims, arguments)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(
        call: Call,
        grad_loss: Tensor | None,
        grad_terms: Tensor,
        saved: Tensor,
        seen: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        return call.run(backward_op, (grad_loss, grad_terms), tensors, (seen, saved))

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_derivative()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_second_derivative()

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        return _one_by_one(_Gradients.apply, info.batch_size, dims, arguments)
