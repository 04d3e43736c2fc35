"""A head on one geometry, checked once and kept: what a kernel needs besides its tensors."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast import heads
from yolo_fast.geometry import Geometry
from yolo_fast.heads import Head, YOLOv2, YOLOv8

# The kernels number images, and the boxes of one image, in 32 bits, with room to step past the last.
MAX_BATCH = MAX_BOXES = 2**30

head_of = functools.lru_cache(maxsize=256)(heads.from_spec)


class Plan:
    """The native modules keep their own form of the plan in ``packed``."""

    scale = 1.0  # what the reduction multiplies a loss by
    encoded = False  # whether a loss's targets are an encoding rather than rows
    saved = 0  # how many int32 a loss keeps for its backward

    def __init__(self, head: Head, geometry: Geometry, device: torch.device) -> None:
        if geometry.batch > MAX_BATCH or geometry.boxes > MAX_BOXES:
            raise ValueError(
                f"a batch may have {MAX_BATCH} images of {MAX_BOXES} predicted boxes, "
                f"got {geometry.batch} of {geometry.boxes}"
            )
        self.head, self.geometry = head, geometry
        self.packed: bytes | None = None
        self.table_address = 0
        if isinstance(head, YOLOv2) and head.tree is not None:
            self.table_address = _tree_table(head.tree, device.type == "cuda").data_ptr()
        elif isinstance(head, YOLOv8) and head.class_weights is not None:
            self.table_address = _weight_table(head.class_weights, device.type == "cuda").data_ptr()


# Tables are pinned for a GPU, which then copies them without a wait, and never freed, since a CUDA graph
# copies from the same address at every replay.
@functools.cache
def _tree_table(parents: Sequence[int], pinned: bool) -> Tensor:
    """``[C, 5]``: a ``Node`` of csrc/heads/head.h for each class."""
    nodes: list[tuple[int, ...]] = []
    first_group: dict[int, int] = {}
    end = len(parents)
    for parent, run in itertools.groupby(reversed(parents)):
        begin, later = end - len(list(run)), first_group.get(parent, -1)
        first_group[parent] = begin
        nodes += [(parent, begin, end, node, later) for node in reversed(range(begin, end))]
        end = begin
    nodes = [(*group, first_group.get(node, -1), later) for *group, node, later in reversed(nodes)]
    return torch.tensor(nodes, dtype=torch.int32, device="cpu", pin_memory=pinned)


@functools.cache
def _weight_table(weights: Sequence[float], pinned: bool) -> Tensor:
    return torch.tensor(weights, dtype=torch.float32, device="cpu", pin_memory=pinned)
