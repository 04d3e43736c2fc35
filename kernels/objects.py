"""One pass over the target rows: checks them, finds each one's best anchor, and lists it by slot and image.

The lists stand in for sorting the rows and padding each image's to the longest, which would wait for the GPU.
Rows come in any order, so each is pushed on a linked list by an atomic exchange. The order within a list
varies from run to run, but its readers take only maxima, minima and unions, which do not. An object's number
starts from 1; 0 ends a list.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.geometry import Geometry
from yolo_fast.heads import Anchors, Masks
from yolo_fast.kernels.maths import Box, iou
from yolo_fast.kernels.views import BLOCK, LAUNCH, Channels, blocks, read, read_box
from yolo_fast.targets import GREATEST, LEAST, PADDING

CHAINS = tl.constexpr(8)  # an image's objects are dealt to this many lists, which are walked side by side
BAD, DROPPED = tl.constexpr(0), tl.constexpr(1)  # the counts in `status`

_PADDING, _LEAST, _GREATEST = tl.constexpr(PADDING), tl.constexpr(LEAST), tl.constexpr(GREATEST)
_MAX_COUNT = 2**31 - 1024


class ObjectLists(NamedTuple):
    status: Any
    slot_lists: Any  # [N, slots]: the first object on each slot
    image_counts: Any  # [N]
    image_lists: Any  # [N, CHAINS]
    boxes: Any  # [objects, 4]
    links: Any  # [objects, 2 + levels]: its class, the next of its image, the next on its slot on each level


class Grid(NamedTuple):
    """A level's slots, by anchor, row and column."""

    rows: int
    columns: int
    start: int  # among an image's slots


def grids(geometry: Geometry) -> tuple[Grid, ...]:
    found, start = [], 0
    for anchors, rows, columns in geometry.levels:
        found.append(Grid(rows, columns, start))
        start += anchors * rows * columns
    return tuple(found)


def as_floats(sizes: Sequence[Sequence[float]]) -> tuple[tuple[float, float], ...]:
    return tuple((float(width), float(height)) for width, height in sizes)


def allocate(geometry: Geometry, objects: int, device: torch.device) -> ObjectLists:
    """Empty lists, with room for this many objects."""
    batch, slots = geometry.batch, geometry.batch * geometry.boxes
    if max(objects, slots) > _MAX_COUNT:
        raise ValueError(f"Triton takes {_MAX_COUNT} rows and predicted boxes, got {objects} and {slots}")
    # Triton compiles a kernel anew for each alignment of its pointers, so all parts stay on 16 bytes.
    sizes = [-(-size // 4) * 4 for size in (2, slots, batch, batch * CHAINS.value)]
    zeros = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
    status, slot_lists, image_counts, image_lists = zeros.split_with_sizes(sizes)
    boxes = torch.empty((objects + 1, 4), dtype=torch.float32, device=device)
    links = torch.empty((objects + 1, 2 + len(geometry.levels)), dtype=torch.int32, device=device)
    return ObjectLists(status, slot_lists, image_counts, image_lists, boxes, links)


def list_objects(
    rows: torch.Tensor, geometry: Geometry, classes: int, anchors: Anchors, masks: Masks
) -> ObjectLists:
    """File each row under its image, and on every level that has its best anchor by shape."""
    lists = allocate(geometry, len(rows), rows.device)
    height, width = geometry.image_size
    _list_rows[(blocks(len(rows)),)](
        rows, rows.stride(), len(rows), geometry.batch, geometry.boxes, lists, grids(geometry),
        as_floats(anchors), float(width), float(height), classes, masks, **LAUNCH,
    )  # fmt: skip
    return lists


@triton.jit
def cell_of(centre: tl.tensor, cells: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(centre * cells).to(tl.int32), 0), cells - 1)


@triton.jit
def link(lists: ObjectLists, number: tl.tensor, field: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    return lists.links + number.to(tl.int64) * (2 + LEVELS) + field


@triton.jit
def box_of(lists: ObjectLists, number: tl.tensor) -> Box:
    """An empty box for object 0."""
    return read_box(Channels(lists.boxes + number.to(tl.int64) * 4, 1), 0, number > 0)


@triton.jit
def label_of(lists: ObjectLists, number: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    return tl.load(link(lists, number, 0, LEVELS), number > 0, -1)


@triton.jit
def next_in_image(lists: ObjectLists, number: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    return tl.load(link(lists, number, 1, LEVELS), number > 0, 0)


@triton.jit
def next_on_slot(lists: ObjectLists, number: tl.tensor, level: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    return tl.load(link(lists, number, 2 + level, LEVELS), number > 0, 0)


@triton.jit
def winner(
    lists: ObjectLists, first: tl.tensor, level: tl.tensor, LEVELS: tl.constexpr, LAST: tl.constexpr
) -> tl.tensor:
    """The last, or else the first, row on each list; 0 for an empty one."""
    best, number = first, first
    while tl.max(number) > 0:
        best = tl.where((number > 0) & ((number > best) == LAST), number, best)
        number = next_on_slot(lists, number, level, LEVELS)
    return best


@triton.jit
def add_to_image(
    lists: ObjectLists, number: tl.tensor, image: tl.tensor, box: Box, mask: tl.tensor, LEVELS: tl.constexpr
) -> None:
    at = lists.boxes + number.to(tl.int64) * 4
    for i in tl.static_range(4):
        tl.store(at + i, box[i], mask)
    turn = tl.atomic_add(lists.image_counts + image, 1, mask, sem="relaxed")
    chain = image.to(tl.int64) * CHAINS + tl.where(mask, turn, 0) % CHAINS
    following = tl.atomic_xchg(lists.image_lists + chain, number, mask, sem="relaxed")
    tl.store(link(lists, number, 1, LEVELS), following, mask)


@triton.jit
def nan_if_bad(lists: ObjectLists) -> tl.tensor:
    """A factor that is NaN if a row was bad, and otherwise 1."""
    return tl.where(tl.load(lists.status + BAD) > 0, float("nan"), 1.0)


@triton.jit
def _is_index(value: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (value >= 0) & (value < count) & (value == tl.floor(value))


@triton.jit
def _best_anchor(width: tl.tensor, height: tl.tensor, anchors: tl.tuple) -> tl.tensor:
    best, highest = tl.zeros([BLOCK], tl.int32), tl.full([BLOCK], -1.0, tl.float32)
    for i in tl.static_range(len(anchors)):
        shape = Box(0.0, 0.0, tl.cast(anchors[i][0], tl.float32), tl.cast(anchors[i][1], tl.float32))
        overlap = iou(Box(0.0, 0.0, width, height), shape, False)
        best, highest = tl.where(overlap > highest, i, best), tl.maximum(overlap, highest)
    return best


@triton.jit(do_not_specialize=["count", "batch", "slots"])
def _list_rows(
    rows: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    lists: ObjectLists,
    levels: tl.tuple,
    anchors: tl.tuple,
    width: float,
    height: float,
    CLASSES: tl.constexpr,
    MASKS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, place = row < count, Channels(rows + row.to(tl.int64) * strides[0], tl.cast(strides[1], tl.int64))
    image, label, box = read(place, 0, live), read(place, 1, live), read_box(place, 2, live)
    good = live & _is_index(image, batch) & _is_index(label, CLASSES)
    for i in tl.static_range(4):
        good &= (box[i] >= _LEAST) & (box[i] <= _GREATEST)
    tl.atomic_add(
        lists.status + BAD, tl.sum((live & ~good & (image != _PADDING)).to(tl.int32)), sem="relaxed"
    )

    valid, number = good & (box.w > 0) & (box.h > 0), row + 1
    image_index = tl.where(valid, image, 0.0).to(tl.int32)
    tl.store(link(lists, number, 0, len(MASKS)), tl.where(valid, label, 0.0).to(tl.int32), valid)
    add_to_image(lists, number, image_index, box, valid, len(MASKS))

    dropped = (good & ~valid).to(tl.int32)
    best = _best_anchor(box.w * width, box.h * height, anchors)
    for level in tl.static_range(len(MASKS)):
        anchor, grid = tl.full([BLOCK], -1, tl.int32), levels[level]
        for i in tl.static_range(len(MASKS[level])):
            anchor = tl.where(best == MASKS[level][i], i, anchor)
        here = valid & (anchor >= 0)
        slot = (anchor * grid.rows + cell_of(box.y, grid.rows)) * grid.columns + cell_of(box.x, grid.columns)
        following = tl.atomic_xchg(
            lists.slot_lists + image_index * slots + grid.start + slot, number, here, sem="relaxed"
        )
        tl.store(link(lists, number, 2 + level, len(MASKS)), following, here)
        dropped += (here & (following > 0)).to(tl.int32)
    tl.atomic_add(lists.status + DROPPED, tl.sum(dropped), sem="relaxed")
