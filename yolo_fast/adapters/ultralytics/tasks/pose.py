"""Ultralytics' ``v8PoseLoss`` and ``PoseLoss26``."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast import ops
from yolo_fast.adapters.ultralytics.tasks.detect import Batch, Detect, number
from yolo_fast.heads import YOLOv8Pose


class Pose(Detect):
    HEAD = YOLOv8Pose
    TERMS = ("box", "keypoint", "visibility", "class", "distance")

    def __init__(self, criterion: Any) -> None:
        super().__init__(criterion)
        self.sigmas = tuple(criterion.keypoint_loss.sigmas.tolist())

    def pred(self, preds: Batch) -> list[Tensor]:
        return [*super().pred(preds), preds["kpts"]]

    def extras(self, criterion: Any, batch: Batch) -> dict[str, Tensor]:
        return {"keypoints": batch["keypoints"].float()}

    def fields(self, criterion: Any, preds: Batch) -> dict[str, Any]:
        return super().fields(criterion, preds) | {
            "num_keypoints": criterion.kpt_shape[0],
            "keypoint_dims": criterion.kpt_shape[1],
            "oks_sigmas": self.sigmas,
            "lambda_keypoint": number(criterion.hyp, "pose"),
            "lambda_visibility": number(criterion.hyp, "kobj"),
        }

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        preds, batch = super().probe(criterion, generator)
        preds["kpts"] = self.probe_output(preds, criterion.kpt_shape[0] * criterion.kpt_shape[1], generator)
        return preds, batch | self.probe_targets(criterion, preds, batch, generator)[1]


class Pose26(Pose):
    """It may end with the flow term, whose network stays Ultralytics' own."""

    SETTINGS = (*Pose.SETTINGS, "flow_model")
    RULES = (("from_centre", True), ("assign_by_oks", True), ("assign_by_size", True))
    OPS = ("yolo_loss", "assign")

    def fields(self, criterion: Any, preds: Batch) -> dict[str, Any]:
        flow = {} if criterion.rle_loss is None else {"lambda_flow": number(criterion.hyp, "rle")}
        return super().fields(criterion, preds) | flow

    def losses(self, criterion: Any, head: Any, preds: Batch, batch: Batch) -> Tensor:
        losses = super().losses(criterion, head, preds, batch)
        if criterion.rle_loss is None:
            return losses
        flow = losses.new_zeros(())
        if preds.get("kpts_sigma") is not None:  # only in training
            flow = ops.flow_loss(
                [*self.pred(preds), preds["kpts_sigma"]],
                self.rows(batch),
                head,
                criterion.flow_model.log_prob,
                keypoints=self.extras(criterion, batch)["keypoints"],
                image_size=self.image_size(preds),
                reduction="sum",
            )
        return torch.cat([losses, flow[None]])

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        preds, batch = super().probe(criterion, generator)
        if criterion.rle_loss is not None:
            preds["kpts_sigma"] = self.probe_output(preds, 2 * criterion.kpt_shape[0], generator)
        return preds, batch
