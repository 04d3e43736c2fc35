"""YOLOv8's pose estimation: each point also gives its object's keypoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Shape
from yolo_fast.heads.checks import each, is_weight, require, require_counts
from yolo_fast.heads.v8 import YOLOv8

_COCO_SIGMAS = (
    0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072, 0.062, 0.062, 0.107, 0.107, 0.087, 0.087,
    0.089, 0.089,
)  # fmt: skip
_COCO_FLOW_WEIGHTS = (*[1.0] * 7, 1.2, 1.2, 1.5, 1.5, 1.0, 1.0, 1.2, 1.2, 1.5, 1.5)


@dataclass(frozen=True)
class YOLOv8Pose(YOLOv8):
    """``pred`` is ``(boxes, scores, keypoints [N, KD, A])``, and may end with ``sigmas [N, 2K, A]``.

    ``boxes``, ``scores`` and the order of points are YOLOv8's. Each keypoint has the channels x, y and, if
    D is 3, a visibility logit. Only ``ops.flow_loss`` reads ``sigmas``, the logits of YOLO26's error scales.
    ``yolo_loss`` needs ``keypoints=[T, K, 3]``, one set per target row, of normalised x and y and a flag
    that is 0 for a keypoint without a label. With ``[T, K, 2]`` all are labelled.

    Fields, besides YOLOv8's:
        num_keypoints: K.
        keypoint_dims: D, 2 or 3.
        oks_sigmas: each keypoint's tolerance in the object keypoint similarity (OKS). None takes COCO's for
            17 keypoints of 3 dimensions, and otherwise 1 / K.
        lambda_keypoint, lambda_visibility: the weights of 1 - OKS and of the visibility's cross-entropy.
        lambda_flow: the weight of ``ops.flow_loss``.
        from_centre: x and y are offsets from the cell's centre, in cells. Otherwise they are half the
            offsets from its corner.
        assign_by_oks: the assignment's overlap is the OKS, for an object with a labelled keypoint.
        assign_by_size: an object looks for points only on the levels where it is 2 to 12 cells large.
    """

    num_keypoints: int = 17
    keypoint_dims: int = 3
    oks_sigmas: Sequence[float] | None = None
    lambda_keypoint: float = 12.0
    lambda_visibility: float = 1.0
    lambda_flow: float = 1.0
    from_centre: bool = False
    assign_by_oks: bool = False
    assign_by_size: bool = False

    kind = "YOLOv8Pose"
    extra_targets = ("keypoints",)

    @classmethod
    def yolo26(cls, **fields: Any) -> Self:
        """YOLO26's one-to-many branch. Its one-to-one branch also has ``top_k=7, top_k2=1``."""
        return super().yolo26(
            **({"from_centre": True, "assign_by_oks": True, "assign_by_size": True} | fields)
        )

    def check(self) -> None:
        super().check()
        require_counts(self, "num_keypoints", "keypoint_dims")
        require(self, "keypoint_dims", self.keypoint_dims in (2, 3), "2 or 3")
        sigmas = self.sigmas
        holds = each(sigmas, is_weight) and min(sigmas) > 0 and len(sigmas) == self.num_keypoints
        require(self, "oks_sigmas", holds, f"None or {self.num_keypoints} positive numbers")

    @property
    def _is_coco(self) -> bool:
        return (self.num_keypoints, self.keypoint_dims) == (17, 3)

    @property
    def sigmas(self) -> Sequence[float]:
        """``oks_sigmas``, with its default filled in."""
        if self.oks_sigmas is not None:
            return self.oks_sigmas
        return _COCO_SIGMAS if self._is_coco else (1 / self.num_keypoints,) * self.num_keypoints

    @property
    def flow_weights(self) -> Sequence[float]:
        """Each keypoint's weight in ``ops.flow_loss``: more for COCO's elbows, wrists, knees and ankles."""
        return _COCO_FLOW_WEIGHTS if self._is_coco else (1.0,) * self.num_keypoints

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        keypoints = (geometry.batch, self.num_keypoints * self.keypoint_dims, geometry.boxes)
        return [*super().shapes(geometry), keypoints]

    def allowed_shapes(self, geometry: Geometry, given: Sequence[Shape]) -> list[tuple[int, ...]]:
        sigmas = (geometry.batch, 2 * self.num_keypoints, geometry.boxes)
        return [*self.shapes(geometry), sigmas][: max(len(given), 3)]

    def check_extras(self, geometry: Geometry, rows: int, extras: Sequence[Tensor]) -> None:
        shape, count = extras[0].shape, self.num_keypoints
        if len(shape) != 3 or shape[0] != rows or shape[1] != count or shape[2] not in (2, 3):
            raise ValueError(
                f"keypoints must be [{rows}, {count}, 3] of (x, y, flag), or without the flag, "
                f"one set per target row, got {list(shape)}"
            )
        if extras[0].dtype not in (torch.float32, torch.float64):
            raise TypeError(f"keypoints must be torch.float32 or torch.float64, got {extras[0].dtype}")

    def extra_coordinates(self, extras: Sequence[Tensor]) -> Tensor:
        keypoints = extras[0]
        return keypoints[..., :2].where((keypoints[..., 2:] != 0).all(2, keepdim=True), 0).flatten(1)

    def sample_targets(
        self, rows: Tensor, geometry: Geometry, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Keypoints inside each box, of which a third have no label."""
        drawn = torch.rand(len(rows), self.num_keypoints, 3, generator=generator)
        position = rows[:, None, 2:4] + rows[:, None, 4:6] * (drawn[..., :2] - 0.5)
        return rows, {"keypoints": torch.cat([position, (3 * drawn[..., 2:]).floor()], 2)}

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "class", "distance", "keypoint", "visibility")[: 2 + self.keypoint_dims]

    @property
    def assigns_by_extras(self) -> bool:
        return self.assign_by_oks

    def kernel_table(self) -> Tensor:
        """``[C + K]``: the class weights, and then the sigmas."""
        weights = self.class_weights or (1.0,) * self.num_classes
        return torch.tensor([*weights, *self.sigmas], dtype=torch.float32, device="cpu")

    def channels(self, level: int) -> tuple[int, int]:
        raise self._missing("a network's output")
