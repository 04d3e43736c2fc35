"""Rotated boxes: YOLOv8's loss with ProbIoU in place of CIoU, and a term for the angle."""

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv8OBB
from yolo_fast.reference import task_aligned, v8
from yolo_fast.reference.boxes import blocks
from yolo_fast.reference.objects import Objects
from yolo_fast.reference.overlaps import probiou
from yolo_fast.reference.points import BLOCK, foreground, in_pixels, points

_FLOOR = 0.01  # of a variance in the box term, in cells squared: it keeps a thin box's gradient finite


def loss(pred: list[Tensor], objects: Objects, head: YOLOv8OBB, geometry: Geometry) -> dict[str, Tensor]:
    """Boxes are compared in cells."""
    matched = foreground(*assign(pred, objects, head, geometry), objects, head.strides, geometry)
    centre, size = matched.truth.centre / matched.stride, matched.truth.size / matched.stride
    logits, angle, true_angle = matched.of(pred[0]), matched.of(pred[2])[0], matched.truth.own[0]
    point, distance = matched.cell + 0.5, v8.distances(logits, head)
    overlap = probiou(_box(point, distance, angle).T, torch.cat([centre, size, true_angle[None]]).T, _FLOOR)

    offset = _rotated(centre - point, -true_angle)  # along the object's own axes
    true_distance = torch.cat([size / 2 - offset, size / 2 + offset])

    # ProbIoU cannot see the angle of a square.
    squareness = (-((size[0] + 1e-9) / (size[1] + 1e-9)).log().square() / 9).exp()
    angle_error = squareness * (2 * (angle - true_angle)).sin().square()
    return {
        "box": head.lambda_box * v8.weighted_mean(1 - overlap, matched),
        "class": v8.class_term(pred[1], matched, head),
        "distance": v8.distance_term(logits, distance, true_distance, matched, head, geometry),
        "angle": head.lambda_angle * v8.weighted_mean(angle_error, matched),
        "dropped": (objects.valid & ~_large_enough(objects, head, geometry).valid).sum(),
    }


def assign(
    pred: list[Tensor], objects: Objects, head: YOLOv8OBB, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """An object takes the points inside it, or on its edge, whose score and ProbIoU are best."""
    pred, objects = [tensor.detach() for tensor in pred], _large_enough(objects, head, geometry)
    cell, stride = points(head.strides, geometry, pred[1])
    inside = []
    for block in blocks(objects.image.shape[0], BLOCK // geometry.boxes):
        some = objects.take(block)
        offset = _rotated(some.centre[..., None] - ((cell + 0.5) * stride)[:, None], -some.own[0, :, None])
        inside.append((offset.abs() <= task_aligned.widened(some.size, head)[..., None] / 2).all(0))
    pairs = task_aligned.candidates(torch.cat(inside), objects, pred[1])
    truth = torch.cat([objects.centre, objects.size, objects.own[:1]])[:, pairs.number]
    overlap = probiou(truth.T, _pixel_boxes(pred, head, geometry)[:, pairs.image, pairs.point].T).clamp(min=0)
    return task_aligned.select(pairs, overlap, objects, pred[1], head)


def decode(pred: list[Tensor], head: YOLOv8OBB, geometry: Geometry) -> tuple[Tensor, Tensor]:
    return _pixel_boxes(pred, head, geometry).permute(1, 2, 0).contiguous(), pred[1].sigmoid().mT


def _pixel_boxes(pred: list[Tensor], head: YOLOv8OBB, geometry: Geometry) -> Tensor:
    """``[5, N, A]``."""
    cell, stride = points(head.strides, geometry, pred[1])
    box = _box(cell[:, None] + 0.5, v8.distances(pred[0], head).transpose(0, 1), pred[2][:, 0])
    return torch.cat([box[:4] * stride, box[4:]])


def _box(point: Tensor, distance: Tensor, angle: Tensor) -> Tensor:
    """``(cx, cy, w, h, angle)``, from the distances ``[4, ...]`` between a point and the sides."""
    before, after = distance.chunk(2)
    return torch.cat([point + _rotated((after - before) / 2, angle), before + after, angle[None]])


def _rotated(vector: Tensor, angle: Tensor) -> Tensor:
    (x, y), cos, sin = vector, angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos])


def _large_enough(objects: Objects, head: YOLOv8OBB, geometry: Geometry) -> Objects:
    """The objects in pixels, without those under ``min_side``."""
    objects = in_pixels(objects, geometry)
    return objects.having(objects.valid & (objects.size >= head.min_side).all(0))
