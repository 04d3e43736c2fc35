"""``multiclass_nms``: a batch's score filter and NMS in one call."""

from collections.abc import Sequence

from torch import Tensor

from yolo_fast import reference
from yolo_fast.detections import Detections, Options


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
    backend: str | None = None,
) -> Detections:
    """Filter ``scores [N, A, C]`` and suppress among their xyxy ``boxes [N, A, 4]``."""
    options = Options(score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, classes)
    return reference.multiclass_nms(boxes, scores, **options._asdict())
