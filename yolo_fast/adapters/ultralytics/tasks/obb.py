"""Ultralytics' ``v8OBBLoss``, which YOLO26 shares."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters.ultralytics.tasks.detect import Batch, Detect, number
from yolo_fast.heads import YOLOv8OBB


class OBB(Detect):
    HEAD = YOLOv8OBB
    TERMS = ("box", "class", "distance", "angle")
    GRADIENT_TOLERANCE = 1e-3  # ProbIoU is ill-conditioned near a perfect fit

    def pred(self, preds: Batch) -> list[Tensor]:
        return [*super().pred(preds), preds["angle"]]

    def fields(self, criterion: Any, preds: Batch) -> dict[str, Any]:
        return super().fields(criterion, preds) | {"lambda_angle": number(criterion.hyp, "angle")}

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        preds, batch = super().probe(criterion, generator)
        preds["angle"] = self.probe_output(preds, 1, generator)
        rows, _ = self.probe_targets(criterion, preds, batch, generator)
        return preds, batch | {"bboxes": rows[:, 2:]}
