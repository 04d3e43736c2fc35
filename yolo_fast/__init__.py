"""Fast, exact kernels for the parts of a YOLO detector outside its network."""

import importlib
from types import ModuleType

from yolo_fast import ops, reference
from yolo_fast.anchors import fit_anchors
from yolo_fast.detections import Detections
from yolo_fast.heads import (
    YOLOX,
    Head,
    YOLOv1,
    YOLOv2,
    YOLOv3,
    YOLOv5,
    YOLOv8,
    YOLOv8OBB,
    YOLOv8Pose,
    YOLOv8Seg,
)

__version__ = "0.1.0"

__all__ = [
    "YOLOX",
    "Detections",
    "Head",
    "YOLOv1",
    "YOLOv2",
    "YOLOv3",
    "YOLOv5",
    "YOLOv8",
    "YOLOv8OBB",
    "YOLOv8Pose",
    "YOLOv8Seg",
    "fit_anchors",
    "ops",
    "reference",
]


def __getattr__(name: str) -> ModuleType:
    """The packages that the ops do not need are imported on first use."""
    if name not in ("adapters", "data", "models", "training"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
