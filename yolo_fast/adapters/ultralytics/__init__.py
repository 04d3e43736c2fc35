"""Our loss and NMS in Ultralytics 8.4: YOLOv8, 11, 26 and the other models that share their heads."""

from yolo_fast.adapters.ultralytics.callbacks import accelerate, restore
from yolo_fast.adapters.ultralytics.criteria import DetectionLoss, criterion
from yolo_fast.adapters.ultralytics.nms import non_max_suppression

__all__ = ["DetectionLoss", "accelerate", "criterion", "non_max_suppression", "restore"]
