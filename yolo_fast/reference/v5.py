"""YOLOv5: anchors by ratio, neighbour cells, and CIoU as the objectness target."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv5
from yolo_fast.reference.boxes import anchor_sizes, as_xyxy, cell_grid, centred, ciou, nearest_cell, pair
from yolo_fast.reference.objects import Objects, is_last_on_slot, needed, one_hot, spread

# From a centre to its own cell, then to the left, upper, right and lower neighbours.
_STEPS = ((0.0, -0.5, 0.0, 0.5, 0.0), (0.0, 0.0, -0.5, 0.0, 0.5))


def loss(pred: list[Tensor], objects: Objects, head: YOLOv5, geometry: Geometry) -> dict[str, Tensor]:
    """Each level is matched on its own, and the levels' means are added."""
    levels = [_level_terms(tensor, objects, head, level) for level, tensor in enumerate(pred)]
    return {name: torch.stack([level[name] for level in levels]).sum() for name in head.terms}


def _level_terms(pred: Tensor, objects: Objects, head: YOLOv5, level: int) -> dict[str, Tensor]:
    """One level's terms, as means."""
    _, anchors, rows, columns, _ = pred.shape
    anchor_sizes = _anchor_sizes(head, level, pred) / head.strides[level]
    entries, anchor, cell = _entries(objects, anchor_sizes, rows, columns, head.anchor_threshold)
    valid, count = entries.valid, entries.valid.sum().clamp(min=1)
    column, row = cell.long()
    chosen = pred[entries.image, anchor, row, column].where(valid[:, None], 0)

    centre, size = _box(chosen.T[:4], anchor_sizes[:, anchor])
    overlap = ciou(centred(centre, size), centred(entries.centre - cell, entries.size))

    objectness = pred[..., 4].flatten()
    slot, slots = ((entries.image * anchors + anchor) * rows + row) * columns + column, len(objectness)
    quality = 1 - head.iou_ratio + head.iou_ratio * overlap.detach().clamp(min=0)
    target = spread(quality, slot, is_last_on_slot(slot, valid, slots), slots)
    objectness_error = _cross_entropy(objectness, target, head.obj_pos_weight, head).sum() / max(slots, 1)
    terms = {
        "box": head.lambda_box * (1 - overlap).where(valid, 0).sum() / count,
        "objectness": head.lambda_obj * head.level_weights[level] * objectness_error,
        "class": pred.new_zeros(()),
    }
    if head.num_classes > 1:
        smoothing = head.label_smoothing
        labels = one_hot(entries.label, head.num_classes, pred.dtype) * (1 - smoothing) + smoothing / 2
        error = _cross_entropy(chosen[:, 5:], labels, head.class_pos_weight, head).mean(1)
        terms["class"] = head.lambda_class * error.where(valid, 0).sum() / count
    return terms


def _entries(
    objects: Objects, anchor_sizes: Tensor, rows: int, columns: int, threshold: float
) -> tuple[Objects, Tensor, Tensor]:
    """Objects in cells, with an anchor and a cell for each, ordered by neighbour, then anchor, then row."""
    grid = pair(columns, rows, objects.centre)
    centre, size = objects.centre * grid, objects.size * grid
    ours, theirs = size[:, None], anchor_sizes[..., None]
    matches = (torch.maximum(ours / theirs, theirs / ours).amax(0) < threshold) & objects.valid
    from_edge = torch.cat([centre, grid - centre])
    reaches = torch.cat([objects.valid[None], (from_edge % 1 < 0.5) & (from_edge > 1)])

    valid = (reaches[:, None] & matches).flatten()
    entry, count, anchors = needed(valid), max(len(objects.valid), 1), len(matches)
    step, anchor, number = entry // (anchors * count), entry // count % anchors, entry % count
    entries = objects.scaled(grid).take(number).having(valid[entry])
    return entries, anchor, nearest_cell(entries.centre + centre.new_tensor(_STEPS)[:, step], rows, columns)


def _box(logits: Tensor, anchor_size: Tensor) -> tuple[Tensor, Tensor]:
    """The centre, in cells from its own cell's corner, and the size, in the anchor's units."""
    offset, size = (2 * logits.sigmoid()).chunk(2)
    return offset - 0.5, size.square() * anchor_size


def _cross_entropy(logits: Tensor, target: Tensor, pos_weight: float, head: YOLOv5) -> Tensor:
    weight = None if pos_weight == 1 else logits.new_tensor(pos_weight)
    error = binary_cross_entropy_with_logits(logits, target, pos_weight=weight, reduction="none")
    if head.focal_gamma == 0:
        return error
    miss = logits.sigmoid() * (1 - target) + (-logits).sigmoid() * target
    balance = head.focal_alpha * target + (1 - head.focal_alpha) * (1 - target)
    # Below a power of 1 the slope at 0 is infinite.
    return error * balance * miss.clamp(min=torch.finfo(miss.dtype).tiny) ** head.focal_gamma


def decode(pred: list[Tensor], head: YOLOv5, geometry: Geometry) -> tuple[Tensor, Tensor]:
    centres, sizes = [], []
    for level, (tensor, (_, rows, columns)) in enumerate(zip(pred, geometry.levels, strict=True)):
        offset, size = _box(
            tensor[..., :4].movedim(4, 0), _anchor_sizes(head, level, tensor)[:, None, :, None, None]
        )
        centres.append(
            ((cell_grid(rows, columns, tensor)[:, None, None] + offset) * head.strides[level]).flatten(2)
        )
        sizes.append(size.flatten(2))
    scores = torch.cat([tensor[..., 4:].flatten(1, 3) for tensor in pred], 1).sigmoid()
    boxes = as_xyxy(centred(torch.cat(centres, 2), torch.cat(sizes, 2)))
    # With one class, the class output is never trained.
    return boxes, scores[..., :1] * (scores[..., 1:] if head.num_classes > 1 else 1)


def _anchor_sizes(head: YOLOv5, level: int, like: Tensor) -> Tensor:
    return anchor_sizes(head.anchors, head.masks[level], like)
