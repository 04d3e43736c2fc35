"""The checks of target rows ``[T, 6]``: ``(image, class, cx, cy, w, h)``, normalised."""

import math

import torch
from torch import Tensor

PADDING = -1  # in the image column
LEAST, GREATEST = -1, 2  # a coordinate outside these is taken to be in pixels

_COLUMNS = ("image", "class", "cx", "cy", "w", "h")


def check_layout(targets: Tensor) -> None:
    """Check the shape and type of rows, without reading them."""
    if not isinstance(targets, Tensor):
        raise TypeError(f"targets must be a tensor of rows [T, 6], got {type(targets).__name__}")
    if targets.dim() != 2 or targets.shape[1] != 6:
        raise ValueError(f"targets must be rows [T, 6] of ({', '.join(_COLUMNS)}), got {list(targets.shape)}")
    if targets.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"target rows must be torch.float32 or torch.float64, got {targets.dtype}")


def faults(targets: Tensor, batch: int, num_classes: int) -> Tensor:
    """``[T, 6]``: which values are bad. Padding rows have none. Like the kernels, this sees float32."""
    targets = targets.float()
    ids, box = targets[:, :2], targets[:, 2:]
    in_range = torch.stack([ids[:, 0] < batch, ids[:, 1] < num_classes], 1) & (ids >= 0)
    good = torch.cat([in_range & (ids == ids.floor()), (box >= LEAST) & (box <= GREATEST)], 1)
    return ~good & (targets[:, :1] != PADDING)


def check_rows(targets: Tensor, batch: int, num_classes: int) -> None:
    """Raise a ``ValueError`` that names the first bad row, if there is one."""
    found = faults(targets, batch, num_classes).nonzero()
    if not len(found):
        return
    row, column = found[0].tolist()
    values = targets[row].tolist()
    if column == 0:
        expected = f"a whole number below the batch size, {batch}, or {PADDING} for padding"
    elif column == 1:
        expected = f"a whole number from 0 to {num_classes - 1}, as the head has {num_classes} classes"
    elif math.isfinite(values[column]):
        expected = "in units of the image's size, from 0 to 1, not in pixels (ops.pack_targets converts them)"
    else:
        expected = "finite"
    shown = ", ".join(f"{name}={value:.7g}" for name, value in zip(_COLUMNS, values, strict=True))
    raise ValueError(f"targets row {row} ({shown}): {_COLUMNS[column]} must be {expected}")
