"""YOLOv8's instance segmentation: a point's mask is its own mix of the image's prototypes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Shape, show
from yolo_fast.heads.checks import require_counts
from yolo_fast.heads.v8 import YOLOv8

_MASK_TYPES = (torch.uint8, torch.bool, torch.int32, torch.int64, torch.float32)
MAX_SIDE = 2**15 - 1  # the kernels number a plane's pixels in 32 bits


def check_sides(name: str, size: Shape) -> None:
    if size[0] > MAX_SIDE or size[1] > MAX_SIDE:
        raise ValueError(f"{name} may have {MAX_SIDE} pixels per side, got {size[0]} x {size[1]}")


@dataclass(frozen=True)
class YOLOv8Seg(YOLOv8):
    """``pred`` is ``(boxes, scores, coefficients [N, P, A], prototypes [N, P, h, w])``.

    ``boxes``, ``scores`` and the order of points are YOLOv8's. A point's mask logits are its coefficients
    times the prototypes, which cover the image at any resolution, usually a quarter. ``yolo_loss`` needs one
    of these, which also cover the image at any resolution:

    - ``masks=[T, h, w]``, one per target row, not 0 inside the object;
    - ``mask_map=[N, h, w]``, which numbers each image's rows from 1, in their order, with 0 for background.

    Fields, besides YOLOv8's:
        num_prototypes: P.
        lambda_mask: the weight of the masks' cross-entropy, within each object's box and over its area.
        assign_by_mask: the assignment's overlap is the mean of the CIoU and the IoU of the masks.
        semantic: ``pred`` may end with class logits ``[N, C, h, w]``, whose target is the class of the
            smallest object at each pixel. Without them, or without a matched point, that term is 0.
        lambda_semantic: the weight of that term, half cross-entropy and half Dice loss.
    """

    num_prototypes: int = 32
    lambda_mask: float = 7.5
    assign_by_mask: bool = False
    semantic: bool = False
    lambda_semantic: float = 7.5

    kind = "YOLOv8Seg"
    extra_targets = ("masks", "mask_map")

    @classmethod
    def yolo26(cls, **fields: Any) -> Self:
        """YOLO26's one-to-many branch. Its one-to-one branch also has ``top_k=7, top_k2=1``."""
        return super().yolo26(**({"assign_by_mask": True, "semantic": True} | fields))

    def check(self) -> None:
        super().check()
        require_counts(self, "num_prototypes")

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        batch, (height, width) = geometry.batch, geometry.image_size
        shapes = [
            *super().shapes(geometry),
            (batch, self.num_prototypes, geometry.boxes),
            (batch, self.num_prototypes, (height + 3) // 4, (width + 3) // 4),
        ]
        semantic = (batch, self.num_classes, (height + 7) // 8, (width + 7) // 8)
        return [*shapes, semantic] if self.semantic else shapes

    def allowed_shapes(self, geometry: Geometry, given: Sequence[Shape]) -> list[tuple[int, ...]]:
        shapes = self.shapes(geometry)[: max(len(given), 4)]
        for i in range(3, min(len(shapes), len(given))):
            if len(given[i]) == 4 and given[i][2] > 0 and given[i][3] > 0:
                check_sides(f"pred[{i}]", given[i][2:])
                shapes[i] = (*shapes[i][:2], given[i][2], given[i][3])
        return shapes

    def pack_extras(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """The masks ``[T, h, w]``, or the map as ``[N, 1, h, w]``, in a type that the kernels read."""
        ((name, tensor),) = given.items()
        is_map = name == "mask_map"
        if tensor.dim() != 3:
            raise ValueError(f"{name} must be [{'N' if is_map else 'T'}, h, w], got {list(tensor.shape)}")
        if tensor.dtype not in _MASK_TYPES:
            tensor = tensor.int() if is_map else (tensor != 0).to(torch.uint8)
        return [tensor[:, None] if is_map else tensor]

    def check_extras(self, geometry: Geometry, rows: int, extras: Sequence[Tensor]) -> None:
        shape: Shape = extras[0].shape
        if len(shape) == 4 and shape[1] == 1:
            name, count, each = "mask_map", geometry.batch, "image"
        else:
            name, count, each = "masks", rows, "target row"
        shape = (shape[0], *shape[2:]) if name == "mask_map" else shape
        if len(shape) != 3 or shape[0] != count or shape[1] == 0 or shape[2] == 0:
            raise ValueError(f"{name} must be [{count}, h, w], one per {each}, got {show([shape])}")
        check_sides(name, shape[1:])
        if extras[0].dtype not in _MASK_TYPES:
            raise TypeError(f"{name} must be {' or '.join(map(str, _MASK_TYPES))}, got {extras[0].dtype}")

    def sample_targets(
        self, rows: Tensor, geometry: Geometry, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The ellipse in each box."""
        height, width = self.shapes(geometry)[3][2:]
        x, y = (
            ((torch.arange(side, device=rows.device) + 0.5) / side - rows[:, axis, None])
            / rows[:, axis + 2, None]
            for axis, side in ((2, width), (3, height))
        )
        return rows, {"masks": (x.square()[:, None] < 0.25 - y.square()[..., None]).to(torch.uint8)}

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "class", "distance", "mask", "semantic")[: 5 if self.semantic else 4]

    @property
    def assigns_by_extras(self) -> bool:
        return self.assign_by_mask

    def channels(self, level: int) -> tuple[int, int]:
        raise self._missing("a network's output")
