"""YOLOX: SimOTA assignment, squared IoU, and optional L1."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import pad

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOX
from yolo_fast.reference.boxes import Boxes, as_xyxy, blocks, centred, iou, size_factor
from yolo_fast.reference.objects import Objects, one_hot
from yolo_fast.reference.points import BLOCK, first_highest, foreground, highest_in_group, in_pixels, points

_FAR_COST = 1e6
_LEAST_LOG = -100


def loss(pred: list[Tensor], objects: Objects, head: YOLOX, geometry: Geometry) -> dict[str, Tensor]:
    """The terms, over the number of the batch's matched points."""
    outputs = _joined(pred)
    matches, weights = _simota(outputs.detach(), objects, head, geometry)
    matched = foreground(matches, weights, objects, head.strides, geometry)
    truth, chosen, count = matched.truth, matched.of(outputs), matched.total
    overlap = iou(_boxes(chosen[:4], matched.cell, matched.stride), centred(truth.centre, truth.size), 1e-16)
    labels = one_hot(truth.label, head.num_classes, outputs.dtype).T * overlap.detach()
    terms = {
        "box": head.lambda_box * (1 - overlap.square()).sum() / count,
        "objectness": bce(outputs[:, 4], (matches >= 0).to(outputs.dtype), reduction="sum") / count,
        "class": bce(chosen[5:], labels, reduction="sum") / count,
    }
    if head.use_l1:
        centre, size = truth.centre / matched.stride, truth.size / matched.stride
        code = torch.cat([centre - matched.cell, (size + 1e-8).log()])
        terms["distance"] = (chosen[:4] - code).abs().sum() / count
    return terms


def assign(pred: list[Tensor], objects: Objects, head: YOLOX, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """An object takes its cheapest points, and more of them the better they overlap it."""
    return _simota(_joined(pred).detach(), objects, head, geometry)


def _simota(outputs: Tensor, objects: Objects, head: YOLOX, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Each point's object (or -1) and its IoU with it, both ``[N, A]``."""
    objects, (batch, channels, count) = in_pixels(objects, geometry), outputs.shape
    cell, stride = points(head.strides, geometry, outputs)
    centre, radius = (cell + 0.5) * stride, head.center_radius * stride

    # An image's candidates are the points near any of its objects. They are listed first in `point [N, K]`.
    nearby = outputs.new_zeros(batch, count)
    for block in blocks(objects.image.shape[0], BLOCK // count):
        some = objects.take(block)
        nearby.index_add_(0, some.image, _is_near(some, centre[:, None], radius).to(nearby.dtype))
    is_candidate, point = (nearby > 0).sort(descending=True, stable=True)
    most = min(head.top_k, count)
    width: Any = pad(is_candidate.sum(1), (0, 1), value=most).max().item()
    listed = torch.arange(width, device=outputs.device)
    is_candidate, point = is_candidate[:, listed], point[:, listed]
    output = outputs.gather(2, point[:, None].expand(-1, channels, -1))
    predicted = _boxes(output[:, :4].transpose(0, 1), cell[:, point], stride[point])

    # The cross-entropy against a one-hot label is that against no class, with one class changed.
    score = (output[:, 5:].sigmoid() * output[:, 4:5].sigmoid()).sqrt()
    present, absent = -score.log().clamp(min=_LEAST_LOG), -(-score).log1p().clamp(min=_LEAST_LOG)
    class_cost = absent.sum(1, keepdim=True) + (present - absent)

    pairs = []  # those that an object takes, or that could win a contested point
    for block in blocks(objects.image.shape[0], BLOCK // width):
        some = objects.take(block)
        own, usable = point[some.image], is_candidate[some.image] & some.valid[:, None]
        truth = centred(some.centre[..., None], some.size[..., None])
        overlap = iou(truth, Boxes(*(field[:, some.image] for field in predicted)))
        near = _is_near(some, centre[:, own], radius[own])
        cost = class_cost[some.image, some.label] - head.iou_cost * (overlap + 1e-8).log()
        cost = (cost + _FAR_COST * ~near).nan_to_num(-torch.inf).masked_fill(~usable, torch.inf)

        wanted = overlap.nan_to_num(0).where(usable, 0).topk(most).values.sum(1).long().clamp(min=1)
        cheapest, places = cost.argsort(stable=True)[:, :most], torch.arange(most, device=cost.device)
        taken = torch.zeros_like(usable).scatter(1, cheapest, places < wanted[:, None])
        number, place = (usable & (taken | near | (cost == -torch.inf))).nonzero().unbind(1)
        values = [each[number, place] for each in (own, taken, cost, overlap)]
        pairs.append([number + (block.start or 0), *values])
    number, point, taken, cost, overlap = (torch.cat(field) for field in zip(*pairs, strict=True))

    # A point taken twice goes to the cheapest object, even to one that did not take it.
    slot, slots = objects.image[number] * count + point, batch * count
    contested = slot.new_zeros(slots).index_add(0, slot, taken.long())[slot] > 1
    taken = torch.where(contested, first_highest(-cost, slot, slots), taken)
    matches = highest_in_group(number.where(taken, -1), slot, slots, -1)
    weights = highest_in_group(overlap.where(taken, 0), slot, slots, 0)
    return matches.view(batch, count), weights.view(batch, count)


def _is_near(objects: Objects, centre: Tensor, radius: Tensor) -> Tensor:
    """``[T, points]``: whether a point is within ``radius`` of an object's centre on both axes."""
    near = (centre - objects.centre[..., None]).abs() < radius
    return near[0] & near[1] & objects.valid[:, None]


def decode(pred: list[Tensor], head: YOLOX, geometry: Geometry) -> tuple[Tensor, Tensor]:
    outputs = _joined(pred)
    cell, stride = points(head.strides, geometry, outputs)
    boxes = _boxes(outputs[:, :4].transpose(0, 1), cell[:, None], stride)
    return as_xyxy(boxes), (outputs[:, 4:5].sigmoid() * outputs[:, 5:].sigmoid()).transpose(1, 2)


def _joined(pred: list[Tensor]) -> Tensor:
    """``[N, 5 + C, A]``."""
    return torch.cat([level.flatten(2) for level in pred], 2)


def _boxes(output: Tensor, cell: Tensor, stride: Tensor) -> Boxes:
    return centred((output[:2] + cell) * stride, size_factor(output[2:]) * stride)
