"""The heads, a file per family. A head owns its shapes, terms, target columns and starting biases."""

from yolo_fast.heads.base import Head, check_head, from_spec
from yolo_fast.heads.darknet import YOLOv2, YOLOv3
from yolo_fast.heads.levels import AnchorHead, Anchors, Masks
from yolo_fast.heads.v1 import YOLOv1
from yolo_fast.heads.v5 import YOLOv5
from yolo_fast.heads.v8 import YOLOv8
from yolo_fast.heads.v8_obb import YOLOv8OBB
from yolo_fast.heads.v8_pose import YOLOv8Pose
from yolo_fast.heads.v8_seg import YOLOv8Seg
from yolo_fast.heads.yolox import YOLOX

# The heads that the package has rules for, by kind.
BUILT_IN: dict[str, type[Head]] = {
    head.kind: head
    for head in (YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, YOLOv8Seg, YOLOv8Pose, YOLOv8OBB, YOLOX)
}

__all__ = [
    "BUILT_IN",
    "YOLOX",
    "AnchorHead",
    "Anchors",
    "Head",
    "Masks",
    "YOLOv1",
    "YOLOv2",
    "YOLOv3",
    "YOLOv5",
    "YOLOv8",
    "YOLOv8OBB",
    "YOLOv8Pose",
    "YOLOv8Seg",
    "check_head",
    "from_spec",
]
