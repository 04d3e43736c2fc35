"""YOLOv2, YOLO9000 and YOLOv3: darknet's region and yolo layers.

An object goes to the slot of its cell and of the anchor nearest to its shape. That slot learns the box, the
objectness and the class. Every other slot learns to be background, unless its box already overlaps an object.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import softplus

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv2, YOLOv3
from yolo_fast.reference import tree
from yolo_fast.reference.boxes import Boxes, as_xyxy, blocks, centred, iou, nearest_cell
from yolo_fast.reference.encoding_checks import EMPTY_AT_MOST, Faults, object_faults
from yolo_fast.reference.objects import Objects, is_last_on_slot, join, last_on_slot, needed, only, spread
from yolo_fast.reference.slots import Layer, layers

Darknet = YOLOv2 | YOLOv3

_BLOCK = 2**18  # IoUs taken at a time, which keeps them in cache


class Positives(NamedTuple):
    """The slots of a level that hold an object, with what they should predict."""

    objects: Objects
    slot: Tensor  # [P]; distinct where objects.valid
    code: Tensor  # [P, 4]: x*, y*, w*, h*
    objectness: Tensor  # [P]
    classes: Tensor  # [P, C]

    @property
    def size_weight(self) -> Tensor:
        """A small box counts up to twice as much."""
        width, height = self.objects.size.clamp(max=1)
        return 2 - width * height


def loss(
    pred: list[Tensor], objects: Objects, head: Darknet, geometry: Geometry, seen: Tensor | None = None
) -> dict[str, Tensor]:
    """The terms, summed over the batch."""
    positives, dropped = [], objects.image.new_zeros(())
    for tensor, layer in zip(pred, layers(head, geometry), strict=True):
        matched, slot = _match_by_shape(objects, layer)
        dropped = dropped + (matched.valid & ~is_last_on_slot(slot, matched.valid, layer.slots)).sum()
        if isinstance(head, YOLOv3) and head.truth_threshold < 1:
            earlier, their_slot = _match_by_overlap(tensor, objects, layer, head.truth_threshold)
            matched, slot = join([earlier, matched]), torch.cat([their_slot, slot])
        positives.append(_positives(matched, slot, layer))
    return _terms(pred, positives, objects, head, geometry, seen) | {"dropped": dropped}


def _match_by_shape(objects: Objects, layer: Layer) -> tuple[Objects, Tensor]:
    """The objects whose best anchor by shape is on this level, and the slot of each."""
    _, anchors, rows, columns = layer.shape
    size = (objects.size * layer.pixels(objects.size))[..., None]
    shapes = size.new_tensor(layer.head.anchors).T[:, None]
    best = iou(
        Boxes(torch.zeros_like(size), size, size), Boxes(torch.zeros_like(shapes), shapes, shapes)
    ).argmax(1)
    here, anchor = (best[:, None] == best.new_tensor(layer.head.masks[layer.level])).max(1)
    column, row = nearest_cell(objects.centre * layer.cells(objects.centre), rows, columns).long()
    slot = ((objects.image * anchors + anchor) * rows + row) * columns + column
    valid = objects.valid & here
    kept = needed(valid)
    return objects.having(valid).take(kept), slot[kept]


def _match_by_overlap(
    pred: Tensor, objects: Objects, layer: Layer, threshold: float
) -> tuple[Objects, Tensor]:
    """The slots whose box has an IoU above ``threshold``, and for each the first object of highest IoU."""
    predicted = centred(*layer.predicted(layer.split(pred.detach())[0]))
    best = _best_overlap(predicted, objects)
    count = len(objects.image)
    number, first = torch.arange(count, device=pred.device), torch.full_like(best, count, dtype=torch.int64)
    for block, overlap in _overlaps(predicted, objects):
        image = objects.image[block]
        is_best = torch.where(overlap == best[image], number[block, None], count)
        first.scatter_reduce_(0, image[:, None].expand_as(is_best), is_best, "amin")
    slot = (best > threshold).flatten().nonzero()[:, 0]
    return objects.take(first.flatten()[slot]), slot


def _positives(objects: Objects, slot: Tensor, layer: Layer) -> Positives:
    """Of several objects on one slot, the last sets its box."""
    winner = last_on_slot(slot, objects.valid, layer.slots)[slot]
    _, anchor, row, column = layer.locate(slot)
    offset = (objects.centre * layer.cells(objects.centre) - torch.stack([column, row])).clamp(0, 1)
    log_size = (objects.size * layer.pixels(objects.size) / layer.anchor_sizes(offset)[:, anchor]).log()
    wins = winner == torch.arange(len(slot), device=slot.device)
    classes = _labels(objects, winner.clamp(min=0), wins, layer.head)
    code = torch.cat([offset, log_size]).T
    return Positives(objects.having(wins), slot, code, torch.ones_like(offset[0]), classes)


def _labels(objects: Objects, winner: Tensor, wins: Tensor, head: Darknet) -> Tensor:
    """``[P, C]``, filled in for the winners. Sigmoid classes add up; a softmax takes its last object's."""
    count, num_classes = len(winner), head.num_classes
    node, counts = objects.label, objects.valid
    if isinstance(head, YOLOv2) and head.tree is not None:
        path = tree.paths(head.tree, node.device)[node]
        counts = (counts[:, None] & (path >= 0)).flatten()
        node, winner = path.clamp(min=0).flatten(), winner.repeat_interleave(path.shape[1])
        group = tree.groups(head.tree, node.device)[node]
        counts = is_last_on_slot(winner * num_classes + group, counts, count * num_classes)
    elif isinstance(head, YOLOv2) and head.softmax:
        counts = wins
    labels = objects.size.new_zeros(count * num_classes)
    labels = labels.scatter_reduce(0, winner * num_classes + node, counts.to(labels.dtype), "amax")
    return labels.view(count, num_classes)


def _terms(
    pred: list[Tensor],
    positives: list[Positives],
    objects: Objects,
    head: Darknet,
    geometry: Geometry,
    seen: Tensor | None,
) -> dict[str, Tensor]:
    """``objects``, of all levels, form the ignore mask."""
    levels = []
    for tensor, own, layer in zip(pred, positives, layers(head, geometry), strict=True):
        logits, valid = layer.split(tensor), own.objects.valid
        predicted = centred(*layer.predicted(logits[0].detach()))
        is_positive = spread(valid, own.slot, valid, layer.slots).view(layer.shape).unsqueeze(2)
        ignored = _best_overlap(predicted, objects).view_as(is_positive) > head.ignore_threshold
        background = logits[1].masked_fill(is_positive | ignored, -torch.inf)
        chosen = [layer.at(part, own.slot, valid) for part in logits]
        if isinstance(head, YOLOv3):
            levels.append(_yolo_terms(chosen, background, own, layer))
            continue
        terms = _region_terms(chosen, background, own, predicted, head)
        if seen is not None:
            offset, log_size = logits[0].where(~is_positive & (seen < head.prior_images), 0).chunk(2, 2)
            prior = (offset.sigmoid() - 0.5).square().sum() + log_size.square().sum()
            terms["box"] = terms["box"] + head.lambda_prior / 2 * prior
        levels.append(terms)
    return {name: torch.stack([level[name] for level in levels]).sum() for name in head.terms}


def _region_terms(
    chosen: list[Tensor], background: Tensor, positives: Positives, predicted: Boxes, head: YOLOv2
) -> dict[str, Tensor]:
    """YOLOv2: squared errors after the sigmoid, and a cross-entropy for the classes."""
    (box, objectness, classes), valid = chosen, positives.objects.valid
    offset, log_size = box.chunk(2, 1)
    box_error = (torch.cat([offset.sigmoid(), log_size], 1) - positives.code).square().sum(1)

    target = positives.objectness
    if head.rescore:
        own = Boxes(*(field.flatten(1)[:, positives.slot] for field in predicted))
        target = target * iou(own, centred(positives.objects.centre, positives.objects.size))
    foreground = (objectness[:, 0].sigmoid() - target).where(valid, 0).square().sum()

    if head.tree is not None:
        class_error = tree.cross_entropy(classes, positives.classes, head.tree)
    elif head.softmax:
        class_error = -positives.classes * classes.log_softmax(1)
    else:
        class_error = bce(classes, positives.classes, reduction="none")
    return {
        "box": head.lambda_coord / 2 * (positives.size_weight * box_error).where(valid, 0).sum(),
        "objectness": (head.lambda_obj * foreground + head.lambda_noobj * background.sigmoid().square().sum())
        / 2,
        "class": head.lambda_class * class_error.where(valid[:, None], 0).sum(),
    }


def _yolo_terms(
    chosen: list[Tensor], background: Tensor, positives: Positives, layer: Layer
) -> dict[str, Tensor]:
    """YOLOv3: cross-entropies for all but the size."""
    (box, objectness, classes), valid = chosen, positives.objects.valid
    (xy, wh), (offset, log_size) = box.chunk(2, 1), positives.code.chunk(2, 1)
    box_error = (
        _divergence(xy, layer.sigmoid_for(offset)) + (layer.log_size(wh) - log_size).square() / 2
    ).sum(1)
    foreground = bce(objectness[:, 0], positives.objectness, reduction="none")
    return {
        "box": (positives.size_weight * box_error).where(valid, 0).sum(),
        "objectness": foreground.where(valid, 0).sum() + softplus(background, threshold=40).sum(),
        "class": bce(classes, positives.classes, reduction="none").sum(1).where(valid, 0).sum(),
    }


def _divergence(logit: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy less the target's entropy. Near 0, where that is all rounding, it has its own form."""
    gap = logit - target.logit()
    near = gap.abs() < 1
    gap = gap.where(near, 0)
    entropy = -target.xlogy(target) - (1 - target).xlogy(1 - target)
    far_value = bce(logit, target, reduction="none") - entropy
    return torch.where(near, (target * gap.expm1()).log1p() - target * gap, far_value)


def _best_overlap(predicted: Boxes, objects: Objects) -> Tensor:
    """``[N, AHW]``: each box's highest IoU with an object of its image."""
    best = torch.zeros_like(predicted.size[0])
    for block, overlap in _overlaps(predicted, objects):
        best.scatter_reduce_(0, objects.image[block, None].expand_as(overlap), overlap, "amax")
    return best


def _overlaps(predicted: Boxes, objects: Objects) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of objects, and their IoUs ``[block, AHW]`` with their own images' boxes. NaN counts as 0."""
    for block in blocks(objects.image.shape[0], _BLOCK // predicted.size.shape[2]):
        some = objects.take(block)
        own = Boxes(*(field.index_select(1, some.image) for field in predicted))
        truth = centred(some.centre[..., None], (some.size * some.valid)[..., None])
        yield block, iou(own, truth).nan_to_num(0)


def encode(objects: Objects, head: Darknet, geometry: Geometry) -> list[Tensor]:
    """The positives of each level, as ``[N, H, W, A(5 + C)]``."""
    encoded = []
    for layer in layers(head, geometry):
        batch, anchors, rows, columns = layer.shape
        positives = _positives(*_match_by_shape(objects, layer), layer)
        image, anchor, row, column = layer.locate(positives.slot)
        values = torch.cat([positives.code, positives.objectness[:, None], positives.classes], 1)
        position = ((image * rows + row) * columns + column) * anchors + anchor
        dense = spread(values, position, positives.objects.valid, layer.slots)
        encoded.append(dense.view(batch, rows, columns, anchors * values.shape[1]))
    return encoded


def encoded_loss(
    pred: list[Tensor], encoded: list[Tensor], head: Darknet, geometry: Geometry, seen: Tensor | None = None
) -> dict[str, Tensor]:
    """As ``loss``, with the positives read back from an encoding."""
    positives = []
    for tensor, layer in zip(encoded, layers(head, geometry), strict=True):
        stored = tensor.unflatten(3, (layer.shape[1], 5 + head.num_classes)).movedim(3, 1)
        slot = (stored[..., 4] != 0).flatten().nonzero()[:, 0]
        image, anchor, row, column = layer.locate(slot)
        values = stored[image, anchor, row, column]
        cell, anchor_size = torch.stack([column, row]), layer.anchor_sizes(values)[:, anchor]
        centre, size = layer.box(values.T[:2], values.T[2:4], cell, anchor_size)
        unknown = torch.zeros_like(image)
        objects = Objects(image, unknown, centre, size, unknown == 0, unknown, size[:0])
        positives.append(Positives(objects, slot, values[:, :4], values[:, 4], values[:, 5:]))
    return _terms(pred, positives, join([each.objects for each in positives]), head, geometry, seen)


def encoding_faults(encoded: list[Tensor], head: Darknet) -> list[Faults]:
    faults = []
    for level, tensor in enumerate(encoded):
        slots = tensor.unflatten(3, (len(head.masks[level]), 5 + head.num_classes))
        offset, objectness = slots[..., :2], slots[..., 4]
        # To read every class of every slot would double the loss's time. With the classes first, the
        # objectness lies at one end of the last five.
        misplaced = (slots[..., -5::4] > EMPTY_AT_MOST).any(4)
        in_cell = ((offset >= 0) & (offset <= 1)).all(4)
        broken = {
            "a slot with an objectness of 0 must be empty": (objectness == 0) & misplaced,
            **object_faults(objectness, offset[..., 0], slots[..., 5:]),
            "x and y must be offsets within the cell, from 0 to 1": (objectness != 0) & ~in_cell,
        }
        layout = "(x, y, ln w/anchor, ln h/anchor, objectness, classes) for each anchor"
        faults.append(Faults(f"level {level}'s image, row, column, anchor", layout, broken))
    return faults


def decode(pred: list[Tensor], head: Darknet, geometry: Geometry) -> tuple[Tensor, Tensor]:
    boxes, objectness, classes = _decode_parts(pred, head, geometry)
    return boxes, objectness * classes


def decode_one_label(pred: list[Tensor], head: Darknet, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """A WordTree is descended while it is certain enough, and the score is the objectness."""
    boxes, objectness, classes = _decode_parts(pred, head, geometry)
    if isinstance(head, YOLOv2) and head.tree is not None:
        classes = only(torch.ones_like(classes), tree.descend(classes, head.tree, head.tree_threshold))
    return boxes, objectness * classes


def _decode_parts(pred: list[Tensor], head: Darknet, geometry: Geometry) -> tuple[Tensor, Tensor, Tensor]:
    """Pixel boxes ``[N, A, 4]``, objectness ``[N, A, 1]`` and class probabilities ``[N, A, C]``."""
    parts = []
    for tensor, layer in zip(pred, layers(head, geometry), strict=True):
        box, objectness, classes = layer.split(tensor)
        centre, size = layer.predicted(box)
        boxes = as_xyxy(centred(centre * layer.pixels(centre), size * layer.pixels(size)))
        parts.append((boxes, objectness.flatten(1).sigmoid()[..., None], classes.movedim(2, 4).flatten(1, 3)))
    boxes, objectness, logits = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    if isinstance(head, YOLOv3) or not head.softmax:
        return boxes, objectness, logits.sigmoid()
    return (
        boxes,
        objectness,
        logits.softmax(-1) if head.tree is None else tree.probabilities(logits, head.tree),
    )
