"""The launchers of ``yolo_loss``: YOLOv1, v2 without a tree, and v3."""

from typing import TYPE_CHECKING

from torch import Tensor

from yolo_fast.kernels.registry import MODULES
from yolo_fast.kernels.terms import Upstream, finish
from yolo_fast.kernels.views import one_type

if TYPE_CHECKING:
    from yolo_fast.ops.plan import Plan


def loss_forward(
    plan: "Plan",
    pred: list[Tensor],
    targets: list[Tensor],
    seen: Tensor | None,
    loss: Tensor,
    terms: Tensor | None,
    dropped: Tensor | None,
    saved: Tensor | None,
) -> bool:
    """Gives False: that a row is bad cannot be known without waiting, and shows as NaN."""
    sums, lists = MODULES[plan.head.kind].forward(plan, one_type(pred), one_type(targets), seen, saved)
    finish(sums, lists, plan.scale, loss, terms, dropped)
    return False


def loss_backward(
    plan: "Plan",
    pred: list[Tensor],
    targets: list[Tensor],
    seen: Tensor | None,
    saved: Tensor | None,
    grad_loss: Tensor | None,
    grad_terms: Tensor | None,
    grads: list[Tensor],
) -> None:
    upstream = Upstream(grad_loss, None if grad_terms is None else grad_terms.contiguous(), float(plan.scale))
    # Most of a gradient is 0, and a memset writes that at full width in any layout.
    zeros = [grad.zero_() for grad in one_type(grads)]
    MODULES[plan.head.kind].backward(plan, one_type(pred), one_type(targets), seen, saved, zeros, upstream)
    for grad, written in zip(grads, zeros, strict=True):
        if written is not grad:
            grad.copy_(written)
