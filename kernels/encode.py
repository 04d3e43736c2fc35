"""The launcher of ``encode_targets``."""

from typing import TYPE_CHECKING

from torch import Tensor

from yolo_fast.kernels.registry import MODULES

if TYPE_CHECKING:
    from yolo_fast.ops.plan import Plan


def encode(plan: "Plan", rows: Tensor, encoded: list[Tensor]) -> bool:
    """Gives False: that a row is bad cannot be known without waiting, and shows as NaN."""
    for tensor in encoded:
        tensor.zero_()
    MODULES[plan.head.kind].encode(plan.head, plan.geometry, rows, encoded)
    return False
