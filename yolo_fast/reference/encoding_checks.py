"""What tells a dense target from one of the right shape but another layout or unit.

The rules let through an encoding whose objectness or classes have been softened, and are cheap enough for the
kernels to apply as they read it. Each is a mask of the cells that break it, under what it expects.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from yolo_fast.heads import Head

EMPTY_AT_MOST = 0.5  # above smoothed labels, and below the 1 of a misplaced objectness or class


class Faults(NamedTuple):
    """Of one tensor of an encoding."""

    place: str  # names the dimensions of the masks
    layout: str  # what should be at each place
    broken: dict[str, Tensor]


def object_faults(objectness: Tensor, x: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """The rules of every head, for ``objectness [...]``, the offset ``x [...]`` and ``classes [..., C]``."""
    has_object, highest = objectness != 0, classes.amax(-1)
    return {
        "the objectness must be from 0 to 1": ~((objectness >= 0) & (objectness <= 1)),
        "the objectness must follow the box, not lead it": has_object & (objectness < 1) & (x == 1),
        "an object's classes must be one-hot": has_object
        & ~((highest > 0) & (highest <= 1) & (classes.amin(-1) >= 0)),
    }


def raise_first(faults: Sequence[Faults], head: Head) -> None:
    """Raise a ``ValueError`` that names a cell that breaks a rule, if there is one."""
    for place, layout, broken in faults:
        for expected, cells in broken.items():
            if cells.any():
                raise ValueError(
                    f"targets are not this {head.kind}'s encoding: at ({place}) = "
                    f"{tuple(cells.nonzero()[0].tolist())}, {expected}. The layout is {layout}. "
                    f"Give yolo_loss {head.row_layout} instead, or what encode_targets makes of them"
                )
