"""Darknet's region layer (YOLOv2, YOLO9000) and yolo layer (v3, v4, v7): objects go to their best anchors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Prediction
from yolo_fast.heads.checks import each, is_count, is_weight, require, require_counts, require_fractions
from yolo_fast.heads.levels import COCO_ANCHORS, AnchorHead, Anchors, Masks

MAX_SCALE_X_Y = 100

_VOC_ANCHORS = (
    (42.3072, 55.4064), (102.168, 128.30208), (161.78784, 259.16544),
    (303.07584, 154.89696), (359.5648, 320.2272),
)  # fmt: skip


class Coding(NamedTuple):
    """How one level's logits become boxes. ``YOLOv3`` explains the fields."""

    scale_x_y: float = 1.0
    new_coords: bool = False


class DarknetHead(AnchorHead):
    """What YOLOv2 and v3 share: an encoding of one ``[N, H, W, A(5 + C)]`` per level."""

    sums_over_images = True

    @property
    def codings(self) -> Sequence[Coding]:
        """One per level."""
        return [Coding()] * len(self.strides)

    @property
    def has_encoding(self) -> bool:
        return True

    def encoded_shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        return [
            (geometry.batch, level.rows, level.columns, level.anchors * (5 + self.num_classes))
            for level in geometry.levels
        ]


@dataclass(frozen=True)
class YOLOv2(DarknetHead):
    """``pred`` is ``[N, A(5 + C), H, W]``: darknet's region layer, and YOLO9000 when ``tree`` is given.

    Each anchor has the channels ``(x, y, w, h, objectness, classes)``, all logits.

    Fields:
        num_classes: C.
        anchors: A times ``(width, height)``, in input pixels. A darknet .cfg gives them in cells.
        stride: the side of a cell, in input pixels.
        tree: each class's parent, or -1 for a root. Parents come before their children.
        ignore_threshold: a box above this IoU with an object is not trained as background.
        lambda_coord, lambda_obj, lambda_noobj, lambda_class: the weights of the errors of a matched box, of
            its objectness, of the background's objectness, and of the classes.
        rescore: a matched box's objectness target is its IoU, not 1.
        softmax: the classes are one softmax, not independent sigmoids.
        lambda_prior, prior_images: the weight that pulls unmatched boxes to their anchors, while
            ``yolo_loss``'s ``seen`` is below ``prior_images``.
        tree_threshold: ``detect`` descends the tree while it is more certain than this.
    """

    num_classes: int = 20
    anchors: Anchors = _VOC_ANCHORS
    stride: int = 32
    tree: Sequence[int] | None = None
    ignore_threshold: float = 0.6
    lambda_coord: float = 1.0
    lambda_obj: float = 5.0
    lambda_noobj: float = 1.0
    lambda_class: float = 1.0
    rescore: bool = True
    softmax: bool = True
    lambda_prior: float = 0.01
    prior_images: int = 12800
    tree_threshold: float = 0.5

    kind = "YOLOv2"
    paper_schedule = (1e-3, (60 / 160, 90 / 160))
    pretraining_scale = 2

    def check(self) -> None:
        require_counts(self, "stride")
        super().check()
        require_fractions(self, "ignore_threshold", "tree_threshold")
        holds = isinstance(self.prior_images, int) and 0 <= self.prior_images < 2**63
        require(self, "prior_images", holds, "an integer, 0 or more")
        if self.tree is not None:
            holds = (
                each(self.tree, lambda parent: is_count(parent, -1)) and len(self.tree) == self.num_classes
            )
            holds = holds and all(parent < node for node, parent in enumerate(self.tree))
            require(self, "tree", holds, f"{self.num_classes} parents, each -1 or an earlier class")
            require(self, "softmax", self.softmax, "True with a tree")

    def with_fields(self, **fields: Any) -> Self:
        """A copy with these fields changed. The tree goes when the number of classes changes."""
        if fields.get("num_classes", self.num_classes) != self.num_classes:
            fields = {"tree": None} | fields
        return super().with_fields(**fields)

    @property
    def masks(self) -> Masks:
        return (tuple(range(len(self.anchors))),)

    @property
    def strides(self) -> Sequence[int]:
        return (self.stride,)

    @property
    def prior_phase(self) -> int:
        return self.prior_images

    def kernel_table(self) -> Tensor | None:
        """``[C, 5]``: for each class its parent, the begin and end of its group, the first group of its
        children, and the next group under its parent. A group is a run of classes with one parent."""
        if self.tree is None:
            return None
        nodes: list[tuple[int, ...]] = []
        first_group: dict[int, int] = {}
        end = len(self.tree)
        for parent, run in itertools.groupby(reversed(self.tree)):
            begin, later = end - len(list(run)), first_group.get(parent, -1)
            first_group[parent] = begin
            nodes += [(parent, begin, end, node, later) for node in reversed(range(begin, end))]
            end = begin
        nodes = [(*group, first_group.get(node, -1), later) for *group, node, later in reversed(nodes)]
        return torch.tensor(nodes, dtype=torch.int32, device="cpu")

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        return levels[0]


@dataclass(frozen=True)
class YOLOv3(DarknetHead):
    """``pred`` is a list of ``[N, A(5 + C), H, W]``, one per level: darknet's yolo layers, v3 to v7.

    Each anchor has the channels ``(x, y, w, h, objectness, classes)``, all logits.

    Fields:
        num_classes: C.
        anchors: ``(width, height)`` of every level's anchors, in input pixels.
        masks: for each level, in the order of ``pred``, the indices of its anchors.
        strides: for each level, the side of a cell in input pixels. By default the coarsest is first.
        ignore_threshold: a box above this IoU with an object is not trained as background.
        truth_threshold: a box above this IoU with an object is a positive too. 1 turns that off.
        scale_x_y: s, 1 or more: a centre's offset in its cell is ``s (sigmoid(x) - 1/2) + 1/2``, so that it
            can reach the cell's edge. One value, or one per level.
        new_coords: a size is ``(2 sigmoid(w))^2`` times its anchor's, not ``exp(w)`` times. One value, or one
            per level. ``pred`` still holds logits, where a .cfg ends in a logistic activation.
    """

    anchors: Anchors = COCO_ANCHORS
    masks: Masks = ((6, 7, 8), (3, 4, 5), (0, 1, 2))
    strides: Sequence[int] = (32, 16, 8)
    ignore_threshold: float = 0.7
    truth_threshold: float = 1.0
    scale_x_y: float | Sequence[float] | None = None
    new_coords: bool | Sequence[bool] | None = None

    kind = "YOLOv3"
    paper_schedule = (1e-3, (0.8, 0.9))

    def check(self) -> None:
        super().check()
        require_fractions(self, "ignore_threshold", "truth_threshold")
        levels = len(self.strides)
        scales, switches = self._per_level(self.scale_x_y, 1), self._per_level(self.new_coords, False)
        holds = len(scales) == levels and each(
            scales, lambda scale: is_weight(scale) and 1 <= scale <= MAX_SCALE_X_Y
        )
        require(
            self,
            "scale_x_y",
            holds,
            f"a number from 1 to {MAX_SCALE_X_Y}, or one for each of {levels} levels",
        )
        holds = len(switches) == levels and each(switches, lambda switch: isinstance(switch, bool))
        require(self, "new_coords", holds, f"True or False, or one for each of {levels} levels")

    def _per_level(self, value: Any, default: Any) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return value
        return (default if value is None else value,) * len(self.strides)

    @property
    def codings(self) -> Sequence[Coding]:
        pairs = zip(self._per_level(self.scale_x_y, 1), self._per_level(self.new_coords, False), strict=True)
        return [Coding(*pair) for pair in pairs]

    @property
    def loss_extensions(self) -> tuple[str, ...]:
        defaults = Coding()._asdict().items()
        return tuple(name for name, plain in defaults if any(getattr(x, name) != plain for x in self.codings))

    @property
    def has_encoding(self) -> bool:
        return self.truth_threshold == 1
