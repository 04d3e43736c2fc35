"""YOLOv3: darknet's yolo layer."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import softplus

from yolo_fast.reference.anchored import Layer, Positives, best_overlap, overlaps, owned
from yolo_fast.reference.boxes import centred
from yolo_fast.reference.objects import Objects


def loss(pred: Tensor, positives: Positives, objects: Objects, layer: Layer) -> dict[str, Tensor]:
    """One level's terms, summed over the batch. ``objects`` form the ignore mask."""
    valid = positives.objects.valid
    box, objectness, classes = layer.split(pred)
    is_owned = owned(positives, layer)
    best = best_overlap(centred(*layer.predicted(box.detach())), objects)
    ignored = best.view_as(is_owned) > layer.head.ignore_threshold

    offset, log_size = layer.at(box, positives).chunk(2, 1)
    true_offset, true_log_size = positives.code.chunk(2, 1)
    error = (_divergence(offset, true_offset) + (log_size - true_log_size).square() / 2).sum(1)
    foreground = bce(layer.at(objectness, positives)[:, 0], positives.objectness, reduction="none")
    background = softplus(objectness.masked_fill(is_owned | ignored, -torch.inf), threshold=40)
    class_error = bce(layer.at(classes, positives), positives.classes, reduction="none").sum(1)
    return {
        "box": (positives.size_weight * error).where(valid, 0).sum(),
        "objectness": foreground.where(valid, 0).sum() + background.sum(),
        "class": class_error.where(valid, 0).sum(),
    }


def truth_claims(pred: Tensor, objects: Objects, layer: Layer, threshold: float) -> tuple[Objects, Tensor]:
    """The slots whose box has an IoU above ``threshold``, and for each the first object of highest IoU."""
    predicted = centred(*layer.predicted(layer.split(pred.detach())[0]))
    best = best_overlap(predicted, objects)
    count = len(objects.image)
    number, first = torch.arange(count, device=pred.device), torch.full_like(best, count, dtype=torch.int64)
    for block, overlap in overlaps(predicted, objects):
        image = objects.image[block]
        claimant = torch.where(overlap == best[image], number[block, None], count)
        first.scatter_reduce_(0, image[:, None].expand_as(claimant), claimant, "amin")
    slot = (best > threshold).flatten().nonzero()[:, 0]
    return objects.take(first.flatten()[slot]), slot


def _divergence(logit: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy less the target's entropy. Near 0, where that is all rounding, it has its own form."""
    gap = logit - target.logit()
    near = gap.abs() < 1
    gap = gap.where(near, 0)
    entropy = -target.xlogy(target) - (1 - target).xlogy(1 - target)
    far_value = bce(logit, target, reduction="none") - entropy
    return torch.where(near, (target * gap.expm1()).log1p() - target * gap, far_value)
