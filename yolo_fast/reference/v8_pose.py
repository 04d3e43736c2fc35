"""Keypoints: YOLOv8's loss, and at each matched point the object keypoint similarity (OKS) and visibility."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv8Pose
from yolo_fast.reference import task_aligned, v8
from yolo_fast.reference.boxes import blocks, centred
from yolo_fast.reference.objects import Objects
from yolo_fast.reference.points import BLOCK, Foreground, foreground, image_sides, in_pixels, points
from yolo_fast.reference.task_aligned import EPSILON
from yolo_fast.transfers import constant

decode = v8.decode

_BODY_SHARE = 0.53  # of a box's area: COCO's stand-in for the area of a person's mask
_LEAST_CELLS, _MOST_CELLS = 2, 12  # an object's size on the levels that suit it


def loss(
    pred: list[Tensor], objects: Objects, head: YOLOv8Pose, geometry: Geometry, targets: list[Tensor]
) -> dict[str, Tensor]:
    """Keypoints are compared in cells. Every matched point counts alike, whatever its weight."""
    matched = foreground(*assign(pred, objects, head, geometry, targets), objects, head.strides, geometry)
    terms = v8.detection_terms(pred, matched, head, geometry)
    outputs, error, labelled = _errors(pred[2], targets[1], matched, head, geometry)
    similarity = _similarity(error, _area(matched.truth) / matched.stride.square(), head)
    misses = (1 - similarity).where(labelled, 0).sum(0) / (labelled.to(error.dtype).sum(0) + EPSILON)
    unused = sum(sigmas[:0].sum() for sigmas in pred[3:])  # so that they get a gradient of 0
    terms["keypoint"] = head.lambda_keypoint * misses.sum() / matched.total + unused
    if head.keypoint_dims == 3:
        visibility = bce(outputs[2], labelled.to(error.dtype), reduction="sum") / head.num_keypoints
        terms["visibility"] = head.lambda_visibility * visibility / matched.total
    return terms


def assign(
    pred: list[Tensor],
    objects: Objects,
    head: YOLOv8Pose,
    geometry: Geometry,
    targets: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """YOLOv8's, except that YOLO26 keeps to the levels that suit an object, and ranks points by OKS."""
    pred, objects = [tensor.detach() for tensor in pred], in_pixels(objects, geometry)
    cell, stride = points(head.strides, geometry, pred[1])
    inside = v8.inside(objects, head, geometry)
    if head.assign_by_size:
        side = _area(objects).sqrt()[:, None]
        suited = inside & ((side >= _LEAST_CELLS * stride) | (stride == min(head.strides)))
        suited &= (side <= _MOST_CELLS * stride) | (stride == max(head.strides))
        inside = torch.where(suited.any(1, keepdim=True), suited, inside)
    pairs = task_aligned.candidates(inside, objects, pred[1])
    overlap = v8.pair_ciou(v8.pixel_boxes(pred[0], head, geometry), pairs, objects)
    if head.assign_by_oks:
        assert targets is not None
        truth, labelled = _truth(targets[1], objects, geometry)
        area, parts = _BODY_SHARE * _area(objects), []
        for block in blocks(overlap.shape[0], BLOCK // pred[2].shape[1]):
            number, image, point, _ = pairs.take(block)
            outputs = _split(pred[2][image, :, point].T, head)
            error = _position(outputs, cell[:, point], head) * stride[point] - truth[..., number]
            oks = _similarity(error, area[number], head).where(labelled[:, number], 0).sum(0)
            count = labelled[:, number].sum(0)
            parts.append(torch.where(count > 0, oks / count, overlap[block]))
        overlap = torch.cat(parts)
    return task_aligned.select(pairs, overlap, objects, pred[1], head)


def flow_term(
    pred: list[Tensor],
    keypoints: Tensor,
    matched: Foreground,
    head: YOLOv8Pose,
    geometry: Geometry,
    log_density: Callable[[Tensor], Tensor],
    least_scale: float,
) -> Tensor:
    """Residual log-likelihood: each labelled keypoint's error, over its predicted scale, under a flow."""
    _, error, labelled = _errors(pred[2], keypoints, matched, head, geometry)
    scale = matched.of(pred[3]).unflatten(0, (head.num_keypoints, 2)).transpose(0, 1)
    usable = labelled & (error / (scale.sigmoid() + EPSILON)).isfinite().all(0)
    keypoint, point = usable.nonzero().unbind(1)
    scale = scale[:, keypoint, point].sigmoid().clamp(min=least_scale)
    error = (error[:, keypoint, point] / (scale + EPSILON)).clamp(-100, 100)
    cost = (scale.log() + (2 * scale).log() + error.abs() - log_density(error.T)).sum(0)
    weight = constant(head.flow_weights, cost.dtype, cost.device)[keypoint]
    return head.lambda_flow * ((weight * cost).sum() / usable.sum().clamp(min=1)).clamp(min=0)


def keypoints(
    pred: list[Tensor], indices: Tensor, head: YOLOv8Pose, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    """``[N, D, K, keypoint_dims]`` for the points ``indices [N, D]``: pixels, and the visibility."""
    outputs = pred[2].gather(2, indices[:, None].expand(-1, pred[2].shape[1], -1)).to(dtype)
    cell, stride = points(head.strides, geometry, outputs, indices)
    outputs = _split(outputs.movedim(1, 0), head)
    position = _position(outputs, cell, head) * stride
    return torch.cat([position, outputs[2:].sigmoid()]).permute(2, 3, 1, 0)


def _errors(
    outputs: Tensor, keypoints: Tensor, matched: Foreground, head: YOLOv8Pose, geometry: Geometry
) -> tuple[Tensor, Tensor, Tensor]:
    """The matched points' outputs ``[D, K, F]``, errors in cells ``[2, K, F]`` and labelled keypoints."""
    outputs = _split(matched.of(outputs), head)
    truth, labelled = _truth(keypoints, matched.truth, geometry)
    error = _position(outputs, matched.cell, head) - truth / matched.stride
    return outputs, error.where(labelled, 0), labelled


def _split(outputs: Tensor, head: YOLOv8Pose) -> Tensor:
    """``[D, K, ...]`` of ``[KD, ...]``."""
    return outputs.unflatten(0, (head.num_keypoints, head.keypoint_dims)).transpose(0, 1)


def _position(outputs: Tensor, cell: Tensor, head: YOLOv8Pose) -> Tensor:
    """``[2, K, ...]``, in cells."""
    return outputs[:2] + (cell[:, None] + 0.5) if head.from_centre else 2 * outputs[:2] + cell[:, None]


def _truth(keypoints: Tensor, objects: Objects, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """The objects' keypoints in pixels ``[2, K, T]``, and whether each is labelled."""
    values = keypoints[objects.row].to(objects.centre.dtype).permute(2, 1, 0)
    return values[:2] * image_sides(geometry, values), (values[2:] != 0).all(0)


def _similarity(error: Tensor, area: Tensor, head: YOLOv8Pose) -> Tensor:
    """``[K, ...]``: each keypoint's share of the OKS."""
    sigmas = constant(head.sigmas, error.dtype, error.device)[:, None]
    return (-error.square().sum(0) / (8 * sigmas.square() * (area + EPSILON))).exp()


def _area(objects: Objects) -> Tensor:
    low, high, _ = centred(objects.centre, objects.size)
    width, height = high - low
    return width * height
