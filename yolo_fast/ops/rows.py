"""How target rows reach a kernel."""

import torch
from torch import Tensor

from yolo_fast.targets import check_layout

MAX_ROWS = 2**28  # the kernels number up to five entries a row in 32 bits


def check_row_layout(rows: Tensor) -> None:
    check_layout(rows)
    if rows.shape[0] > MAX_ROWS:
        raise ValueError(f"targets may have {MAX_ROWS} rows, got {rows.shape[0]}")


def to_device(targets: Tensor, device: torch.device) -> Tensor:
    """Without a wait. Rows on their way to a GPU are staged in pinned memory of their own."""
    if targets.device == device:
        return targets
    staged = torch.empty(targets.shape, dtype=targets.dtype, device="cpu", pin_memory=True)
    return staged.copy_(targets).to(device, non_blocking=True)
