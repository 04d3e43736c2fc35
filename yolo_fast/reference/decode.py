"""From a head's raw output to boxes and scores."""

import torch
from torch import Tensor

from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8
from yolo_fast.reference import anchored, v1, v2, v5, v8, yolox
from yolo_fast.reference.inputs import read_prediction


def decode(
    pred: Prediction, head: Head = YOLOv1(), *, image_size: Shape | None = None
) -> tuple[Tensor, Tensor]:
    """Every box that ``pred`` holds, in plain, differentiable PyTorch.

    Gives ``boxes [N, A, 4]``, as pixel xyxy and not clipped, and ``scores [N, A, C]``, as objectness times
    class probability. Both are float32, or float64 for float64. Boxes are listed by level, then anchor
    (in YOLOv1, box number), row and column.
    """
    boxes, objectness, classes = decode_parts(pred, head, image_size)
    return boxes, classes if objectness is None else objectness[..., None] * classes


def decode_parts(
    pred: Prediction, head: Head, image_size: Shape | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """As ``decode``, with objectness ``[N, A]`` (None for YOLOv8) apart from the class probabilities."""
    pred, geometry = read_prediction(as_tensors(pred), head, image_size)
    objectness: Tensor | None
    if isinstance(head, YOLOv1):
        boxes, objectness, classes = v1.decode(pred[0], head, geometry)
    elif isinstance(head, YOLOv2 | YOLOv3):
        boxes, objectness, logits = anchored.decode(pred, head, geometry)
        classes = v2.probabilities(logits, head) if isinstance(head, YOLOv2) else logits.sigmoid()
    elif isinstance(head, YOLOv5):
        boxes, objectness, classes = v5.decode(pred, head, geometry)
    elif isinstance(head, YOLOv8):
        boxes, objectness, classes = v8.decode(pred, head, geometry)
    else:
        assert isinstance(head, YOLOX)
        boxes, objectness, classes = yolox.decode(pred, head, geometry)
    return torch.stack([*boxes.low, *boxes.high], 2), objectness, classes
