"""Measuring a detector's average precision."""

from yolo_fast.evaluation.report import evaluate

__all__ = ["evaluate"]
