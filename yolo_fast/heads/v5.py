"""YOLOv5: anchors matched by the ratio of their sides, in an object's cell and its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from yolo_fast.geometry import Prediction
from yolo_fast.heads.checks import each, is_weight, require, require_fractions
from yolo_fast.heads.levels import COCO_ANCHORS, AnchorHead, Anchors, Masks


@dataclass(frozen=True)
class YOLOv5(AnchorHead):
    """``pred`` is a list of ``[N, A, H, W, 5 + C]``, one per level, as YOLOv5's head gives in training.

    The last dimension is ``(x, y, w, h, objectness, classes)``, all logits.

    Fields:
        num_classes: C. With one class there is no class term, and a box's score is its objectness.
        anchors: ``(width, height)`` of every level's anchors, in input pixels. YOLOv5 stores them in cells.
        masks: for each level, in the order of ``pred``, the indices of its anchors.
        strides: for each level, the side of a cell in input pixels. By default the finest is first.
        anchor_threshold: an object matches an anchor if neither side differs by this factor.
        lambda_box, lambda_obj, lambda_class: the weights of the terms. YOLOv5's training script scales
            these defaults by the number of levels and classes and by the image size.
        balance: each level's objectness weight. None takes YOLOv5's.
        iou_ratio: the objectness target of a match is ``1 - iou_ratio + iou_ratio * CIoU``.
        label_smoothing: class targets are half of this, and 1 less that half.
        obj_pos_weight, class_pos_weight: the weights of positives in the two cross-entropies.
        focal_gamma, focal_alpha: the focal factor of both cross-entropies. A gamma of 0 turns it off.
    """

    anchors: Anchors = COCO_ANCHORS
    masks: Masks = ((0, 1, 2), (3, 4, 5), (6, 7, 8))
    strides: Sequence[int] = (8, 16, 32)
    anchor_threshold: float = 4.0
    lambda_box: float = 0.05
    lambda_obj: float = 1.0
    lambda_class: float = 0.5
    balance: Sequence[float] | None = None
    iou_ratio: float = 1.0
    label_smoothing: float = 0.0
    obj_pos_weight: float = 1.0
    class_pos_weight: float = 1.0
    focal_gamma: float = 0.0
    focal_alpha: float = 0.25

    kind = "YOLOv5"

    def check(self) -> None:
        super().check()
        require_fractions(self, "iou_ratio", "label_smoothing", "focal_alpha")
        holds = each(self.level_weights, is_weight) and len(self.level_weights) == len(self.strides)
        require(self, "balance", holds, f"{len(self.strides)} weights, one per level")

    @property
    def level_weights(self) -> Sequence[float]:
        """``balance``, with its default filled in."""
        if self.balance is not None:
            return self.balance
        return (
            (4.0, 1.0, 0.4) if len(self.strides) == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)[: len(self.strides)]
        )

    def level_shape(self, batch: Any, anchors: int, rows: Any, columns: Any) -> tuple[int, ...]:
        return (batch, anchors, rows, columns, 5 + self.num_classes)

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        return [x.unflatten(1, (-1, 5 + self.num_classes)).permute(0, 1, 3, 4, 2) for x in levels]
