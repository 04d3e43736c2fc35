"""Decoding followed by NMS, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast.detections import Detections, read_options
from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import Head, YOLOv1
from yolo_fast.reference.inputs import read_prediction
from yolo_fast.reference.nms import select
from yolo_fast.reference.registry import module_of


def detect(
    pred: Prediction, head: Head = YOLOv1(), *, image_size: Shape | None = None, **options: Any
) -> Detections:
    """The twin of ``ops.detect``."""
    chosen = read_options(options)
    boxes, scores = candidates(pred, head, image_size, chosen.multi_label)
    chosen.check_for_head(*scores.shape[1:])
    geometry = head.geometry_of([tensor.shape for tensor in as_tensors(pred)], image_size)
    return select(boxes, scores, chosen, geometry.image_size)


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
