"""YOLOv8's oriented bounding boxes: each point also gives an angle."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads.v8 import YOLOv8


@dataclass(frozen=True)
class YOLOv8OBB(YOLOv8):
    """``pred`` is ``(boxes, scores, angles [N, 1, A])``, and target rows ``[T, 7]`` end with the angle.

    ``scores`` and the order of points are YOLOv8's, and ``boxes`` has the distances along the box's own axes.
    Angles are in radians, clockwise on the screen, after any activation of the network's. A row's w and h
    are the rotated box's sides over the image's width and height. ``decode`` and ``detect`` give boxes of
    ``(cx, cy, w, h, angle)``. ProbIoU takes the place of CIoU, in the assignment and in the box term.

    Fields, besides YOLOv8's:
        lambda_angle: the weight of the angle term, which fades as an object gets less square.
        min_side: an object with a side under this many pixels is dropped, and counted.
    """

    lambda_angle: float = 1.0
    min_side: float = 2.0

    kind = "YOLOv8OBB"
    columns = (*YOLOv8.columns, "angle")
    box_columns = 5

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return [*super().shapes(geometry), (geometry.batch, 1, geometry.boxes)]

    def sample_targets(
        self, rows: Tensor, geometry: Geometry, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        angle = (torch.rand(len(rows), 1, generator=generator) - 0.25) * math.pi
        return torch.cat([rows, angle], 1), {}

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "class", "distance", "angle")

    def channels(self, level: int) -> tuple[int, int]:
        raise self._missing("a network's output")
