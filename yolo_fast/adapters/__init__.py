"""Drop-ins for other detectors. Each imports its library only when used, and patches nothing unasked."""

from yolo_fast.adapters import torchvision, ultralytics, yolov5

__all__ = ["torchvision", "ultralytics", "yolov5"]
