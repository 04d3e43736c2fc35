"""NMS in the form that YOLOv5 and Ultralytics share: centre-size boxes in, a tensor of rows an image out."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import ops


def check_thresholds(conf_thres: float, iou_thres: float) -> None:
    if not (0 <= conf_thres <= 1 and 0 <= iou_thres <= 1):
        raise ValueError(
            f"conf_thres and iou_thres must be between 0 and 1, got {conf_thres} and {iou_thres}"
        )


def wanted_classes(classes: Any, count: int) -> list[int] | None:
    """The hosts take one class or several, and pass over those that the model does not have."""
    if classes is None:
        return None
    return [int(c) for c in torch.as_tensor(classes).flatten().tolist() if 0 <= c < count and c == int(c)]


def suppress(
    boxes: Tensor,  # [N, A, 4] centre-size
    scores: Tensor,  # [N, A, C]
    extras: Tensor | None,  # [N, A, E]
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
) -> tuple[Tensor, Tensor, list[int]]:
    """Padded rows ``[N, K, 6 + E]`` of (x1, y1, x2, y2, score, class, extras), sources and counts."""
    _, count, num_classes = scores.shape
    if scores.dtype.itemsize < 4:  # the hosts compare in the scores' own type
        conf_thres = torch.tensor(conf_thres, dtype=scores.dtype).item()
    centres, sizes = boxes.chunk(2, 2)
    # The corners keep the layout of the boxes: a transposing copy would cost more than the NMS.
    corners = torch.empty_like(boxes)
    low, high = corners.chunk(2, 2)
    torch.sub(centres, sizes, alpha=0.5, out=low)
    torch.add(centres, sizes, alpha=0.5, out=high)
    found = ops.multiclass_nms(
        corners,
        scores,
        score_threshold=conf_thres,
        iou_threshold=iou_thres,
        max_detections=min(int(max_det), count * num_classes if multi_label else count),
        multi_label=bool(multi_label),
        class_agnostic=bool(agnostic),
        classes=wanted_classes(classes, num_classes),
    )
    counts = found.counts.tolist()
    parts = [found.boxes, found.scores.unsqueeze(2), found.labels.unsqueeze(2)]
    if extras is not None:
        most = max(counts, default=0)
        sources = found.indices[:, :most, None].clamp(min=0).expand(-1, -1, extras.shape[2])
        parts = [*(part[:, :most] for part in parts), extras.gather(1, sources).float()]
    return torch.cat(parts, 2), found.indices, counts


def unpad(padded: Tensor, counts: list[int]) -> list[Tensor]:
    return [padded[image, :count] for image, count in enumerate(counts)]
