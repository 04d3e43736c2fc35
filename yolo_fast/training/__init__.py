"""Training, evaluation and detection: what the ``yolo-fast`` commands do, as functions."""

from yolo_fast.evaluation import evaluate
from yolo_fast.inference import Detector, detect_files, load_detector
from yolo_fast.training.anchor_report import report_anchors
from yolo_fast.training.demo import demo
from yolo_fast.training.detection import train
from yolo_fast.training.loop import Diverged, Result
from yolo_fast.training.options import Options
from yolo_fast.training.pretraining import pretrain

__all__ = [
    "Detector",
    "Diverged",
    "Options",
    "Result",
    "demo",
    "detect_files",
    "evaluate",
    "load_detector",
    "pretrain",
    "report_anchors",
    "train",
]
