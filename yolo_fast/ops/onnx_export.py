"""The NMS ops in standard ONNX. Under ``torch.onnx.export`` each op is traced as its translation here.

They are built around ONNX's ``NonMaxSuppression``, which is greedy, strict and takes ties in index order, as
ours is. What it does otherwise is evened out before it: it would put inverted corners in order, and it has
no order for NaN. Arithmetic is float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_fast.detections import Detections, Options
from yolo_fast.reference import overlaps

_LOWEST = float(np.finfo(np.float32).min)


def is_exporting() -> bool:
    """Whether ``torch.onnx.export`` is tracing this call. The first tests spare importing torch.onnx."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def refuse(what: str = "NMS of rotated boxes") -> None:
    """Raise if ``torch.onnx.export`` is tracing.

    An op's fake must call it too: the exporter tries again with Dynamo, which hides it from ``is_exporting``.
    """
    if is_exporting():
        raise ValueError(
            f"{what} cannot be exported to ONNX, which has no operator for it: "
            "export the model without it, and call it on the model's outputs"
        )


def nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Tensor:
    """``nms``, or with ``idxs`` ``batched_nms``, which takes memory for every pair of a box and a group."""
    scores = scores.detach().float()
    order = scores.clamp(min=_LOWEST).masked_fill(scores.isnan(), -math.inf).sort(descending=True)[1]
    boxes = boxes.detach().float()[order]
    by_rank = -torch.arange(scores.shape[0], device=scores.device).float()[None]
    if idxs is not None:
        groups = idxs[order] if idxs.is_floating_point() else idxs[order].long()
        if groups.is_floating_point():  # a NaN is in no group, so its box touches no other
            boxes = boxes.masked_fill(groups.isnan()[:, None], 0)
            groups = groups.masked_fill(groups.isnan(), 0)
        by_rank = by_rank.where(torch.unique(groups)[:, None] == groups, -math.inf)
    kept = _non_max_suppression(boxes[None], by_rank[None], 2**31 - 1, iou_threshold)[:, 2]
    return order[torch.zeros_like(order).index_put((kept,), torch.ones_like(kept)).nonzero()[:, 0]]


def multiclass_nms(
    boxes: Tensor, scores: Tensor, options: Options, image_size: Sequence[int] = (1, 1)
) -> Detections:
    """``multiclass_nms``, for any batch size. A NaN score passes no threshold."""
    if boxes.shape[2] == 5:
        refuse()
    options.rule(4)
    boxes, scores, limit = boxes.detach().float(), scores.detach().float(), options.max_detections
    every_class = torch.arange(scores.shape[2], device=scores.device)
    scores = scores.masked_fill(~(scores > options.score_threshold), -math.inf)
    # A candidate is a box under one class: [N, A, C] under each, or [N, A, 1] under its best.
    labels = every_class.expand_as(scores)
    if not options.multi_label:
        scores, labels = scores.max(2, keepdim=True)
    if options.classes is not None:
        allowed = torch.tensor([-1, *options.classes], device=scores.device)
        scores = scores.masked_fill(~(every_class[:, None] == allowed).any(1)[labels], -math.inf)
    if options.overlap == "diou":
        kept_scores = _keep_by_diou(boxes, scores, labels, options, options.diou_aspect(image_size))
    else:
        kept_scores = _keep_by_iou(boxes, scores, labels, every_class, options)

    # TopK takes ties in index order, and needs at least ``limit`` values.
    best, chosen = torch.nn.functional.pad(kept_scores, (0, limit), value=-math.inf).topk(limit)
    is_padding = best == -math.inf
    chosen = chosen.masked_fill(is_padding, 0)
    indices = torch.div(chosen, scores.shape[2], rounding_mode="trunc")
    return Detections(
        boxes.gather(1, indices[..., None].expand(-1, -1, 4)).masked_fill(is_padding[..., None], 0),
        best.masked_fill(is_padding, 0),
        labels.flatten(1).gather(1, chosen).masked_fill(is_padding, -1),
        indices.masked_fill(is_padding, -1),
        (~is_padding).long().sum(1),
    )


def _keep_by_iou(
    boxes: Tensor, scores: Tensor, labels: Tensor, every_class: Tensor, options: Options
) -> Tensor:
    """Each image's candidates' scores, flattened, with -inf for those that are suppressed."""
    per_box, settings, flat = (
        scores.shape[2],
        (options.max_detections, options.iou_threshold),
        scores.flatten(1),
    )
    if options.class_agnostic:
        own_boxes = boxes[:, :, None].expand(-1, -1, per_box, -1).flatten(1, 2)
        kept = _non_max_suppression(own_boxes, flat[:, None], *settings)
        candidate = kept[:, 2]
    else:
        is_of_class = labels.transpose(1, 2) == every_class[:, None]
        kept = _non_max_suppression(
            boxes, torch.where(is_of_class, scores.transpose(1, 2), -math.inf), *settings
        )
        candidate = kept[:, 2] * per_box + kept[:, 1] if options.multi_label else kept[:, 2]
    return torch.full_like(flat, -math.inf).index_put((kept[:, 0], candidate), flat[kept[:, 0], candidate])


def _keep_by_diou(boxes: Tensor, scores: Tensor, labels: Tensor, options: Options, aspect: float) -> Tensor:
    """The same, as a ``Loop``: ONNX's NMS knows only the IoU. A round keeps each image's best box left."""
    if torch.jit.is_tracing():
        raise ValueError("overlap='diou' can be exported to ONNX only with dynamo=True")
    threshold, flat, labels = _round_down(options.iou_threshold), scores.flatten(1), labels.contiguous()
    places = torch.arange(flat.shape[1], device=flat.device)

    def goes_on(rounds: Tensor, left: Tensor, kept: Tensor) -> Tensor:
        return (rounds < options.max_detections) & (left.max() > -math.inf)

    def keep_best(rounds: Tensor, left: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        best = left.argmax(1, keepdim=True)
        box = boxes.gather(
            1, torch.div(best, labels.shape[2], rounding_mode="trunc")[..., None].expand(-1, -1, 4)
        )
        suppressed = (overlaps.diou(box, boxes, options.diou_beta, aspect) > threshold)[..., None].expand_as(
            labels
        )
        if not options.class_agnostic:
            suppressed = suppressed & (labels == labels.flatten(1).gather(1, best)[..., None])
        is_best = places == best
        kept = kept.maximum(left.masked_fill(~is_best, -math.inf))
        return rounds + 1, left.masked_fill(is_best | suppressed.flatten(1), -math.inf), kept

    start = (places.new_zeros(()), flat.contiguous(), flat.new_full(flat.shape, -math.inf))
    return torch.while_loop(goes_on, keep_best, start)[2]


def _round_down(threshold: float) -> float:
    """A float32 is above the threshold exactly when it is above the last float32 that is not."""
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32(0)) if float(rounded) > threshold else rounded)


def _non_max_suppression(boxes: Tensor, scores: Tensor, limit: int, iou_threshold: float) -> Tensor:
    """The kept (image, class, box) rows, from ``[N, A, 4]`` and ``[N, C, A]``. Scores of -inf are out."""
    has_area = (boxes[..., 2:3] > boxes[..., 0:1]) & (boxes[..., 3:4] > boxes[..., 1:2])
    settings = [torch.tensor([x], device=boxes.device) for x in (limit, _round_down(iou_threshold), _LOWEST)]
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
