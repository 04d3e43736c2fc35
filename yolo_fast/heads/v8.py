"""YOLOv8, 11 and 26: no anchors, task-aligned assignment, and boxes as distances from a point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Prediction
from yolo_fast.heads.base import RARE, Head
from yolo_fast.heads.checks import each, is_count, is_weight, require, require_counts, require_strides


@dataclass(frozen=True)
class YOLOv8(Head):
    """``pred`` is ``(boxes [N, 4R, A], scores [N, C, A])``: YOLOv8 and 11, and as ``.yolo26()`` YOLO26.

    The A points are the centres of the cells, by level in the order of ``strides``, then row, then column.
    ``boxes`` has R logits for each distance from the point to the left, top, right and bottom edge, in
    cells. ``scores`` are logits, before any sigmoid. Every function needs ``image_size`` with this head.

    Fields:
        num_classes: C.
        strides: for each level, the side of a cell in input pixels.
        reg_max: R, the bins of a distance. With 1, the output is the distance and L1 replaces DFL.
        top_k: how many points an object takes, by alignment metric.
        top_k2: a second limit, applied once each contested point has gone to one object.
            YOLO26's one-to-one branch has ``top_k=7, top_k2=1``.
        alpha, beta: the alignment metric is ``score ** alpha * CIoU ** beta``.
        lambda_box, lambda_class, lambda_distance: the weights of the CIoU, class, and DFL or L1 terms.
        class_weights: C factors of the class term.
        widen_below: an object's side under this many pixels is widened to the second stride while its
            candidate points are found. None is that stride; Ultralytics 8.4.0 has 8, and 8.3 has 0.
    """

    strides: Sequence[int] = (8, 16, 32)
    reg_max: int = 16
    top_k: int = 10
    top_k2: int | None = None
    alpha: float = 0.5
    beta: float = 6.0
    lambda_box: float = 7.5
    lambda_class: float = 0.5
    lambda_distance: float = 1.5
    class_weights: Sequence[float] | None = None
    widen_below: float | None = None

    kind = "YOLOv8"

    @classmethod
    def yolo26(cls, **fields: Any) -> Self:
        """YOLO26's one-to-many branch. Its one-to-one branch also has ``top_k=7, top_k2=1``."""
        fields.setdefault("reg_max", 1)
        return cls(**fields)

    @classmethod
    def variants(cls) -> list[Self]:
        return [cls.yolo26()]

    def check(self) -> None:
        require_strides(self, self.strides)
        require_counts(self, "reg_max", "top_k")
        require(self, "top_k2", self.top_k2 is None or is_count(self.top_k2), "None or a positive integer")
        require(self, "beta", self.beta > 0, "positive")
        require(self, "widen_below", is_weight(self.widening[0]), "None or a size in pixels")
        weights = self.class_weights
        holds = weights is None or (each(weights, is_weight) and len(weights) == self.num_classes)
        require(self, "class_weights", holds, f"None or {self.num_classes} weights")

    @property
    def widening(self) -> tuple[float, float]:
        """``(below, to)`` in pixels: a side under ``below`` looks for points as if it were ``to`` long."""
        to = self.strides[min(1, len(self.strides) - 1)]
        return (to if self.widen_below is None else self.widen_below, to)

    @property
    def grids(self) -> Sequence[tuple[int, int]]:
        return [(1, stride) for stride in self.strides]

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return [(geometry.batch, size, geometry.boxes) for size in (4 * self.reg_max, self.num_classes)]

    def sample(self, geometry: Geometry, generator: torch.Generator) -> list[Tensor]:
        pred = super().sample(geometry, generator)
        pred[1] -= 4  # most scores are low
        return pred

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "class", "distance")

    @property
    def has_assignment(self) -> bool:
        return True

    def saved_size(self, geometry: Geometry) -> int:
        return 1 + 2 * geometry.batch * geometry.boxes  # the normaliser, and each point's match and weight

    def kernel_table(self) -> Tensor | None:
        weights = self.class_weights
        return None if weights is None else torch.tensor(weights, dtype=torch.float32, device="cpu")

    def channels(self, level: int) -> tuple[int, int]:
        return 1, 4 * self.reg_max

    def first_bias(self, level: int) -> Tensor:
        # Falling logits start each distance at about 1.5 cells. Equal ones would start boxes 15 cells wide,
        # and an object of 2 cells would hardly be learnt: a point is weighted by its box's IoU with it.
        distance = [1.0 - 0.5 * index for index in range(self.reg_max)]
        return torch.tensor([distance * 4 + [RARE] * self.num_classes])

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        parts = [x.flatten(2).split([4 * self.reg_max, self.num_classes], 1) for x in levels]
        return tuple(torch.cat(part, 2) for part in zip(*parts, strict=True))
