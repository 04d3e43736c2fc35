"""YOLOv1: a fixed grid, with one class vector and B boxes per cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Level, Prediction, Shape, check_image_size, show
from yolo_fast.heads.base import Head
from yolo_fast.heads.checks import MAX_ANCHORS, each, is_count, require


@dataclass(frozen=True)
class YOLOv1(Head):
    """``pred`` is ``[N, S, S, 5B + C]``, or that flattened to ``[N, S*S*(5B + C)]``.

    Cells go by row, then column. The outputs are used as they are, with no sigmoid: x and y are offsets
    within the cell, w and h are shares of the image, and confidences and classes are probabilities.

    Fields:
        num_classes: C.
        grid_size: S, or ``(rows, columns)``.
        boxes_per_cell: B.
        layout: ``"cells"``: a cell is B times ``(x, y, w, h, confidence)`` and then the classes.
            ``"darknet"``: always flat, with all classes, then all confidences, then all boxes.
        lambda_coord, lambda_obj, lambda_noobj, lambda_class: the weights of the squared errors of the
            responsible box, of its confidence, of the other boxes' confidences, and of the classes.
        rescore: the responsible box's confidence target is its IoU, not 1.
        predicts_sqrt: the network gives the square roots of w and h.
    """

    num_classes: int = 20
    grid_size: int | Sequence[int] = 7
    boxes_per_cell: int = 2
    layout: Literal["cells", "darknet"] = "cells"
    lambda_coord: float = 5.0
    lambda_obj: float = 1.0
    lambda_noobj: float = 0.5
    lambda_class: float = 1.0
    rescore: bool = False
    predicts_sqrt: bool = False

    kind = "YOLOv1"
    sums_over_images = True
    paper_schedule = (1e-2, (75 / 135, 105 / 135))

    @classmethod
    def darknet(cls, **fields: Any) -> Self:
        """Darknet's detection layer: flat layout, square-root outputs, rescoring and halved weights."""
        shipped: dict[str, Any] = {"layout": "darknet", "predicts_sqrt": True, "rescore": True}
        shipped |= {"lambda_coord": 2.5, "lambda_obj": 0.5, "lambda_noobj": 0.25, "lambda_class": 0.5}
        return cls(**(shipped | fields))

    def check(self) -> None:
        size: Any = self.grid_size
        holds = is_count(size) or (each(size, is_count) and len(size) == 2)
        require(self, "grid_size", holds, "a positive integer or (rows, columns)")
        holds = is_count(self.boxes_per_cell) and self.boxes_per_cell <= MAX_ANCHORS
        require(self, "boxes_per_cell", holds, f"an integer from 1 to {MAX_ANCHORS}")
        require(self, "layout", self.layout in ("cells", "darknet"), '"cells" or "darknet"')

    @property
    def grid(self) -> tuple[int, int]:
        """``(rows, columns)``."""
        size = self.grid_size
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    def geometry(self, batch: int, image_size: Shape | None) -> Geometry:
        size = (448, 448) if image_size is None else check_image_size(image_size)
        return Geometry(batch, size, (Level(self.boxes_per_cell, *self.grid),))

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return self._allowed_shapes(geometry.batch)[:1]

    def geometry_of(self, shapes: Sequence[Shape], image_size: Shape | None) -> Geometry:
        geometry = self.geometry(shapes[0][0] if shapes and shapes[0] else 0, image_size)
        self._check_encoded("pred", geometry, shapes)
        return geometry

    def sample(self, geometry: Geometry, generator: torch.Generator) -> list[Tensor]:
        return [torch.rand(shape, generator=generator) for shape in self.shapes(geometry)]

    def _allowed_shapes(self, batch: int) -> list[tuple[int, ...]]:
        rows, columns = self.grid
        channels = 5 * self.boxes_per_cell + self.num_classes
        flat = (batch, rows * columns * channels)
        return [flat] if self.is_flat else [(batch, rows, columns, channels), flat]

    @property
    def has_encoding(self) -> bool:
        return True

    def encoded_shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return self.shapes(geometry)  # the encoding is the perfect prediction

    def as_encoding(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0]

    def _check_encoded(self, name: str, geometry: Geometry, shapes: Sequence[Shape]) -> None:
        allowed = self._allowed_shapes(geometry.batch)
        if len(shapes) != 1 or not any(
            len(shapes[0]) == len(size) and tuple(shapes[0]) == size for size in allowed
        ):
            expected = " or ".join(show([size]) for size in allowed)
            raise ValueError(f"{name} must be {expected} for this YOLOv1, got {show(shapes)}")

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "objectness", "class")

    def saved_size(self, geometry: Geometry) -> int:
        return 0

    @property
    def fixed_grid(self) -> tuple[int, int]:
        return self.grid

    @property
    def is_flat(self) -> bool:
        return self.layout == "darknet"

    def channels(self, level: int) -> tuple[int, int]:
        return 1, 5 * self.boxes_per_cell

    def first_bias(self, level: int) -> Tensor:
        bias = torch.zeros(1, 5 * self.boxes_per_cell + self.num_classes)
        if not self.is_flat:
            size = 0.5 if self.predicts_sqrt else 0.25
            bias[0, : -self.num_classes] = torch.tensor([0.5, 0.5, size, size, 0.0] * self.boxes_per_cell)
        return bias

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        if self.is_flat:
            return levels[0].flatten(1)
        cells = levels[0].permute(0, 2, 3, 1)
        return cells.reshape(cells.shape[0], *self.grid, 5 * self.boxes_per_cell + self.num_classes)
