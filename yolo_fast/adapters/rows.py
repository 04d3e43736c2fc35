"""NMS in the form that YOLOv5 and Ultralytics share: centre-size boxes in, a tensor per image out."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import ops
from yolo_fast.ops.nms_rotated import fast_nms_rotated

_FEW_ROWS = 1000  # up to this many per image, copying the padding costs less than cutting it off


def check_thresholds(conf_thres: float, iou_thres: float) -> None:
    if not (0 <= conf_thres <= 1 and 0 <= iou_thres <= 1):
        raise ValueError(
            f"conf_thres and iou_thres must be between 0 and 1, got {conf_thres} and {iou_thres}"
        )


def wanted_classes(classes: Any, count: int) -> list[int] | None:
    """Both libraries take one class or several, and pass over those that the model does not have."""
    if classes is None:
        return None
    return [int(c) for c in torch.as_tensor(classes).flatten().tolist() if 0 <= c < count and c == int(c)]


def suppress(
    boxes: Tensor,  # [N, A, 4] centre-size
    scores: Tensor,  # [N, A, C]
    extras: Tensor,  # [N, A, E]
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
) -> tuple[list[Tensor], Tensor]:
    """For each image, rows of (x1, y1, x2, y2, score, class, extras); and their padded sources ``[N, K]``."""
    batch, count, num_classes = scores.shape
    if scores.itemsize < 4:  # both libraries compare in the scores' own type
        conf_thres = torch.tensor(conf_thres, dtype=scores.dtype).item()
    differentiable = boxes.requires_grad and torch.is_grad_enabled()
    corners = _corners(boxes, differentiable)
    limit = min(int(max_det), count * num_classes if multi_label else count)
    found = ops.multiclass_nms(
        corners,
        scores,
        score_threshold=conf_thres,
        iou_threshold=iou_thres,
        max_detections=limit,
        multi_label=bool(multi_label),
        class_agnostic=bool(agnostic),
        classes=wanted_classes(classes, num_classes),
    )
    counts, has_extras = found.counts.tolist(), extras.shape[2] > 0
    most = max(counts, default=0)
    if not most:
        return no_rows(boxes, batch, extras.shape[2]), found.indices
    parts = [found.boxes, found.scores, found.labels]
    if differentiable or has_extras or limit > _FEW_ROWS:
        parts = [part[:, :most] for part in parts]
        sources = found.indices[:, :most, None].clamp(min=0)
        if differentiable:
            images = torch.arange(batch, device=boxes.device)[:, None]
            parts[:2] = _gather(corners, sources), scores[images, sources[..., 0], parts[2]].float()
        if has_extras:
            parts.append(_gather(extras, sources))
    parts[2] = parts[2].float()  # joining mixed types is slower
    return unpad(torch.dstack(parts), counts), found.indices


def suppress_rotated(
    boxes: Tensor,
    scores: Tensor,
    extras: Tensor,  # the last is the angle
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
) -> tuple[list[Tensor], list[Tensor]]:
    """``suppress`` by Ultralytics' rule for rotated boxes, Fast NMS on ProbIoU. Rows start (cx, cy, w, h)."""
    batch, wanted = scores.shape[0], wanted_classes(classes, scores.shape[2])
    passing = (scores.detach().mT.amax(1) > conf_thres).nonzero()
    if not passing.shape[0]:
        return no_rows(boxes, batch, extras.shape[2]), [passing[:, 1]] * batch
    image, point = passing.unbind(1)
    candidates = scores[image, point]
    if multi_label:
        place, label = (candidates > conf_thres).nonzero(as_tuple=True)
        image, point, score = image[place], point[place], candidates[place, label]
    else:
        score, label = candidates.max(1)
    if wanted is not None:
        is_wanted = torch.isin(label, label.new_tensor(wanted))
        image, point, score, label = (x[is_wanted] for x in (image, point, score, label))
    rows = torch.column_stack([boxes[image, point], score, label.float(), extras[image, point]]).float()
    values = rows.detach()
    lists = [torch.cat([values[:, :4], values[:, -1:]], 1), values[:, 4], label, rows, point]
    counts = image.bincount(minlength=batch).tolist() if batch > 1 else []
    images: Any = zip(*(x.split(counts) for x in lists), strict=True) if counts else [lists]
    found, sources = [], []
    for rotated, score, label, rows, point in images:
        if point.shape[0]:
            kept = fast_nms_rotated(rotated, score, iou_thres, None if agnostic else label)[:max_det]
            rows, point = rows.index_select(0, kept), point.index_select(0, kept)
        found.append(rows)
        sources.append(point)
    return found, sources


def no_rows(like: Tensor, batch: int, extras: int) -> list[Tensor]:
    return [like.new_empty(0, 6 + extras, dtype=torch.float32)] * batch


def unpad(padded: Tensor, counts: list[int]) -> list[Tensor]:
    return [padded[image, :count] for image, count in enumerate(counts)]


def _corners(boxes: Tensor, differentiable: bool) -> Tensor:
    centres, sizes = boxes.chunk(2, 2)
    if differentiable:
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    corners = torch.empty_like(boxes)  # in their layout: a transposing copy would cost more than the NMS
    low, high = corners.chunk(2, 2)
    torch.sub(centres, sizes, alpha=0.5, out=low)
    torch.add(centres, sizes, alpha=0.5, out=high)
    return corners


def _gather(values: Tensor, sources: Tensor) -> Tensor:
    return values.gather(1, sources.expand(-1, -1, values.shape[2])).float()
