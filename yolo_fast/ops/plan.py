"""A head on one geometry, checked once and kept: what a kernel needs besides its tensors."""

import functools

import torch

from yolo_fast import heads
from yolo_fast.geometry import Geometry
from yolo_fast.heads import Head
from yolo_fast.ops.forecast import Forecast
from yolo_fast.transfers import PinnedTable

# The kernels number images, and the boxes of one image, in 32 bits, with room to step past the last.
MAX_BATCH = MAX_BOXES = 2**30

head_of = functools.lru_cache(maxsize=256)(heads.from_spec)


class Plan:
    """The native modules keep their own form of the plan in ``packed``."""

    scale = 1.0  # what the reduction multiplies a loss by
    encoded = False  # whether a loss's targets are an encoding rather than rows
    saved = 0  # how many int32 a loss keeps for its backward
    terms = 0  # how many terms a loss has
    pinned: PinnedTable | None = None  # on a GPU, the head's table: hold() it before each kernel

    def __init__(self, head: Head, geometry: Geometry, device: torch.device) -> None:
        if geometry.batch > MAX_BATCH or geometry.boxes > MAX_BOXES:
            raise ValueError(
                f"a batch may have {MAX_BATCH} images of {MAX_BOXES} predicted boxes, "
                f"got {geometry.batch} of {geometry.boxes}"
            )
        self.head, self.geometry = head, geometry
        self.packed: object = None
        self.forecast = Forecast()
        self.table = head.kernel_table()
        if self.table is not None and device.type == "cuda":
            self.pinned = PinnedTable(self.table, device)
            self.table = self.pinned.values
        self.table_address = 0 if self.table is None else self.table.data_ptr()
