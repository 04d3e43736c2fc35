"""What YOLOv2 and v3 share: box coding, the owner of each slot, the encoding and the ignore mask.

A slot is one predicted box. A level's slots are numbered by image, anchor, row and column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv2, YOLOv3
from yolo_fast.reference import tree
from yolo_fast.reference.boxes import (
    Boxes,
    anchor_sizes,
    cell_grid,
    centred,
    iou,
    nearest_cell,
    pair,
    size_factor,
)
from yolo_fast.reference.objects import Objects, is_last_claim, last_claim, needed, spread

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
        width, height = self.objects.size.clamp(max=1)
        return 2 - width * height


class Layer(NamedTuple):
    """One level of a head, on a batch."""

    head: YOLOv2 | YOLOv3
    geometry: Geometry
    level: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        anchors, rows, columns = self.geometry.levels[self.level]
        return self.geometry.batch, anchors, rows, columns

    @property
    def slots(self) -> int:
        batch, anchors, rows, columns = self.shape
        return batch * anchors * rows * columns

    def locate(self, slot: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Image, anchor, row and column."""
        _, anchors, rows, columns = self.shape
        plane = slot // (rows * columns)
        return plane // anchors, plane % anchors, slot // columns % rows, slot % columns

    def anchor_sizes(self, like: Tensor) -> Tensor:
        """``[2, A]``, in pixels."""
        return anchor_sizes(self.head.anchors, self.head.masks[self.level], like)

    def pixels(self, like: Tensor) -> Tensor:
        return pair(self.geometry.image_size[1], self.geometry.image_size[0], like)

    def cells(self, like: Tensor) -> Tensor:
        return pair(self.shape[3], self.shape[2], like)

    def split(self, pred: Tensor) -> tuple[Tensor, ...]:
        """The logits of boxes, objectness and classes, each ``[N, A, channels, H, W]``."""
        num_classes = self.head.num_classes
        return pred.unflatten(1, (self.shape[1], 5 + num_classes)).split([4, 1, num_classes], 2)

    def at(self, values: Tensor, positives: Positives) -> Tensor:
        """``[P, channels]`` of ``values [N, A, channels, H, W]``; 0 where a positive is not valid."""
        image, anchor, row, column = self.locate(positives.slot)
        return values[image, anchor, :, row, column].where(positives.objects.valid[:, None], 0)

    def box(self, offset: Tensor, log_size: Tensor, cell: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised centre and size that a code stands for."""
        return (cell + offset) / self.cells(offset), anchor * size_factor(log_size) / self.pixels(log_size)

    def predicted(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised centres and sizes ``[2, N, AHW]`` of box logits ``[N, A, 4, H, W]``."""
        offset, log_size = logits.movedim(2, 0).chunk(2)
        cell = cell_grid(self.shape[2], self.shape[3], logits)[:, None, None]
        centre, size = self.box(
            offset.sigmoid(), log_size, cell, self.anchor_sizes(logits)[:, None, :, None, None]
        )
        return centre.flatten(2), size.flatten(2)


def layers(head: YOLOv2 | YOLOv3, geometry: Geometry) -> list[Layer]:
    return [Layer(head, geometry, level) for level in range(len(geometry.levels))]


def claims(objects: Objects, layer: Layer) -> tuple[Objects, Tensor]:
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
    return Objects(*objects[:4], valid).take(kept), slot[kept]


def count_losers(objects: Objects, slot: Tensor, layer: Layer) -> Tensor:
    return (objects.valid & ~is_last_claim(slot, objects.valid, layer.slots)).sum()


def settle(objects: Objects, slot: Tensor, layer: Layer) -> Positives:
    """The last claim on a slot sets its box."""
    winner = last_claim(slot, objects.valid, layer.slots)[slot]
    _, anchor, row, column = layer.locate(slot)
    offset = (objects.centre * layer.cells(objects.centre) - torch.stack([column, row])).clamp(0, 1)
    log_size = (objects.size * layer.pixels(objects.size) / layer.anchor_sizes(offset)[:, anchor]).log()
    wins = winner == torch.arange(len(slot), device=slot.device)
    classes = _labels(objects, winner.clamp(min=0), wins, layer.head)
    code = torch.cat([offset, log_size]).T
    return Positives(Objects(*objects[:4], wins), slot, code, torch.ones_like(offset[0]), classes)


def _labels(objects: Objects, winner: Tensor, wins: Tensor, head: YOLOv2 | YOLOv3) -> Tensor:
    """``[P, C]``, filled in for the winners. Logistic classes add up; a softmax takes its last claim."""
    count, num_classes = len(winner), head.num_classes
    node, counts = objects.label, objects.valid
    if isinstance(head, YOLOv2) and head.tree is not None:
        path = tree.paths(head.tree, node.device)[node]
        counts = (counts[:, None] & (path >= 0)).flatten()
        node, winner = path.clamp(min=0).flatten(), winner.repeat_interleave(path.shape[1])
        group = tree.groups(head.tree, node.device)[node]
        counts = is_last_claim(winner * num_classes + group, counts, count * num_classes)
    elif isinstance(head, YOLOv2) and head.softmax:
        counts = wins
    labels = objects.size.new_zeros(count * num_classes)
    labels = labels.scatter_reduce(0, winner * num_classes + node, counts.to(labels.dtype), "amax")
    return labels.view(count, num_classes)


def encode(objects: Objects, layer: Layer) -> Tensor:
    """``[N, H, W, A(5 + C)]``."""
    batch, anchors, rows, columns = layer.shape
    positives = settle(*claims(objects, layer), layer)
    image, anchor, row, column = layer.locate(positives.slot)
    values = torch.cat([positives.code, positives.objectness[:, None], positives.classes], 1)
    position = ((image * rows + row) * columns + column) * anchors + anchor
    dense = spread(values, position, positives.objects.valid, layer.slots)
    return dense.view(batch, rows, columns, anchors * values.shape[1])


def read_encoded(encoded: Tensor, layer: Layer) -> Positives:
    """The inverse of ``encode``."""
    stored = encoded.unflatten(3, (layer.shape[1], 5 + layer.head.num_classes)).movedim(3, 1)
    slot = (stored[..., 4] != 0).flatten().nonzero()[:, 0]
    image, anchor, row, column = layer.locate(slot)
    values = stored[image, anchor, row, column]
    cell, anchor_size = torch.stack([column, row]), layer.anchor_sizes(values)[:, anchor]
    centre, size = layer.box(values.T[:2], values.T[2:4], cell, anchor_size)
    objects = Objects(image, torch.zeros_like(image), centre, size, torch.ones_like(image, dtype=torch.bool))
    return Positives(objects, slot, values[:, :4], values[:, 4], values[:, 5:])


def overlaps(predicted: Boxes, objects: Objects) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of objects, and their IoUs ``[block, AHW]`` with their own images' boxes. NaN counts as 0."""
    count, step = len(objects.image), max(_BLOCK // predicted.size.shape[2], 1)
    blocks = (
        [slice(None)]
        if torch.compiler.is_compiling()
        else [slice(i, i + step) for i in range(0, count, step)]
    )
    for block in blocks:
        image, _, centre, size, valid = objects.take(block)
        own = Boxes(*(field.index_select(1, image) for field in predicted))
        truth = centred(centre[..., None], (size * valid)[..., None])
        yield block, iou(own, truth).nan_to_num(0)


def best_overlap(predicted: Boxes, objects: Objects) -> Tensor:
    """``[N, AHW]``: each box's highest IoU with an object of its image."""
    best = torch.zeros_like(predicted.size[0])
    for block, overlap in overlaps(predicted, objects):
        best.scatter_reduce_(0, objects.image[block, None].expand_as(overlap), overlap, "amax")
    return best


def owned(positives: Positives, layer: Layer) -> Tensor:
    """``[N, A, 1, H, W]``: whether a slot holds an object."""
    valid = positives.objects.valid
    return spread(valid, positives.slot, valid, layer.slots).view(layer.shape).unsqueeze(2)


def decode(pred: list[Tensor], head: YOLOv2 | YOLOv3, geometry: Geometry) -> tuple[Boxes, Tensor, Tensor]:
    """Pixel boxes ``[2, N, A]``, objectness ``[N, A]`` and class logits ``[N, A, C]``."""
    centres, sizes, objectness, classes = [], [], [], []
    for tensor, layer in zip(pred, layers(head, geometry), strict=True):
        box_logits, objectness_logits, class_logits = layer.split(tensor)
        centre, size = layer.predicted(box_logits)
        centres.append(centre * layer.pixels(centre))
        sizes.append(size * layer.pixels(size))
        objectness.append(objectness_logits.flatten(1).sigmoid())
        classes.append(class_logits.movedim(2, 4).flatten(1, 3))
    return (
        centred(torch.cat(centres, 2), torch.cat(sizes, 2)),
        torch.cat(objectness, 1),
        torch.cat(classes, 1),
    )
