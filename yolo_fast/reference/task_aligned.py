"""Task-aligned assignment, for the whole batch at once and on candidate pairs only."""

from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.heads import YOLOv8
from yolo_fast.reference.objects import Objects
from yolo_fast.reference.points import first_highest, highest_in_group, rank_in_group

EPSILON = 1e-9


class Pairs(NamedTuple):
    """P pairs of an object and a candidate point of its image, by object and then point."""

    number: Tensor  # [P]: of the object
    image: Tensor  # [P]
    point: Tensor  # [P]
    score: Tensor  # [P]: the point's probability of the object's class

    def take(self, index: Tensor | slice) -> "Pairs":
        return Pairs(*(field[index] for field in self))


def widened(size: Tensor, head: YOLOv8) -> Tensor:
    """The sides with which objects look for points: a tiny object might otherwise hold none."""
    below, to = head.widening
    return size.masked_fill(size < below, to)


def candidates(inside: Tensor, objects: Objects, scores: Tensor) -> Pairs:
    """The pairs that ``inside [T, A]`` marks."""
    number, point = (inside & objects.valid[:, None]).nonzero().unbind(1)
    image = objects.image[number]
    return Pairs(number, image, point, scores[image, objects.label[number], point].sigmoid())


def align_metric(pairs: Pairs, overlap: Tensor, head: YOLOv8) -> Tensor:
    return pairs.score**head.alpha * overlap**head.beta


def select(
    pairs: Pairs, overlap: Tensor, objects: Objects, scores: Tensor, head: YOLOv8
) -> tuple[Tensor, Tensor]:
    """Each point's object (or -1) and weight, both ``[N, A]``, from each pair's ``overlap [P]``."""
    (batch, _, points), count = scores.shape, objects.valid.shape[0]
    slot, slots = pairs.image * points + pairs.point, batch * points

    # Each object takes its best points.
    metric = align_metric(pairs, overlap, head)
    taken = (rank_in_group(metric, pairs.number) < head.top_k) & (metric != 0)

    # A point taken twice goes to the object that it overlaps most, even to one that did not take it.
    contested = slot.new_zeros(slots).index_add(0, slot, taken.long())[slot] > 1
    taken = torch.where(contested, first_highest(overlap, slot, slots), taken)
    metric = metric.where(taken, 0)
    if head.top_k2 is not None and head.top_k2 != head.top_k:
        taken = (rank_in_group(metric, pairs.number) < head.top_k2) & (metric != 0)

    # An object's best point weighs as much as its highest overlap.
    best_overlap = highest_in_group(overlap.where(taken, 0), pairs.number, count, 0)
    scale = best_overlap / (highest_in_group(metric, pairs.number, count, 0) + EPSILON)
    matches = highest_in_group(pairs.number.where(taken, -1), slot, slots, -1)
    weights = highest_in_group((metric * scale[pairs.number]).where(taken, 0), slot, slots, 0)
    return matches.view(batch, points), weights.view(batch, points)
