"""The launchers of ``yolo_loss``: YOLOv1, v2 without a tree, and v3."""

from typing import TYPE_CHECKING

from torch import Tensor

from yolo_fast.heads import YOLOv1, YOLOv2, YOLOv3
from yolo_fast.kernels import anchored, anchored_loss, v1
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
    head, geometry, pred, targets = plan.head, plan.geometry, one_type(pred), one_type(targets)
    if isinstance(head, YOLOv1):
        claims = None if plan.encoded else v1.claim_rows(targets[0], head, geometry)
        sums = v1.loss(head, pred[0], claims or targets[0])
    else:
        assert isinstance(head, YOLOv2 | YOLOv3)
        if plan.encoded:
            claims = anchored.list_encoded(targets, head, geometry)
        else:
            claims = anchored.claim_rows(targets[0], head, geometry)
        sums = anchored_loss.loss(
            head, geometry, pred, claims, targets if plan.encoded else None, seen, saved
        )
    assert sums is not None
    finish(sums, claims, plan.scale, loss, terms, dropped)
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
    head, geometry, pred, targets = plan.head, plan.geometry, one_type(pred), one_type(targets)
    upstream = Upstream(grad_loss, None if grad_terms is None else grad_terms.contiguous(), float(plan.scale))
    # Most of a gradient is 0, and a memset writes that at full width in any layout.
    zeros = [grad.zero_() for grad in one_type(grads)]
    if isinstance(head, YOLOv1):
        given = targets[0] if plan.encoded else v1.claim_rows(targets[0], head, geometry)
        v1.loss(head, pred[0], given, zeros[0], upstream)
    else:
        assert isinstance(head, YOLOv2 | YOLOv3)
        claims = None if plan.encoded else anchored.claim_rows(targets[0], head, geometry)
        encoded = targets if plan.encoded else None
        anchored_loss.loss(head, geometry, pred, claims, encoded, seen, saved, zeros, upstream)
    for grad, written in zip(grads, zeros, strict=True):
        if written is not grad:
            grad.copy_(written)
