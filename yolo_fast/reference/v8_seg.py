"""Instance masks: YOLOv8's loss, and each matched point's mask within its object's box."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import interpolate, pad
from torch.utils.checkpoint import checkpoint

from yolo_fast.geometry import Geometry, Shape
from yolo_fast.heads import YOLOv8Seg
from yolo_fast.reference import task_aligned, v8
from yolo_fast.reference.boxes import blocks, centred, pair
from yolo_fast.reference.objects import Objects, can_read
from yolo_fast.reference.points import (
    BLOCK,
    Foreground,
    foreground,
    image_sides,
    in_pixels,
    place_in_group,
    rank_in_group,
)
from yolo_fast.reference.task_aligned import Pairs

decode = v8.decode


def loss(
    pred: list[Tensor], objects: Objects, head: YOLOv8Seg, geometry: Geometry, targets: list[Tensor]
) -> dict[str, Tensor]:
    matched = foreground(*assign(pred, objects, head, geometry, targets), objects, head.strides, geometry)
    terms = v8.detection_terms(pred, matched, head, geometry)
    terms["mask"] = head.lambda_mask * _mask_term(pred[2], pred[3], targets, matched, geometry)
    if head.semantic:
        has_logits = len(pred) > 4 and geometry.batch > 0
        error = _semantic_term(pred[4], targets, objects) if has_logits else pred[-1][:0].sum()
        terms["semantic"] = head.lambda_semantic * error * torch.ones_like(matched.weight).sum().clamp(max=1)
    return terms


def assign(
    pred: list[Tensor],
    objects: Objects,
    head: YOLOv8Seg,
    geometry: Geometry,
    targets: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """YOLOv8's, except that YOLO26 also weighs the masks of each object's ``3 * top_k`` best points."""
    if not head.assign_by_mask:
        return v8.assign(pred, objects, head, geometry)
    assert targets is not None
    pred, objects = [tensor.detach() for tensor in pred], in_pixels(objects, geometry)
    predicted = v8.pixel_boxes(pred[0], head, geometry)
    pairs = task_aligned.candidates(v8.inside(objects, head, geometry), objects, pred[1])
    overlap = v8.pair_ciou(predicted, pairs, objects)
    metric = (task_aligned.align_metric(pairs, overlap, head) + task_aligned.EPSILON).float()
    best = (rank_in_group(metric, pairs.number) < 3 * head.top_k).nonzero()[:, 0]
    predicted = predicted * (pred[3].shape[2] / geometry.image_size[0])
    overlap = overlap.index_add(0, best, _mask_iou(pred, predicted, targets, pairs.take(best), objects)) / 2
    return task_aligned.select(pairs, overlap, objects, pred[1], head)


def _mask_iou(
    pred: list[Tensor], predicted: Tensor, targets: list[Tensor], pairs: Pairs, objects: Objects
) -> Tensor:
    """``[P]``: the IoU of each point's mask, cropped by its own box, with its object's whole mask."""
    prototypes, size = pred[3], pred[3].shape[2:]
    masks = _nearest(targets[1], size)
    index, place = _by_image(pairs.image, prototypes.shape[0])
    coefficients = _padded(pred[2][pairs.image, :, pairs.point], index)
    boxes = _padded(predicted[:, pairs.image, pairs.point].T, index)
    key = _padded(_keys(targets, objects)[pairs.number], index)
    parts = []
    for block in _mask_blocks(index, size):
        ours = (_logits(coefficients[:, block], prototypes) > 0) & _crop(boxes[:, block], size)
        theirs = _true_masks(masks, key[:, block])
        parts.append((ours & theirs).sum((2, 3)).to(boxes.dtype) / (ours | theirs).sum((2, 3)).clamp(min=1))
    return torch.cat(parts, 1)[pairs.image, place]


def _mask_term(
    coefficients: Tensor, prototypes: Tensor, targets: list[Tensor], matched: Foreground, geometry: Geometry
) -> Tensor:
    """The mean over the matched points of the cross-entropy within the object's box, over the box's area."""
    masks, size = targets[1], targets[1].shape[-2:]
    if prototypes.shape[2:] != size:
        prototypes = interpolate(prototypes, size, mode="bilinear")
    low, high, _ = centred(matched.truth.centre, matched.truth.size)
    low, high = low / image_sides(geometry, low), high / image_sides(geometry, low)
    area = (high - low).prod(0) * (size[0] * size[1])
    boxes = torch.cat([low, high]) * pair(size[1], size[0], low).repeat(2, 1)

    index, place = _by_image(matched.image, geometry.batch)
    fields = [
        _padded(each, index) for each in (matched.of(coefficients).T, boxes.T, _keys(targets, matched.truth))
    ]
    parts, sums = _mask_blocks(index, size), []
    for block in parts:
        arguments = (prototypes, masks, *(each[:, block] for each in fields))
        # Of many blocks, none keeps its logits for the backward pass.
        many = len(parts) > 1
        sums.append(
            checkpoint(_crop_sums, *arguments, use_reentrant=False) if many else _crop_sums(*arguments)
        )
    return (torch.cat(sums, 1)[matched.image, place] / area.masked_fill(area == 0, 1)).sum() / matched.total


def _crop_sums(prototypes: Tensor, masks: Tensor, coefficients: Tensor, boxes: Tensor, key: Tensor) -> Tensor:
    """``[N, M]``. A pixel outside every crop takes no part, even if it is NaN."""
    crop = _crop(boxes, prototypes.shape[2:])
    logits = _logits(coefficients, prototypes.where(crop.any(1, keepdim=True), 0))
    return bce(logits, _true_masks(masks, key).to(logits.dtype), reduction="none").where(crop, 0).sum((2, 3))


def _semantic_term(logits: Tensor, targets: list[Tensor], objects: Objects) -> Tensor:
    """Half cross-entropy and half Dice loss, against the class of the smallest object at each pixel."""
    rows, masks = targets
    (batch, num_classes, *size), count = logits.shape, rows.shape[0]
    key, label = _keys(targets, objects), objects.label.where(objects.valid, -1)
    if _is_map(masks):  # the map has already chosen
        chosen = _nearest(masks, size).flatten(1).long().clamp(0, count + 1)
    else:
        inside = (_nearest(masks, size)[objects.row] != 0).flatten(1) & objects.valid[:, None]
        order = (masks != 0).sum((1, 2))[objects.row] * (count + 2) + key
        none = (masks.shape[1] * masks.shape[2] + 2) * (count + 2) - 1
        chosen = key.new_full((batch, size[0] * size[1]), none)
        chosen.scatter_reduce_(
            0, objects.image[:, None].expand_as(inside), order[:, None].where(inside, none), "amin"
        )
        chosen = chosen % (count + 2)
    labels = label.new_full((batch, count + 2), -1)
    labels[objects.image, key.where(objects.valid, count + 1)] = label
    truth = labels.gather(1, chosen)[:, None] == torch.arange(num_classes, device=logits.device)[:, None]
    logits, truth = logits.flatten(2), truth.to(logits.dtype)
    dice = (2 * (logits.sigmoid() * truth).sum(2) + 1) / (logits.sigmoid().sum(2) + truth.sum(2) + 1)
    return (bce(logits, truth) + (1 - dice).mean()) / 2


def masks(pred: list[Tensor], boxes: Tensor, indices: Tensor, geometry: Geometry, upsample: bool) -> Tensor:
    """uint8 ``[N, K, H, W]``: the logits are resized, then compared with 0, then cropped. -1 gives none."""
    prototypes, (height, width) = pred[3], geometry.image_size
    size = (height, width) if upsample else prototypes.shape[2:]
    boxes = boxes.to(prototypes.dtype) * pair(
        size[1] / width, size[0] / height, prototypes.new_empty(2)
    ).repeat(2)
    coefficients = pred[2].gather(2, indices.clamp(min=0)[:, None].expand(-1, pred[2].shape[1], -1)).mT
    found = boxes.new_zeros((*indices.shape, *size), dtype=torch.uint8)
    for block in _mask_blocks(indices, size):
        kept = indices[:, block] >= 0
        if kept.numel() == 0 or (can_read(kept) and not kept.any()):
            continue
        logits = _logits(coefficients[:, block], prototypes)
        logits = interpolate(logits, size, mode="bilinear") if upsample else logits
        found[:, block] = (logits > 0) & _crop(boxes[:, block] * kept[..., None], size)
    return found


def _logits(coefficients: Tensor, prototypes: Tensor) -> Tensor:
    """``[N, M, h, w]``, from ``coefficients [N, M, P]``."""
    with torch.autocast(prototypes.device.type, enabled=False):
        return (coefficients @ prototypes.flatten(2)).unflatten(2, prototypes.shape[2:])


def _crop(boxes: Tensor, size: Shape) -> Tensor:
    """``[N, M, h, w]``: the pixels whose integer position is within xyxy ``boxes [N, M, 4]``."""
    left, top, right, bottom = boxes[..., None, None].unbind(2)
    row, column = (
        torch.arange(size[0], device=boxes.device)[:, None],
        torch.arange(size[1], device=boxes.device),
    )
    return ((column >= left) & (column < right)) & ((row >= top) & (row < bottom))


def _is_map(masks: Tensor) -> bool:
    return masks.dim() == 4


def _keys(targets: list[Tensor], objects: Objects) -> Tensor:
    """What finds each object's mask: its number in its image's map, or else its row."""
    rows, masks = targets
    if not _is_map(masks):
        return objects.row
    return place_in_group(rows[:, 0].float().nan_to_num(-1))[objects.row] + 1


def _true_masks(masks: Tensor, key: Tensor) -> Tensor:
    """``[N, M, h, w]`` for ``key [N, M]``."""
    if _is_map(masks):
        return masks == key[..., None, None]
    return (masks if masks.shape[0] else pad(masks, (0, 0, 0, 0, 0, 1)))[key] != 0


def _nearest(masks: Tensor, size: Shape) -> Tensor:
    for axis in (-2, -1):
        if masks.shape[axis] != size[axis]:
            source = torch.arange(size[axis], device=masks.device) * masks.shape[axis] // size[axis]
            masks = masks.index_select(axis, source)
    return masks


def _by_image(image: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """A table ``[N, M]`` of each image's entries, padded with -1, and each entry's place in its row."""
    place = place_in_group(image)
    width: Any = pad(place, (0, 1)).max().item() + 1
    index = image.new_full((batch, width), -1)
    index[image, place] = torch.arange(image.shape[0], device=image.device)
    return index, place


def _padded(values: Tensor, index: Tensor) -> Tensor:
    """``values[index]``, with 0 for an index of -1."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[index]


def _mask_blocks(table: Tensor, size: Shape) -> list[slice]:
    """The columns of ``table [N, M]``, in blocks whose masks fit in memory."""
    return blocks(table.shape[1], BLOCK // max(table.shape[0] * size[0] * size[1], 1))
