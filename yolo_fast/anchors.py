"""Anchors for a data set, and how well they suit it."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import geometry
from yolo_fast.heads import AnchorHead

_STARTS = 8
_MAX_STEPS = 100
_MAX_SAMPLE = 50_000  # the medians of a larger sample hardly differ


def fit_anchors(sizes: Any, k: int, seed: int = 0) -> Tensor:
    """``[k, 2]`` float32 anchors, by rising area, for ``[n, 2]`` box sizes ``(width, height)`` in any unit.

    It is k-means on 1 - IoU with median updates, and keeps the best of several k-means++ starts. Boxes with
    a side of 0 or less are left out. The anchors are on the CPU, in the unit of ``sizes``.
    """
    boxes = _as_sizes(sizes, "sizes")
    boxes = boxes[(boxes > 0).all(1)]
    if not isinstance(k, int) or not 1 <= k <= len(boxes):
        raise ValueError(f"k must be an integer from 1 to the number of boxes, {len(boxes)}, got {k!r}")
    generator = torch.Generator().manual_seed(seed)
    boxes = boxes[torch.randperm(len(boxes), generator=generator)[:_MAX_SAMPLE]]
    fits = [_refine(boxes, _spread(boxes, k, generator)) for _ in range(_STARTS)]
    _, anchors = max(fits, key=lambda fit: fit[0])
    return anchors[anchors.prod(1).argsort(stable=True)].float()


def best_anchors(sizes: Any, anchors: Any) -> tuple[Tensor, Tensor]:
    """For each size, its highest IoU with an anchor on the same centre, and the first anchor that has it."""
    ious, indices = _shape_iou(_as_sizes(sizes, "sizes").clamp(min=0), _as_sizes(anchors, "anchors")).max(1)
    return ious, indices


def mean_best_iou(sizes: Any, anchors: Any) -> float:
    """The mean of ``best_anchors``' IoUs, over the boxes that have an area."""
    ious, _ = best_anchors(sizes, anchors)
    return ious[ious > 0].mean().item()


def collision_share(targets: Tensor, head: AnchorHead, image_size: geometry.Shape) -> float:
    """The share of the boxes in target rows ``[T, 6]`` that lose their cell and anchor to another box."""
    rows = torch.as_tensor(targets).cpu().double()
    if rows.dim() != 2 or rows.shape[1] != 6:
        raise ValueError(
            f"targets must be rows [T, 6] of (image, class, cx, cy, w, h), got {list(rows.shape)}"
        )
    rows = rows[(rows[:, 0] >= 0) & (rows[:, 4:] > 0).all(1)]
    levels = head.geometry(1, image_size).levels
    _, anchor = best_anchors(rows[:, 4:] * torch.tensor([image_size[1], image_size[0]]), head.anchors)
    lost = torch.zeros(len(rows), dtype=torch.bool)
    for mask, level in zip(head.masks, levels, strict=True):
        grid = torch.tensor([level.columns, level.rows])
        column, row = (rows[:, 2:4] * grid).long().clamp(min=0).minimum(grid - 1).unbind(1)
        slot = ((rows[:, 0].long() * len(head.anchors) + anchor) * level.rows + row) * level.columns + column
        (mine,) = torch.isin(anchor, torch.tensor(mask)).nonzero(as_tuple=True)
        slots, order = slot[mine].sort(stable=True)
        lost[mine[order[:-1]]] |= slots[:-1] == slots[1:]
    return int(lost.sum()) / max(len(rows), 1)


def _as_sizes(value: Any, name: str) -> Tensor:
    sizes = torch.as_tensor(value, dtype=torch.float64).detach().cpu()
    if sizes.dim() != 2 or sizes.shape[1] != 2:
        raise ValueError(f"{name} must be [n, 2] widths and heights, got {list(sizes.shape)}")
    if not sizes.isfinite().all():
        raise ValueError(f"{name} must be finite: see row {int((~sizes.isfinite()).nonzero()[0, 0])}")
    return sizes


def _shape_iou(sizes: Tensor, anchors: Tensor) -> Tensor:
    overlap = sizes[:, :1].minimum(anchors[:, 0]) * sizes[:, 1:].minimum(anchors[:, 1])
    return overlap / (sizes[:, :1] * sizes[:, 1:] + anchors.prod(1) - overlap)


def _spread(boxes: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """k-means++: each anchor is a box drawn by its squared distance from those before it."""
    distance, anchors = torch.ones_like(boxes[:, 0]), []
    for _ in range(k):
        # The floor leaves something to draw when there are fewer than k different sizes.
        anchors.append(boxes[torch.multinomial(distance.square() + 1e-30, 1, generator=generator)])
        distance = distance.minimum(1 - _shape_iou(boxes, anchors[-1])[:, 0])
    return torch.cat(anchors)


def _refine(boxes: Tensor, anchors: Tensor) -> tuple[float, Tensor]:
    """The best mean IoU that median updates pass through, and its anchors. An update can lower it."""
    fits = []
    for _ in range(_MAX_STEPS):
        ious, nearest = _shape_iou(boxes, anchors).max(1)
        fits.append((ious.mean().item(), anchors))
        clusters = boxes[nearest.argsort()].split(nearest.bincount(minlength=len(anchors)).tolist())
        moved = torch.stack(
            [c.median(0).values if len(c) else a for c, a in zip(clusters, anchors, strict=True)]
        )
        if torch.equal(moved, anchors):
            break
        anchors = moved
    return max(fits, key=lambda fit: fit[0])
