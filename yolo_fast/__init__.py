"""Fast, exact kernels for the parts of a YOLO detector outside its network."""

from yolo_fast import ops, reference
from yolo_fast.anchors import fit_anchors
from yolo_fast.detections import Detections
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8

__all__ = [
    "YOLOX",
    "Detections",
    "Head",
    "YOLOv1",
    "YOLOv2",
    "YOLOv3",
    "YOLOv5",
    "YOLOv8",
    "fit_anchors",
    "ops",
    "reference",
]
