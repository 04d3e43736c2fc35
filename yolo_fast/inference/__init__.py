"""Running a trained detector."""

from yolo_fast.inference.detector import Detector, ImageDetections, load_detector
from yolo_fast.inference.files import detect_files

__all__ = ["Detector", "ImageDetections", "detect_files", "load_detector"]
