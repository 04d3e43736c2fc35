"""YOLOv8, 11 and 26: task-aligned assignment, CIoU, and DFL or L1."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv8
from yolo_fast.reference.boxes import EPSILON, Boxes, centred, ciou, cornered, pair
from yolo_fast.reference.objects import Objects
from yolo_fast.reference.points import by_image, highest, in_pixels, opaque, points, settle

_MARGIN = 1e-9


def loss(pred: list[Tensor], objects: Objects, head: YOLOv8, geometry: Geometry) -> dict[str, Tensor]:
    """The terms, over the batch's total weight."""
    sides, scores = pred[0].unflatten(1, (4, head.reg_max)), pred[1]
    objects = in_pixels(objects, geometry)
    cell, stride = points(head.strides, geometry, scores)
    predicted = _pixel_boxes(sides.detach(), cell, stride)
    owner, weight = _assign_op([scores.detach(), predicted, (cell + 0.5) * stride], list(objects), head.spec)

    image, point = (owner >= 0).nonzero().unbind(1)
    truth, weight = objects.take(owner[image, point]), weight[image, point]
    centre, stride, total = cell[:, point] + 0.5, stride[point], weight.sum().clamp(min=1)
    low, high, _ = centred(truth.centre, truth.size)
    low, high = low / stride, high / stride
    logits = sides[image, :, :, point].permute(1, 2, 0)  # [4, R, P]
    distance = _distances(logits)
    overlap = ciou(_corners(centre - distance[:2], centre + distance[2:]), _corners(low, high))

    true_distance = torch.cat([centre - low, high - centre])
    if head.reg_max > 1:
        error = _distribution_loss(logits, true_distance.clamp(0, head.reg_max - 1.01))
    else:
        pixels = pair(geometry.image_size[1], geometry.image_size[0], low).repeat(2, 1)
        error = (distance - true_distance).abs() * stride / pixels

    labels = torch.zeros_like(scores).index_put_((image, truth.label, point), weight)
    class_weights = None if head.class_weights is None else scores.new_tensor(head.class_weights)[:, None]
    return {
        "box": head.lambda_box * (weight * (1 - overlap)).sum() / total,
        "class": head.lambda_class * bce(scores, labels, class_weights, reduction="sum") / total,
        "distance": head.lambda_distance * (weight * error.mean(0)).sum() / total,
    }


def decode(pred: list[Tensor], head: YOLOv8, geometry: Geometry) -> tuple[Boxes, None, Tensor]:
    """Pixel boxes ``[2, N, A]``, no objectness, and class probabilities ``[N, A, C]``."""
    corners = _pixel_boxes(pred[0].unflatten(1, (4, head.reg_max)), *points(head.strides, geometry, pred[1]))
    return cornered(corners[:2], corners[2:]), None, pred[1].sigmoid().transpose(1, 2)


def _unassigned(scores: Tensor) -> list[Tensor]:
    shape = (scores.shape[0], scores.shape[2])
    return [scores.new_full(shape, -1, dtype=torch.int64), scores.new_zeros(shape)]


def _assign(
    scores: Tensor, predicted: Tensor, centres: Tensor, objects: Objects, head: YOLOv8
) -> list[Tensor]:
    """Each point's object (or -1) and weight, both ``[N, A]``. Everything is in pixels."""
    owner, weight = _unassigned(scores)
    below, widened = head.widening
    for image, numbers in by_image(objects):
        _, label, centre, size, _ = objects.take(numbers)
        region = centred(centre[..., None], size.masked_fill(size < below, widened)[..., None])
        inside = (centres[:, None] - region.low > _MARGIN) & (region.high - centres[:, None] > _MARGIN)
        number, point = (inside[0] & inside[1]).nonzero().unbind(1)

        low, high, _ = centred(centre[:, number], size[:, number])
        overlap, metric = size.new_zeros(2, len(numbers), centres.shape[1])
        pairs = ciou(_corners(low, high), _corners(*predicted[:, image, point].chunk(2))).clamp(min=0)
        overlap[number, point] = pairs
        metric[number, point] = scores[image, label[number], point].sigmoid() ** head.alpha * pairs**head.beta

        taken = settle(highest(metric, head.top_k) & (metric != 0), overlap)
        metric = metric.where(taken, 0)
        if head.top_k2 is not None and head.top_k2 != head.top_k:
            taken = highest(metric, head.top_k2) & (metric != 0)
        scale = overlap.where(taken, 0).amax(1) / (metric.amax(1) + _MARGIN)
        number, point = taken.nonzero().unbind(1)
        owner[image, point], weight[image, point] = numbers[number], metric[number, point] * scale[number]
    return [owner, weight]


_assign_op = opaque("assign_v8", _assign, _unassigned)


def _distances(logits: Tensor) -> Tensor:
    """The expected bin of ``logits [..., R, A]``, or the one output if R is 1."""
    if logits.shape[-2] == 1:
        return logits.squeeze(-2)
    return (logits.softmax(-2) * torch.arange(logits.shape[-2], device=logits.device)[:, None]).sum(-2)


def _pixel_boxes(sides: Tensor, cell: Tensor, stride: Tensor) -> Tensor:
    """Corners ``[4, N, A]`` of ``sides [N, 4, R, A]``."""
    before, after = _distances(sides).transpose(0, 1).chunk(2)
    centre = cell[:, None] + 0.5
    return torch.cat([centre - before, centre + after]) * stride


def _corners(low: Tensor, high: Tensor) -> Boxes:
    """CIoU adds its epsilon to the height of a box that is given by corners."""
    return Boxes(low, high, high - low + pair(0, EPSILON, low))


def _distribution_loss(logits: Tensor, distance: Tensor) -> Tensor:
    """The cross-entropy of ``logits [4, R, P]`` against the two bins around ``distance [4, P]``."""
    log_p, left = logits.log_softmax(1), distance.long()
    at_left, at_right = log_p.gather(1, torch.stack([left, left + 1], 1)).unbind(1)
    return -(left + 1 - distance) * at_left - (distance - left) * at_right
