"""YOLOX: SimOTA assignment, squared IoU, and optional L1."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOX
from yolo_fast.reference.boxes import Boxes, centred, iou, size_factor
from yolo_fast.reference.objects import Objects, one_hot
from yolo_fast.reference.points import by_image, highest, in_pixels, opaque, points, settle

_FAR_COST = 1e6
_LEAST_LOG = -100


def loss(pred: list[Tensor], objects: Objects, head: YOLOX, geometry: Geometry) -> dict[str, Tensor]:
    """The terms, over the number of the batch's foreground points."""
    outputs = torch.cat([level.flatten(2) for level in pred], 2)
    objects = in_pixels(objects, geometry)
    cell, stride = points(head.strides, geometry, outputs)
    (owner,) = _assign_op([outputs.detach(), cell, stride], list(objects), head.spec)

    foreground = owner >= 0
    image, point = foreground.nonzero().unbind(1)
    truth, chosen = objects.take(owner[image, point]), outputs[image, :, point]
    cell, stride, count = cell[:, point], stride[point], foreground.sum().clamp(min=1)
    overlap = iou(_boxes(chosen.T[:4], cell, stride), centred(truth.centre, truth.size), 1e-16)
    labels = one_hot(truth.label, head.num_classes, outputs.dtype) * overlap.detach()[:, None]
    terms = {
        "box": head.lambda_box * (1 - overlap.square()).sum() / count,
        "objectness": bce(outputs[:, 4], foreground.to(outputs.dtype), reduction="sum") / count,
        "class": bce(chosen[:, 5:], labels, reduction="sum") / count,
    }
    if head.use_l1:
        code = torch.cat([truth.centre / stride - cell, (truth.size / stride + 1e-8).log()])
        terms["distance"] = (chosen.T[:4] - code).abs().sum() / count
    return terms


def decode(pred: list[Tensor], head: YOLOX, geometry: Geometry) -> tuple[Boxes, Tensor, Tensor]:
    """Pixel boxes ``[2, N, A]``, objectness ``[N, A]`` and class probabilities ``[N, A, C]``."""
    outputs = torch.cat([level.flatten(2) for level in pred], 2)
    cell, stride = points(head.strides, geometry, outputs)
    boxes = _boxes(outputs[:, :4].transpose(0, 1), cell[:, None], stride)
    return boxes, outputs[:, 4].sigmoid(), outputs[:, 5:].sigmoid().transpose(1, 2)


def _unassigned(outputs: Tensor) -> list[Tensor]:
    return [outputs.new_full((outputs.shape[0], outputs.shape[2]), -1, dtype=torch.int64)]


def _assign(outputs: Tensor, cell: Tensor, stride: Tensor, objects: Objects, head: YOLOX) -> list[Tensor]:
    """Each point's object (or -1), ``[N, A]``. The objects are in pixels."""
    (owner,) = _unassigned(outputs)
    centres = (cell[:, None] + 0.5) * stride
    for image, numbers in by_image(objects):
        _, label, centre, size, _ = objects.take(numbers)
        near = (centres - centre[..., None]).abs() < head.center_radius * stride
        near = near[0] & near[1]
        candidates = near.any(0).nonzero()[:, 0]
        if not len(candidates):
            continue
        output = outputs[image][:, candidates]
        predicted = _boxes(output[:4, None], cell[:, None, candidates], stride[candidates])
        overlap = iou(centred(centre[..., None], size[..., None]), predicted)

        # The cross-entropy against a one-hot label is that against no class, with one class changed.
        score = (output[5:].sigmoid() * output[4].sigmoid()).sqrt()
        present, absent = -score.log().clamp(min=_LEAST_LOG), -(-score).log1p().clamp(min=_LEAST_LOG)
        cost = absent.sum(0) + (present - absent)[label] - head.iou_cost * (overlap + 1e-8).log()
        cost = cost + _FAR_COST * ~near[:, candidates]

        counts = (
            overlap.nan_to_num(0).topk(min(head.top_k, len(candidates))).values.sum(1).long().clamp(min=1)
        )
        number, point = settle(highest(-cost, counts), -cost).nonzero().unbind(1)
        owner[image, candidates[point]] = numbers[number]
    return [owner]


_assign_op = opaque("assign_yolox", _assign, _unassigned)


def _boxes(output: Tensor, cell: Tensor, stride: Tensor) -> Boxes:
    return centred((output[:2] + cell) * stride, size_factor(output[2:]) * stride)
