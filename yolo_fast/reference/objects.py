"""Target rows as objects, and the choice between objects that want one slot.

Shapes stay static: what takes no part is marked as not valid, rather than removed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolo_fast.heads import Head
from yolo_fast.targets import PADDING, check_extra_values, check_layout, check_rows, extra_faults, faults
from yolo_fast.transfers import to_device


class Objects(NamedTuple):
    """The batch's ground truth."""

    image: Tensor  # [T]
    label: Tensor  # [T]
    centre: Tensor  # [2, T], normalised, x before y
    size: Tensor  # [2, T], normalised
    valid: Tensor  # [T]; the other fields hold harmless values where this is False
    row: Tensor  # [T]: its row in the targets
    own: Tensor  # [columns, T]: the head's own columns, which follow the box

    def take(self, index: Tensor | slice) -> "Objects":
        return Objects(*(field[..., index] for field in self))

    def having(self, valid: Tensor) -> "Objects":
        """The same objects, with these valid."""
        return Objects(self.image, self.label, self.centre, self.size, valid, self.row, self.own)

    def scaled(self, factor: Tensor) -> "Objects":
        """With centres and sizes times ``factor [2, 1]``."""
        return Objects(self.image, self.label, self.centre * factor, self.size * factor, *self[4:])


def join(lists: list[Objects]) -> Objects:
    return Objects(*(torch.cat(fields, -1) for fields in zip(*lists, strict=True)))


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values: that would stall a GPU, and break a compiled graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def needed(valid: Tensor) -> Tensor:
    """Indices that cover the valid entries: only those where that is free to find out, else all."""
    return valid.nonzero()[:, 0] if can_read(valid) else torch.arange(len(valid), device=valid.device)


def read_rows(
    rows: Tensor, batch: int, head: Head, device: torch.device, dtype: torch.dtype
) -> tuple[Objects, Tensor, Tensor | None]:
    """The objects, the number of rows without a size, and whether a row is bad (None if that has raised)."""
    check_layout(rows, head)
    checked = can_read(rows)
    if checked:
        check_rows(rows, batch, head)
    rows = to_device("targets", rows.detach(), device)
    present, any_bad = rows[:, 0].float() != PADDING, None
    if not checked:
        bad = faults(rows, batch, head).any(1)
        present, any_bad = present & ~bad, bad.any()
    rows = rows.to(dtype)
    valid = present & (rows[:, 4:6] > 0).all(1)
    columns = torch.where(valid, rows.T, 0.5)
    image, label = columns[:2].round().long()
    number = torch.arange(len(rows), device=device)
    objects = Objects(image, label, columns[2:4], columns[4:6], valid, number, columns[6:])
    return objects.take(needed(valid) if batch else slice(0)), (present & ~valid).sum(), any_bad


def read_extras(
    targets: list[Tensor], head: Head, device: torch.device, any_bad: Tensor | None
) -> tuple[dict[str, list[Tensor]], Tensor | None]:
    """The keyword that takes any extra targets to a head's reference, and ``any_bad`` with their faults."""
    if len(targets) == 1:
        return {}, any_bad
    checked = can_read(targets[0]) and can_read(targets[1])
    if checked:
        check_extra_values(targets, head)
    targets = [to_device("targets", tensor.detach(), device) for tensor in targets]
    bad = None if checked else extra_faults(targets, head)
    if bad is not None:
        any_bad = bad.any() if any_bad is None else bad.any() | any_bad
    return {"targets": targets}, any_bad


def last_on_slot(slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    """``[slots]``: the index of the last valid entry on each slot, or -1."""
    entries = torch.arange(len(slot), device=slot.device).masked_fill(~valid, -1)
    return slot.new_full((slots,), -1).scatter_reduce(0, slot, entries, "amax")


def is_last_on_slot(slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    return last_on_slot(slot, valid, slots)[slot] == torch.arange(len(slot), device=slot.device)


def spread(values: Tensor, slot: Tensor, valid: Tensor, slots: int) -> Tensor:
    """``[slots, ...]``: the valid ``values [T, ...]`` at their slots, which are distinct, and 0 elsewhere."""
    dense = values.new_zeros(slots + 1, *values.shape[1:])
    dense[slot.masked_fill(~valid, slots)] = values
    return dense[:slots]


def one_hot(label: Tensor, num_classes: int, dtype: torch.dtype) -> Tensor:
    return (label[:, None] == torch.arange(num_classes, device=label.device)).to(dtype)


def only(values: Tensor, chosen: Tensor) -> Tensor:
    """``values [..., C]``, with NaN in all but the ``chosen [...]`` one."""
    return values.where(chosen[..., None] == torch.arange(values.shape[-1], device=values.device), torch.nan)
