"""YOLOv2 and YOLO9000: darknet's region layer."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolo_fast.heads import YOLOv2
from yolo_fast.reference import tree
from yolo_fast.reference.anchored import Layer, Positives, best_overlap, owned
from yolo_fast.reference.boxes import Boxes, centred, iou
from yolo_fast.reference.objects import Objects


def loss(
    pred: Tensor, positives: Positives, objects: Objects, layer: Layer, seen: int | Tensor | None
) -> dict[str, Tensor]:
    """The terms, summed over the batch. ``objects`` form the ignore mask."""
    head, valid = layer.head, positives.objects.valid
    assert isinstance(head, YOLOv2)
    box, objectness, classes = layer.split(pred)
    predicted = centred(*layer.predicted(box.detach()))
    is_owned = owned(positives, layer)
    ignored = best_overlap(predicted, objects).view_as(is_owned) > head.ignore_threshold

    offset, log_size = layer.at(box, positives).chunk(2, 1)
    error = (torch.cat([offset.sigmoid(), log_size], 1) - positives.code).square().sum(1)
    box_term = head.lambda_coord / 2 * (positives.size_weight * error).where(valid, 0).sum()
    if isinstance(seen, Tensor) or (seen is not None and seen < head.prior_images):
        offset, log_size = box.where(~is_owned & (seen < head.prior_images), 0).chunk(2, 2)
        prior = (offset.sigmoid() - 0.5).square().sum() + log_size.square().sum()
        box_term = box_term + head.lambda_prior / 2 * prior

    target = positives.objectness
    if head.rescore:
        own = Boxes(*(field.flatten(1)[:, positives.slot] for field in predicted))
        target = target * iou(own, centred(positives.objects.centre, positives.objects.size))
    error = (layer.at(objectness, positives)[:, 0].sigmoid() - target).where(valid, 0)
    background = objectness.masked_fill(is_owned | ignored, -torch.inf).sigmoid()
    class_error = _class_error(layer.at(classes, positives), positives.classes, head)
    return {
        "box": box_term,
        "objectness": (head.lambda_obj * error.square().sum() + head.lambda_noobj * background.square().sum())
        / 2,
        "class": head.lambda_class * class_error.where(valid[:, None], 0).sum(),
    }


def probabilities(logits: Tensor, head: YOLOv2) -> Tensor:
    """The class probabilities of ``logits [..., C]``."""
    if head.tree is not None:
        return tree.probabilities(logits, head.tree)
    return logits.softmax(-1) if head.softmax else logits.sigmoid()


def _class_error(logits: Tensor, labels: Tensor, head: YOLOv2) -> Tensor:
    if head.tree is not None:
        group = tree.groups(head.tree, logits.device)
        on_path = tree.group_sum(labels.abs(), group) != 0
        return -labels * tree.log_conditional(logits.where(on_path, 0), group)
    return -labels * logits.log_softmax(1) if head.softmax else bce(logits, labels, reduction="none")
