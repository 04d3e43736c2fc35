"""Our loss and NMS in Ultralytics: YOLOv8, 11, 26 and the other models that share their head."""

from yolo_fast.adapters.ultralytics.callbacks import accelerate, restore
from yolo_fast.adapters.ultralytics.loss import DetectionLoss
from yolo_fast.adapters.ultralytics.nms import non_max_suppression

__all__ = ["DetectionLoss", "accelerate", "non_max_suppression", "restore"]
