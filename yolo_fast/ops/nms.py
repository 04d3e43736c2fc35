"""``nms`` and ``batched_nms``: greedy NMS on one list of boxes."""

from torch import Tensor

from yolo_fast import reference


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, *, backend: str | None = None) -> Tensor:
    """The int64 indices of the boxes that greedy NMS keeps, best first."""
    return reference.nms(boxes, scores, iou_threshold)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, *, backend: str | None = None
) -> Tensor:
    """``nms`` in which only boxes with the same number in ``idxs [n]`` suppress each other."""
    return reference.batched_nms(boxes, scores, idxs, iou_threshold)
