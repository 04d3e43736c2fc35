"""YOLOX: no anchors, and SimOTA assignment."""

from collections.abc import Sequence
from dataclasses import dataclass

from yolo_fast.geometry import Geometry
from yolo_fast.heads.checks import require_counts, require_strides
from yolo_fast.heads.levels import LevelHead


@dataclass(frozen=True)
class YOLOX(LevelHead):
    """``pred`` is a list of ``[N, 5 + C, H, W]``, one per level, before any decoding.

    The channels are ``(x, y, w, h, objectness, classes)``: the centre in cells from its cell's corner, the
    logarithm of the size in cells, and logits. Points go by level, then row, then column.

    Fields:
        num_classes: C.
        strides: for each level, in the order of ``pred``, the side of a cell in input pixels.
        use_l1: adds the ``distance`` term, an L1 loss on the box outputs, as in YOLOX's last epochs.
        center_radius: how near to an object's centre its candidate points lie, in cells.
        top_k: an object takes as many points as its ``top_k`` highest IoUs add up to.
        iou_cost: the weight of ``-ln IoU`` in the cost of a match.
        lambda_box: the weight of the box term.
    """

    strides: Sequence[int] = (8, 16, 32)
    use_l1: bool = False
    center_radius: float = 1.5
    top_k: int = 10
    iou_cost: float = 3.0
    lambda_box: float = 5.0

    kind = "YOLOX"

    def check(self) -> None:
        require_strides(self, self.strides)
        require_counts(self, "top_k")

    @property
    def grids(self) -> Sequence[tuple[int, int]]:
        return [(1, stride) for stride in self.strides]

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "objectness", "class", "distance") if self.use_l1 else ("box", "objectness", "class")

    @property
    def has_assignment(self) -> bool:
        return True

    def saved_size(self, geometry: Geometry) -> int:
        return 1 + geometry.batch * geometry.boxes  # the normaliser, and each point's match
