"""What YOLOv2, v3, v5 and YOLOX share: one tensor per level, of boxes with an objectness and classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Level, Prediction, Shape, check_image_size
from yolo_fast.heads.base import RARE, Head
from yolo_fast.heads.checks import MAX_ANCHORS, each, is_count, is_weight, require, require_strides

Anchors = Sequence[Sequence[float]]
Masks = Sequence[Sequence[int]]

COCO_ANCHORS = (
    (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326),
)  # fmt: skip


class LevelHead(Head):
    """``pred`` has a tensor ``[N, A(5 + C), H, W]`` per level, from which the image size is inferred."""

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "objectness", "class")

    def level_shape(self, batch: Any, anchors: int, rows: Any, columns: Any) -> tuple[int, ...]:
        """The shape of one level. Its rows and columns are dimensions 2 and 3."""
        return (batch, anchors * (5 + self.num_classes), rows, columns)

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return [self.level_shape(geometry.batch, *level) for level in geometry.levels]

    def geometry_of(self, shapes: Sequence[Shape], image_size: Shape | None) -> Geometry:
        grids = self.grids
        if len(shapes) != len(grids):
            raise ValueError(
                f"pred for this {self.kind} must be {len(grids)} tensors, one per level, got {len(shapes)}"
            )
        levels = [self._level(shapes[i], shapes[0], anchors) for i, (anchors, _) in enumerate(grids)]
        strides = [stride for _, stride in grids]
        if image_size is None:
            finest = strides.index(min(strides))
            image_size = (levels[finest].rows * strides[finest], levels[finest].columns * strides[finest])
        height, width = check_image_size(image_size)
        for level, stride in zip(levels, strides, strict=True):
            if abs(level.rows * stride - height) >= stride or abs(level.columns * stride - width) >= stride:
                raise ValueError(
                    f"a {level.rows} x {level.columns} grid at stride {stride} does not fit a "
                    f"{height} x {width} image: pred must follow the order of the head's strides, "
                    f"{tuple(strides)}"
                )
        return Geometry(shapes[0][0], (height, width), tuple(levels))

    def _level(self, shape: Shape, first: Shape, anchors: int) -> Level:
        if (
            len(shape) < 4
            or tuple(shape) != self.level_shape(first[0], anchors, shape[2], shape[3])
            or shape[2] == 0
            or shape[3] == 0
        ):
            expected = ", ".join(map(str, self.level_shape("N", anchors, "H", "W")))
            raise ValueError(
                f"pred for {self.kind} with {anchors} boxes per cell and {self.num_classes} classes must be "
                f"[{expected}], with one N on all levels, got {list(shape)}"
            )
        return Level(anchors, shape[2], shape[3])

    def channels(self, level: int) -> tuple[int, int]:
        if level >= len(self.grids):
            raise ValueError(f"the head has only {len(self.grids)} levels")
        return self.grids[level][0], 5

    def first_bias(self, level: int) -> Tensor:
        bias = torch.zeros(self.channels(level)[0], 5 + self.num_classes)
        bias[:, 4:] = RARE
        return bias

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        return list(levels)


class AnchorHead(LevelHead):
    """A head with ``anchors``, of which ``masks`` gives each level's, at the levels' ``strides``."""

    if TYPE_CHECKING:

        @property
        def anchors(self) -> Anchors: ...
        @property
        def masks(self) -> Masks: ...
        @property
        def strides(self) -> Sequence[int]: ...

    @property
    def grids(self) -> Sequence[tuple[int, int]]:
        return [(len(mask), stride) for mask, stride in zip(self.masks, self.strides, strict=True)]

    @property
    def anchor_sizes(self) -> Anchors:
        return self.anchors

    def saved_size(self, geometry: Geometry) -> int:
        return geometry.batch * geometry.boxes  # whether each box is ignored, or its objectness logit

    def check(self) -> None:
        anchors = self.anchors
        holds = each(anchors, lambda size: each(size, is_weight) and len(size) == 2 and min(size) > 0)
        expected = f"1 to {MAX_ANCHORS} positive (width, height) pairs"
        require(self, "anchors", holds and len(anchors) <= MAX_ANCHORS, expected)
        masks, strides = self.masks, self.strides
        require_strides(self, strides)
        holds = each(masks, lambda mask: each(mask, lambda i: is_count(i, 0) and i < len(anchors)))
        holds = holds and len(masks) == len(strides) and all(len(set(mask)) == len(mask) for mask in masks)
        expected = (
            f"{len(strides)} lists (one per stride) of distinct indices into the {len(anchors)} anchors"
        )
        require(self, "masks", holds, expected)

    def with_fields(self, **fields: Any) -> Self:
        """A copy with these fields changed. Anchors that no level would use are an error."""
        given = len(fields.get("anchors", self.anchors))
        if given != len(self.anchors) and "masks" in self.__dataclass_fields__ and "masks" not in fields:
            raise ValueError(f"this network takes {len(self.anchors)} anchors, got {given}: give masks too")
        return super().with_fields(**fields)

    def without_unused_anchors(self) -> Self:
        used = sorted({i for mask in self.masks for i in mask})
        if len(used) == len(self.anchors):
            return self
        masks = [[used.index(i) for i in mask] for mask in self.masks]
        return self.with_fields(anchors=[self.anchors[i] for i in used], masks=masks)
