"""The launcher of ``encode_targets``."""

from typing import TYPE_CHECKING

from torch import Tensor

from yolo_fast.heads import YOLOv1, YOLOv2, YOLOv3
from yolo_fast.kernels import anchored, v1

if TYPE_CHECKING:
    from yolo_fast.ops.plan import Plan


def encode(plan: "Plan", rows: Tensor, encoded: list[Tensor]) -> bool:
    """Gives False: that a row is bad cannot be known without waiting, and shows as NaN."""
    head, geometry = plan.head, plan.geometry
    for tensor in encoded:
        tensor.zero_()
    if isinstance(head, YOLOv1):
        v1.encode(head, v1.claim_rows(rows, head, geometry), encoded[0])
    else:
        assert isinstance(head, YOLOv2 | YOLOv3)
        anchored.encode(head, geometry, anchored.claim_rows(rows, head, geometry), encoded)
    return False
