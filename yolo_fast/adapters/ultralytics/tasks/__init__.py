"""Ultralytics' losses, a file per task. Each says how a stock criterion maps onto one of our heads."""

from yolo_fast.adapters.ultralytics.tasks.detect import Detect

# By the name of the criterion's class in ultralytics.utils.loss.
TASKS: dict[str, type[Detect]] = {"v8DetectionLoss": Detect}
