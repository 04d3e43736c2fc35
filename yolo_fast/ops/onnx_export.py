"""The NMS ops in standard ONNX. Under ``torch.onnx.export`` each op is traced as its translation here.

They are built around ONNX's ``NonMaxSuppression``, which is greedy, strict and takes ties in index order, as
ours is. What it does otherwise is evened out before it: it would put inverted corners in order, and it has
no order for NaN. Arithmetic is float32.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_fast.detections import Detections, Options

_LOWEST = float(np.finfo(np.float32).min)


def is_exporting() -> bool:
    """Whether ``torch.onnx.export`` is tracing this call. The first tests spare importing torch.onnx."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Tensor:
    """``nms``, or with ``idxs`` ``batched_nms``, which takes memory for every pair of a box and a group."""
    scores = scores.detach().float()
    order = scores.clamp(min=_LOWEST).masked_fill(scores.isnan(), -math.inf).sort(descending=True)[1]
    boxes = boxes.detach().float()[order]
    by_rank = -torch.arange(scores.shape[0], device=scores.device).float()[None]
    if idxs is not None:
        groups = idxs[order] if idxs.is_floating_point() else idxs[order].long()
        if groups.is_floating_point():  # a NaN is in no group, so its box touches no other
            boxes, groups = (
                boxes.masked_fill(groups.isnan()[:, None], 0),
                groups.masked_fill(groups.isnan(), 0),
            )
        by_rank = by_rank.where(torch.unique(groups)[:, None] == groups, -math.inf)
    kept = _non_max_suppression(boxes[None], by_rank[None], 2**31 - 1, iou_threshold)[:, 2]
    return order[torch.zeros_like(order).index_put((kept,), torch.ones_like(kept)).nonzero()[:, 0]]


def multiclass_nms(boxes: Tensor, scores: Tensor, options: Options) -> Detections:
    """``multiclass_nms``, for any batch size. A NaN score passes no threshold."""
    if options.rule(boxes.shape[2]):
        raise ValueError("ONNX has NMS only for upright boxes, with overlap='iou'")
    boxes, scores = boxes.detach().float(), scores.detach().float()
    every_class = torch.arange(scores.shape[2], device=scores.device)
    scores = scores.masked_fill(~(scores > options.score_threshold), -math.inf)
    # A candidate is a box under one class: [N, A, C] under each, or [N, A, 1] under its best.
    labels = every_class.expand_as(scores)
    if not options.multi_label:
        scores, labels = scores.max(2, keepdim=True)
    if options.classes is not None:
        is_allowed = (every_class[:, None] == torch.tensor([-1, *options.classes], device=scores.device)).any(
            1
        )
        scores = scores.masked_fill(~is_allowed[labels], -math.inf)

    per_box, limit = scores.shape[2], options.max_detections
    if options.class_agnostic:
        own_boxes = boxes[:, :, None].expand(-1, -1, per_box, -1).flatten(1, 2)
        kept = _non_max_suppression(own_boxes, scores.flatten(1)[:, None], limit, options.iou_threshold)
        candidate = kept[:, 2]
    else:
        by_class = torch.where(
            labels.transpose(1, 2) == every_class[:, None], scores.transpose(1, 2), -math.inf
        )
        kept = _non_max_suppression(boxes, by_class, limit, options.iou_threshold)
        candidate = kept[:, 2] * per_box + kept[:, 1] if options.multi_label else kept[:, 2]

    # The best of each image's kept candidates. TopK takes ties in index order, and needs ``limit`` values.
    scores, labels, image = scores.flatten(1), labels.flatten(1), kept[:, 0]
    kept_scores = torch.full_like(scores, -math.inf).index_put((image, candidate), scores[image, candidate])
    best, chosen = torch.nn.functional.pad(kept_scores, (0, limit), value=-math.inf).topk(limit)
    is_padding = best == -math.inf
    chosen = chosen.masked_fill(is_padding, 0)
    indices = torch.div(chosen, per_box, rounding_mode="trunc") if options.multi_label else chosen
    return Detections(
        boxes.gather(1, indices[..., None].expand(-1, -1, 4)).masked_fill(is_padding[..., None], 0),
        best.masked_fill(is_padding, 0),
        labels.gather(1, chosen).masked_fill(is_padding, -1),
        indices.masked_fill(is_padding, -1),
        (~is_padding).long().sum(1),
    )


def _non_max_suppression(boxes: Tensor, scores: Tensor, limit: int, iou_threshold: float) -> Tensor:
    """The kept (image, class, box) rows, from ``[N, A, 4]`` and ``[N, C, A]``. Scores of -inf are out."""
    has_area = (boxes[..., 2:3] > boxes[..., 0:1]) & (boxes[..., 3:4] > boxes[..., 1:2])
    # A float32 IoU is above the threshold exactly when it is above the last float32 that is not.
    threshold = np.float32(iou_threshold)
    if float(threshold) > iou_threshold:
        threshold = np.nextafter(threshold, np.float32(0))
    settings = [torch.tensor([value], device=boxes.device) for value in (limit, float(threshold), _LOWEST)]
    inputs = [boxes.masked_fill(~has_area, 0), scores, *settings]
    if torch.jit.is_tracing():
        return _TracedNms.apply(*inputs)
    # The result's length must be one that depends on the data. The graph drops what it is taken from.
    rows = boxes.sum().expand(1024).nonzero().shape[0]
    return torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=(rows, 3))


class _TracedNms(torch.autograd.Function):
    """The node for ``torch.onnx.export(dynamo=False)``, which needs a result of the right type only."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, *others: Tensor) -> Tensor:
        return boxes.new_zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)
