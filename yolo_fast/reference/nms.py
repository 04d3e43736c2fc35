"""NMS in plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo_fast.detections import (
    Detections,
    Options,
    check_batch,
    check_list,
    check_overlap,
    check_soft,
    read_options,
)
from yolo_fast.reference import overlaps

# Overlaps are taken for a block of candidates against a block of earlier boxes, so memory stays linear.
_CANDIDATES, _EARLIER = 256, 2048

_Overlap = Callable[[Tensor, Tensor], Tensor]
_ROTATED: dict[str, _Overlap] = {"iou": overlaps.rotated_iou, "probiou": overlaps.probiou}


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The twin of ``ops.nms``."""
    check_list(boxes, scores, None, iou_threshold)
    return _suppress(widen(boxes), widen(scores), None, overlaps.iou, iou_threshold, len(boxes))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The twin of ``ops.batched_nms``."""
    check_list(boxes, scores, idxs, iou_threshold)
    return _suppress(widen(boxes), widen(scores), idxs, overlaps.iou, iou_threshold, len(boxes))


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, *, overlap: str = "iou"
) -> Tensor:
    """The twin of ``ops.nms_rotated``."""
    check_list(boxes, scores, idxs, iou_threshold, columns=5)
    check_overlap(overlap, 5)
    return _suppress(widen(boxes), widen(scores), idxs, _ROTATED[overlap], iou_threshold, len(boxes))


def fast_nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    *,
    overlap: str = "probiou",
) -> Tensor:
    """The twin of ``fast_nms_rotated`` in ``ops/nms_rotated.py``."""
    return _suppress(
        widen(boxes), widen(scores), idxs, _ROTATED[overlap], iou_threshold, len(boxes), greedy=False
    )


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float = 0.001,
    idxs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The twin of ``ops.soft_nms``."""
    check_list(boxes, scores, idxs, iou_threshold)
    check_soft(method, sigma, score_threshold)
    boxes, scores = widen(boxes), widen(scores).clone()
    threshold = _round_down(iou_threshold if method == "linear" else 0, boxes.dtype)
    left = torch.arange(len(scores), device=scores.device)
    kept = [left[:0]]
    while len(left := left[scores[left] >= score_threshold]):
        best = left[scores[left].argmax(0, keepdim=True)]
        kept.append(best)
        left = left[left != best]
        iou = overlaps.iou(boxes[best], boxes[left])
        decays = iou > threshold if idxs is None else (iou > threshold) & (idxs[left] == idxs[best])
        factors = 1 - iou if method == "linear" else (-(iou**2) / sigma).exp()
        scores[left] *= factors.where(decays, 1)
    indices = torch.cat(kept)
    return indices, scores[indices].float()


def multiclass_nms(boxes: Tensor, scores: Tensor, **options: Any) -> Detections:
    """The twin of ``ops.multiclass_nms``."""
    chosen = read_options(options)
    check_batch(boxes, scores, chosen)
    return select(widen(boxes), widen(scores), chosen)


def widen(values: Tensor) -> Tensor:
    """``values`` in the type of the arithmetic."""
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))


def first_max(values: Tensor) -> Tensor:
    """The position of the first maximum along the last dimension, passing over NaN."""
    return values.masked_fill(values.isnan(), -math.inf).argmax(-1)


def select(boxes: Tensor, scores: Tensor, options: Options, image_size: Sequence[int] = (1, 1)) -> Detections:
    """Filter and suppress."""
    check_overlap(options.overlap, boxes.shape[2])
    overlap = _ROTATED[options.overlap] if boxes.shape[2] == 5 else overlaps.iou
    if options.overlap == "diou":
        overlap = partial(overlaps.diou, beta=options.diou_beta, aspect=options.diou_aspect(image_size))

    every_class = torch.arange(scores.shape[2], device=scores.device)
    passes = scores > options.score_threshold
    if not options.multi_label:
        passes &= first_max(scores)[..., None] == every_class
    if options.classes is not None:
        passes &= torch.isin(every_class, every_class.new_tensor(options.classes))

    shape = (len(scores), options.max_detections)
    found = Detections(
        boxes=boxes.new_zeros((*shape, boxes.shape[2]), dtype=torch.float32),
        scores=boxes.new_zeros(shape, dtype=torch.float32),
        labels=every_class.new_full(shape, -1),
        indices=every_class.new_full(shape, -1),
        counts=every_class.new_zeros(len(scores)),
    )
    for image in range(len(scores)):
        index, label = passes[image].nonzero(as_tuple=True)
        box, score = boxes[image, index], scores[image, index, label]
        groups = None if options.class_agnostic else label
        kept = _suppress(box, score, groups, overlap, options.iou_threshold, options.max_detections)
        for field, values in zip(found, (box, score, label, index), strict=False):
            field[image, : len(kept)] = values[kept]
        found.counts[image] = len(kept)
    return found


def _round_down(threshold: float, dtype: torch.dtype) -> Tensor:
    """An overlap is above the threshold exactly when it is above the last number of its type that is not."""
    rounded = torch.tensor(threshold, dtype=dtype)
    return rounded.nextafter(torch.zeros_like(rounded)) if rounded.item() > threshold else rounded


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    overlap: _Overlap,
    iou_threshold: float,
    limit: int,
    greedy: bool = True,
) -> Tensor:
    """The first ``limit`` kept indices. If not ``greedy``, a suppressed box still suppresses others."""
    threshold = _round_down(iou_threshold, boxes.dtype)

    def suppresses(first: Tensor, second: Tensor) -> Tensor:
        overlapping = overlap(boxes[first, None], boxes[second]) > threshold
        return overlapping if groups is None else overlapping & (groups[first, None] == groups[second])

    order = torch.where(scores.isnan(), math.nan, -scores).argsort(stable=True)
    kept = order[:0]
    for number, block in enumerate(order.split(_CANDIDATES)):
        if len(kept) >= limit:
            break
        if not greedy:
            block = block[~suppresses(block, block).triu(1).any(0)]
        for earlier in (kept if greedy else order[: number * _CANDIDATES]).split(_EARLIER):
            block = block[~suppresses(earlier, block).any(0)]
        # A box is kept unless a kept box before it suppresses it. Each round decides one more at least.
        mask = suppresses(block, block).triu(1)
        is_kept = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(is_kept, unsuppressed := ~mask[is_kept].any(0)):
            is_kept = unsuppressed
        kept = torch.cat([kept, block[is_kept]])
    return kept[:limit]
