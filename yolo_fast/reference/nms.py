"""Greedy NMS in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.detections import Detections, Options, as_classes, check_batch, check_list

# IoUs are taken for a block of candidates against a block of kept boxes, so memory stays linear.
_CANDIDATES, _KEPT = 256, 2048


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The twin of ``ops.nms``."""
    check_list(boxes, scores, None, iou_threshold)
    return _greedy(widen(boxes), widen(scores), None, iou_threshold, len(boxes))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The twin of ``ops.batched_nms``."""
    check_list(boxes, scores, idxs, iou_threshold)
    return _greedy(widen(boxes), widen(scores), idxs, iou_threshold, len(boxes))


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    multi_label: bool = False,
    class_agnostic: bool = False,
    classes: Sequence[int] | Tensor | None = None,
) -> Detections:
    """The twin of ``ops.multiclass_nms``."""
    options = Options(
        score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, as_classes(classes)
    )
    check_batch(boxes, scores, options)
    scores = widen(scores)
    return select(widen(boxes), scores, None if multi_label else first_max(scores), options)


def widen(values: Tensor) -> Tensor:
    """``values`` in the type of the arithmetic."""
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))


def first_max(values: Tensor) -> Tensor:
    """The position of the first maximum along the last dimension, passing over NaN."""
    return values.masked_fill(values.isnan(), -math.inf).argmax(-1)


def select(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: Options) -> Detections:
    """Filter and suppress. A box competes under its class in ``labels [N, A]``, or else under every class."""
    every_class = torch.arange(scores.shape[2], device=scores.device)
    passes = scores > options.score_threshold
    if labels is not None:
        passes &= labels[..., None] == every_class
    if options.classes is not None:
        passes &= torch.isin(every_class, every_class.new_tensor(options.classes))

    shape = (len(scores), options.max_detections)
    found = Detections(
        boxes=boxes.new_zeros((*shape, 4), dtype=torch.float32),
        scores=boxes.new_zeros(shape, dtype=torch.float32),
        labels=every_class.new_full(shape, -1),
        indices=every_class.new_full(shape, -1),
        counts=every_class.new_zeros(len(scores)),
    )
    for image in range(len(scores)):
        index, label = passes[image].nonzero(as_tuple=True)
        box, score = boxes[image, index], scores[image, index, label]
        groups = None if options.class_agnostic else label
        kept = _greedy(box, score, groups, options.iou_threshold, options.max_detections)
        for field, values in zip(found, (box, score, label, index), strict=False):
            field[image, : len(kept)] = values[kept]
        found.counts[image] = len(kept)
    return found


def _greedy(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float, limit: int) -> Tensor:
    # An IoU is above the threshold exactly when it is above the last number of its own type that is not.
    threshold = torch.tensor(iou_threshold, dtype=boxes.dtype)
    if threshold.item() > iou_threshold:
        threshold = threshold.nextafter(torch.zeros_like(threshold))

    def suppresses(first: Tensor, second: Tensor) -> Tensor:
        overlapping = _iou(boxes[first], boxes[second]) > threshold
        return overlapping if groups is None else overlapping & (groups[first, None] == groups[second])

    order = torch.where(scores.isnan(), math.nan, -scores).argsort(stable=True)
    kept = order[:0]
    for block in order.split(_CANDIDATES):
        if len(kept) >= limit:
            break
        for earlier in kept.split(_KEPT):
            block = block[~suppresses(earlier, block).any(0)]
        # A box stands unless a standing box before it suppresses it. Each round settles one more at least.
        edges = suppresses(block, block).triu(1)
        stands = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(stands, settled := ~edges[stands].any(0)):
            stands = settled
        kept = torch.cat([kept, block[stands]])
    return kept[:limit]


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """``[n, m]`` IoUs, rounded step by step as in torchvision's CPU kernel."""
    ax1, ay1, ax2, ay2 = first.T[:, :, None]
    bx1, by1, bx2, by2 = second.T.contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    intersection = width * height
    return intersection / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection)
