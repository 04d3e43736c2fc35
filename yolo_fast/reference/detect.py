"""Decoding followed by NMS, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.detections import Detections, Options, as_classes
from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import Head, YOLOv1
from yolo_fast.reference.inputs import read_prediction
from yolo_fast.reference.nms import first_max, select
from yolo_fast.reference.registry import module_of


def detect(
    pred: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    multi_label: bool = False,
    class_agnostic: bool = False,
    classes: Sequence[int] | Tensor | None = None,
) -> Detections:
    """The twin of ``ops.detect``."""
    options = Options(
        score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, as_classes(classes)
    )
    boxes, scores = candidates(pred, head, image_size, multi_label)
    options.check(*scores.shape[1:])
    return select(boxes, scores, None if multi_label else first_max(scores), options)


@torch.no_grad()
def candidates(
    pred: Prediction, head: Head, image_size: Shape | None, multi_label: bool
) -> tuple[Tensor, Tensor]:
    """What ``detect`` gives to NMS: ``decode``, with NaN for scores that the head's own rule leaves out."""
    tensors, geometry = read_prediction(as_tensors(pred), head, image_size)
    module = module_of(head)
    if multi_label or not hasattr(module, "decode_one_label"):
        return module.decode(tensors, head, geometry)
    return module.decode_one_label(tensors, head, geometry)
