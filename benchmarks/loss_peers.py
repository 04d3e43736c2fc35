"""The steps that are timed for a loss, its floor and its peers."""

import libraries
import torch
from harness.cases import need
from harness.gpu import rotating


def training_step(loss_of, pred):
    """A call that gives ``loss_of(pred)`` and its gradients."""

    def prepare(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]

        def step():
            loss = loss_of(leaves)
            return loss.detach(), torch.autograd.grad(loss, leaves)  # a live graph would spoil a capture

        return step

    return rotating(prepare, pred)


def assert_same_step(ours, theirs):
    """Among millions of decisions a near tie can fall either way, so gradients are compared in norm."""
    (loss, grads), (their_loss, their_grads) = ours, theirs
    torch.testing.assert_close(loss, their_loss, rtol=1e-3, atol=0)
    difference = sum((a.float() - b.float()).square().sum() for a, b in zip(grads, their_grads, strict=True))
    assert difference <= 0.02**2 * sum(grad.float().square().sum() for grad in their_grads)


def zeroing(tensors):
    """The floor: zeroing new tensors of these sizes."""
    return lambda: [torch.zeros_like(tensor) for tensor in tensors]


def ultralytics_loss(head, rows, image_size):
    """Ultralytics' own criterion for a YOLOv8 head, as a function of ``pred``. It reduces as "sum"."""
    model = libraries.ultralytics_model(head.num_classes, head.reg_max, head.strides, rows.device)
    criterion, batch = (
        need("ultralytics.utils.loss").v8DetectionLoss(model),
        libraries.ultralytics_batch(rows),
    )
    feats = [
        rows.new_empty(1, 0, image_size[0] // stride, image_size[1] // stride) for stride in head.strides
    ]
    return lambda pred: criterion({"boxes": pred[0], "scores": pred[1], "feats": feats}, batch)[0].sum()


def dense_v1_loss(pred, target, head):
    """YOLOv1's loss as most training code has it: two boxes per cell, and a target that the loader has made.

    Of the ways of writing it that were timed, this one compiles best. Sizes must be positive.
    """
    truth, has_object = target[..., :4], target[..., 4]
    first, second, classes = pred.split([5, 5, head.num_classes], -1)
    with torch.no_grad():
        (iou0, distance0), (iou1, distance1) = (_fit(box, truth, pred.shape[1]) for box in (first, second))
        swap = torch.where((iou0 > 0) | (iou1 > 0), iou1 > iou0, distance1 < distance0)[..., None]
    x, y, w, h, confidence = torch.where(swap, second, first).unbind(-1)
    other_confidence = torch.where(swap, first, second)[..., 4]
    true_x, true_y, true_w, true_h = truth.unbind(-1)
    root_w, root_h = (side * side.clamp(min=1e-3).rsqrt() for side in (w, h))

    box = (
        (x - true_x) ** 2 + (y - true_y) ** 2 + (root_w - true_w.sqrt()) ** 2 + (root_h - true_h.sqrt()) ** 2
    )
    of_objects = head.lambda_coord * box + head.lambda_obj * (confidence - 1) ** 2
    of_objects = of_objects + head.lambda_class * (classes - target[..., 10:]).square().sum(-1)
    background = other_confidence**2 + (1 - has_object) * confidence**2
    return (has_object * of_objects + head.lambda_noobj * background).sum()


def _fit(box, truth, cells):
    """The IoU of two boxes of a cell, and their squared distance, which decides where nothing overlaps."""
    intersection, distance = 1, 0
    for axis in range(2):
        gap = (box[..., axis] - truth[..., axis]) / cells
        side, true_side = box[..., 2 + axis], truth[..., 2 + axis]
        overlap = ((side + true_side) / 2 - gap.abs()).minimum(side.minimum(true_side))
        intersection = intersection * overlap.clamp(min=0)
        distance = distance + gap.square() + (side - true_side).square()
    return intersection / (box[..., 2] * box[..., 3] + truth[..., 2] * truth[..., 3] - intersection), distance
