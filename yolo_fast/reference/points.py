"""What the anchor-free heads share: their points, and pairs of an object and a point."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.reference.boxes import pair
from yolo_fast.reference.objects import Objects
from yolo_fast.transfers import constant

BLOCK = 2**23  # the values that are computed at a time, which bounds the memory of a crowded batch


def points(
    strides: Sequence[int], geometry: Geometry, like: Tensor, point: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each point's cell ``[2, A]`` and stride ``[A]``, by level, row and column; or those of ``point``."""
    table, first = [], 0
    for level, stride in zip(geometry.levels, strides, strict=True):
        table += [first, level.columns, stride]
        first = first + level.rows * level.columns  # when traced a size is a tensor, which += would change
    levels = constant(table, torch.int64, like.device).view(-1, 3)
    if point is None:
        point = torch.arange(first, device=like.device)
    start, columns, step = levels[(point[..., None] >= levels[1:, 0]).sum(-1)].unbind(-1)
    place = point - start
    return torch.stack([place % columns, place // columns]).to(like.dtype), step.to(like.dtype)


def image_sides(geometry: Geometry, like: Tensor) -> Tensor:
    """The image's width and height, shaped to broadcast against ``like [2, ...]``."""
    return pair(geometry.image_size[1], geometry.image_size[0], like)


def in_pixels(objects: Objects, geometry: Geometry) -> Objects:
    return objects.scaled(image_sides(geometry, objects.centre))


class Foreground(NamedTuple):
    """The batch's F matched points."""

    image: Tensor  # [F]
    point: Tensor  # [F]
    truth: Objects  # F of them, in pixels
    weight: Tensor  # [F]
    cell: Tensor  # [2, F]: column and row
    stride: Tensor  # [F]

    def of(self, values: Tensor) -> Tensor:
        """``[channels, F]`` of ``values [N, channels, A]``."""
        return values[self.image, :, self.point].T

    @property
    def total(self) -> Tensor:
        """F, or 1 if there are none."""
        return torch.ones_like(self.weight).sum().clamp(min=1)


def foreground(
    matches: Tensor, weights: Tensor, objects: Objects, strides: Sequence[int], geometry: Geometry
) -> Foreground:
    """The points that an assignment has matched."""
    image, point = (matches >= 0).nonzero().unbind(1)
    cell, stride = points(strides, geometry, weights, point)
    truth = in_pixels(objects.take(matches[image, point]), geometry)
    return Foreground(image, point, truth, weights[image, point], cell, stride)


def highest_in_group(values: Tensor, group: Tensor, groups: int, empty: float) -> Tensor:
    """``[groups]``: the highest of each group's ``values``, or ``empty`` if that is higher."""
    return values.new_full((groups,), empty).scatter_reduce(0, group, values, "amax")


def first_highest(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """A mask of the first highest of ``values`` in each group. NaN is the highest."""
    values = values.nan_to_num(torch.inf)
    is_highest = values == highest_in_group(values, group, groups, -torch.inf)[group]
    from_end = torch.arange(values.shape[0], device=values.device).flip(0)
    return from_end == highest_in_group(from_end.masked_fill(~is_highest, -1), group, groups, -1)[group]


def place_in_group(group: Tensor) -> Tensor:
    """For each entry, how many earlier ones are of its group."""
    ordered, order = group.sort(stable=True)
    place = torch.arange(group.shape[0], device=group.device) - torch.searchsorted(ordered, ordered)
    return place.scatter(0, order, place)


def rank_in_group(values: Tensor, group: Tensor) -> Tensor:
    """Each value's place in its group, from 0 for the highest. NaN is the highest; ties go to the earlier."""
    order = values.nan_to_num(torch.inf).argsort(descending=True, stable=True)
    return order.scatter(0, order, place_in_group(group[order]))
