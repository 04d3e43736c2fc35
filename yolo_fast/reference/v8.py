"""YOLOv8, 11 and 26: task-aligned assignment, CIoU, and DFL or L1."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv8
from yolo_fast.reference import task_aligned
from yolo_fast.reference.boxes import EPSILON, Boxes, centred, ciou, pair
from yolo_fast.reference.objects import Objects
from yolo_fast.reference.points import Foreground, foreground, image_sides, in_pixels, points
from yolo_fast.reference.task_aligned import Pairs
from yolo_fast.transfers import constant


def loss(pred: list[Tensor], objects: Objects, head: YOLOv8, geometry: Geometry) -> dict[str, Tensor]:
    matched = foreground(*assign(pred, objects, head, geometry), objects, head.strides, geometry)
    return detection_terms(pred, matched, head, geometry)


def assign(pred: list[Tensor], objects: Objects, head: YOLOv8, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """An object takes the points inside it whose score and CIoU are best."""
    scores, objects = pred[1].detach(), in_pixels(objects, geometry)
    pairs = task_aligned.candidates(inside(objects, head, geometry), objects, scores)
    overlap = pair_ciou(pixel_boxes(pred[0].detach(), head, geometry), pairs, objects)
    return task_aligned.select(pairs, overlap, objects, scores, head)


def inside(objects: Objects, head: YOLOv8, geometry: Geometry) -> Tensor:
    """``[T, A]``: whether a point lies strictly inside an object, which is in pixels."""
    cell, stride = points(head.strides, geometry, objects.centre)
    x, y = (cell + 0.5) * stride
    low, high, _ = centred(objects.centre[..., None], task_aligned.widened(objects.size, head)[..., None])
    low, high = low + task_aligned.EPSILON, high - task_aligned.EPSILON
    return (x > low[0]) & (x < high[0]) & (y > low[1]) & (y < high[1])


def pair_ciou(predicted: Tensor, pairs: Pairs, objects: Objects) -> Tensor:
    """``[P]``: the CIoU, or 0 if that is less, of each pair's object and box of ``predicted [4, N, A]``."""
    low, high, _ = centred(objects.centre, objects.size)
    truth = _corners(low[:, pairs.number], high[:, pairs.number])
    return ciou(truth, _corners(*predicted[:, pairs.image, pairs.point].chunk(2))).clamp(min=0)


def detection_terms(
    pred: list[Tensor], matched: Foreground, head: YOLOv8, geometry: Geometry
) -> dict[str, Tensor]:
    """Boxes are compared in cells."""
    low, high, _ = centred(matched.truth.centre, matched.truth.size)
    low, high, point = low / matched.stride, high / matched.stride, matched.cell + 0.5
    logits = matched.of(pred[0])
    distance = distances(logits, head)
    overlap = ciou(_corners(point - distance[:2], point + distance[2:]), _corners(low, high))
    true_distance = torch.cat([point - low, high - point])
    return {
        "box": head.lambda_box * weighted_mean(1 - overlap, matched),
        "class": class_term(pred[1], matched, head),
        "distance": distance_term(logits, distance, true_distance, matched, head, geometry),
    }


def weighted_mean(errors: Tensor, matched: Foreground) -> Tensor:
    return (matched.weight * errors).sum() / _normaliser(matched)


def class_term(scores: Tensor, matched: Foreground, head: YOLOv8) -> Tensor:
    """A matched point's target is its weight, for its object's class. Every other target is 0."""
    labels = torch.zeros_like(scores)
    labels.index_put_((matched.image, matched.truth.label, matched.point), matched.weight)
    weights = head.class_weights
    factor = None if weights is None else constant(weights, scores.dtype, scores.device)[:, None]
    return head.lambda_class * bce(scores, labels, factor, reduction="sum") / _normaliser(matched)


def distance_term(
    logits: Tensor, distance: Tensor, target: Tensor, matched: Foreground, head: YOLOv8, geometry: Geometry
) -> Tensor:
    """DFL: the cross-entropy against the two bins around ``target [4, F]``. With one bin, L1."""
    if head.reg_max == 1:
        error = (distance - target).abs() * matched.stride / image_sides(geometry, target).repeat(2, 1)
    else:
        target = target.clamp(0, head.reg_max - 1.01)
        log_p, left = logits.unflatten(0, (4, head.reg_max)).log_softmax(1), target.long()
        at_left, at_right = log_p.gather(1, torch.stack([left, left + 1], 1)).unbind(1)
        error = -(left + 1 - target) * at_left - (target - left) * at_right
    return head.lambda_distance * weighted_mean(error.mean(0), matched)


def decode(pred: list[Tensor], head: YOLOv8, geometry: Geometry) -> tuple[Tensor, Tensor]:
    return pixel_boxes(pred[0], head, geometry).permute(1, 2, 0).contiguous(), pred[1].sigmoid().transpose(
        1, 2
    )


def pixel_boxes(logits: Tensor, head: YOLOv8, geometry: Geometry) -> Tensor:
    """Corners ``[4, N, A]`` of ``logits [N, 4R, A]``."""
    cell, stride = points(head.strides, geometry, logits)
    before, after = distances(logits, head).transpose(0, 1).chunk(2)
    point = cell[:, None] + 0.5
    return torch.cat([point - before, point + after]) * stride


def distances(logits: Tensor, head: YOLOv8) -> Tensor:
    """``[..., 4, A]``: each side's expected bin in ``logits [..., 4R, A]``, or the one output if R is 1."""
    if head.reg_max == 1:
        return logits
    bins = torch.arange(head.reg_max, device=logits.device)[:, None]
    return (logits.unflatten(-2, (4, head.reg_max)).softmax(-2) * bins).sum(-2)


def _normaliser(matched: Foreground) -> Tensor:
    return matched.weight.sum().clamp(min=1)


def _corners(low: Tensor, high: Tensor) -> Boxes:
    """CIoU adds its epsilon to the height of a box that is given by corners."""
    return Boxes(low, high, high - low + pair(0, EPSILON, low))
