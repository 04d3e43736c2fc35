"""Ultralytics' losses, a file per task. Each says how a stock criterion maps onto one of our heads."""

from yolo_fast.adapters.ultralytics.tasks.detect import Detect
from yolo_fast.adapters.ultralytics.tasks.obb import OBB
from yolo_fast.adapters.ultralytics.tasks.pose import Pose, Pose26
from yolo_fast.adapters.ultralytics.tasks.segment import Segment, Segment26

# By the name of the criterion's class in ultralytics.utils.loss.
TASKS: dict[str, type[Detect]] = {
    "v8DetectionLoss": Detect,
    "v8SegmentationLoss": Segment,
    "SegmentLoss26": Segment26,
    "v8PoseLoss": Pose,
    "PoseLoss26": Pose26,
    "v8OBBLoss": OBB,
}
