"""Target rows as objects, and the settling of their claims on slots.

Shapes stay static: what takes no part is marked as not valid, rather than removed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.targets import PADDING, check_layout, check_rows, faults


class Objects(NamedTuple):
    image: Tensor  # [T]
    label: Tensor  # [T]
    centre: Tensor  # [2, T], normalised
    size: Tensor  # [2, T], normalised
    valid: Tensor  # [T]; the other fields hold harmless values where this is False

    def take(self, index: Tensor | slice) -> "Objects":
        image, label, centre, size, valid = self
        return Objects(image[index], label[index], centre[:, index], size[:, index], valid[index])


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values: that would stall a GPU, and break a compiled graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def needed(valid: Tensor) -> Tensor:
    """Indices that cover the valid entries: only those where that is free to find out, else all."""
    return valid.nonzero()[:, 0] if can_read(valid) else torch.arange(len(valid), device=valid.device)


def read_rows(
    rows: Tensor, batch: int, num_classes: int, device: torch.device, dtype: torch.dtype
) -> tuple[Objects, Tensor, Tensor | None]:
    """The objects, the number of rows without a size, and whether a row is bad (None if that has raised)."""
    check_layout(rows)
    rows = rows.detach()
    present, any_bad = rows[:, 0].float() != PADDING, None
    if can_read(rows):
        check_rows(rows, batch, num_classes)
    else:
        bad = faults(rows, batch, num_classes).any(1)
        present, any_bad = present & ~bad, bad.any().to(device, non_blocking=True)
    rows, present = rows.to(dtype).to(device, non_blocking=True), present.to(device, non_blocking=True)
    valid = present & (rows[:, 4:] > 0).all(1)
    columns = torch.where(valid, rows.T, 0.5)
    image, label = columns[:2].round().long()
    objects = Objects(image, label, columns[2:4], columns[4:], valid)
    return objects.take(needed(valid) if batch else slice(0)), (present & ~valid).sum(), any_bad


def last_claim(slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    """``[slots]``: the index of the last valid claim on each slot, or -1."""
    claims = torch.arange(len(slot), device=slot.device).masked_fill(~valid, -1)
    return slot.new_full((slots,), -1).scatter_reduce(0, slot, claims, "amax")


def is_last_claim(slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    return last_claim(slot, valid, slots)[slot] == torch.arange(len(slot), device=slot.device)


def spread(values: Tensor, slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    """``[slots, ...]``: the valid ``values [T, ...]`` at their slots, which are distinct, and 0 elsewhere."""
    dense = values.new_zeros(slots + 1, *values.shape[1:])
    dense[slot.masked_fill(~valid, slots)] = values
    return dense[:slots]


def one_hot(label: Tensor, num_classes: int, dtype: torch.dtype) -> Tensor:
    return (label[:, None] == torch.arange(num_classes, device=label.device)).to(dtype)
