"""The target of each slot (predicted box) of YOLOv2 and v3, from rows or from an encoding, and the encoding.

Targets are computed in registers where the loss needs them, which saves writing and reading a dense tensor as
large as the prediction. A program takes ``BLOCK`` slots of one level of an image, and a launch all levels.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.geometry import Geometry
from yolo_fast.heads import Masks, YOLOv2, YOLOv3
from yolo_fast.kernels.encoding_checks import EMPTY_AT_MOST, highest_of, is_object
from yolo_fast.kernels.maths import Box, divide, size_factor
from yolo_fast.kernels.objects import (
    Grid,
    ObjectLists,
    add_to_image,
    allocate,
    as_floats,
    box_of,
    grids,
    label_of,
    list_objects,
    nan_if_bad,
    next_on_slot,
    winner,
)
from yolo_fast.kernels.views import (
    BLOCK,
    CHUNK,
    LAUNCH,
    Channels,
    blocks,
    channels_last,
    locate,
    pick,
    pick_view,
    read,
    read_box,
    write,
)


class Form(NamedTuple):
    """What a kernel is compiled for."""

    classes: Any
    levels: Any
    region: Any  # YOLOv2
    softmax: Any
    rescore: Any
    truth: Any  # boxes above a truth threshold are positives


class Layout(NamedTuple):
    """One image's slots, and its programs."""

    grids: tuple[Grid, ...]
    first_programs: tuple[int, ...]  # by level
    programs: int
    slots: int
    anchors: tuple[tuple[float, float], ...]
    width: float
    height: float


class Slots(NamedTuple):
    index: tl.tensor  # in the batch
    live: tl.tensor
    image: tl.tensor
    level: tl.tensor
    anchor: tl.tensor
    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    anchor_w: tl.tensor
    anchor_h: tl.tensor


class Target(NamedTuple):
    """What each slot should predict. It holds an object if its objectness is not 0."""

    objectness: tl.tensor
    code: Box  # x*, y*, w*, h*
    box: Box  # normalised


class LabelSources(NamedTuple):
    """Whose classes a slot takes: one object's and, unless they are a softmax, those of a list."""

    single: tl.tensor
    first: tl.tensor


@functools.lru_cache(maxsize=256)
def describe(head: YOLOv2 | YOLOv3, geometry: Geometry) -> tuple[Layout, Form, Masks]:
    """The last arguments of every kernel here."""
    if isinstance(head, YOLOv2):
        flags = (True, head.softmax, head.rescore, False)
    else:
        flags = (False, False, False, head.truth_threshold < 1)
    form = Form(*map(tl.constexpr, (head.num_classes, len(head.strides), *flags)))
    *firsts, programs = itertools.accumulate(
        (blocks(math.prod(level)) for level in geometry.levels), initial=0
    )
    height, width = map(float, geometry.image_size)
    layout = Layout(
        grids(geometry), tuple(firsts), programs, geometry.boxes, as_floats(head.anchors), width, height
    )
    return layout, form, head.masks


def list_rows(rows: torch.Tensor, head: YOLOv2 | YOLOv3, geometry: Geometry) -> ObjectLists:
    return list_objects(rows, geometry, head.num_classes, head.anchors, head.masks)


def list_encoded(encoded: list[torch.Tensor], head: YOLOv2 | YOLOv3, geometry: Geometry) -> ObjectLists:
    """File the boxes of an encoding under their images, for the ignore mask."""
    lists = allocate(geometry, geometry.batch * geometry.boxes, encoded[0].device)
    layout, form, masks = describe(head, geometry)
    views = tuple(map(channels_last, encoded))
    _list_encoded[(geometry.batch * layout.programs,)](views, lists, layout, form, masks, **LAUNCH)
    return lists


def encode(
    head: YOLOv2 | YOLOv3, geometry: Geometry, rows: torch.Tensor, encoded: list[torch.Tensor]
) -> None:
    """Writes into zeros."""
    lists = list_rows(rows, head, geometry)
    layout, form, masks = describe(head, geometry)
    views = tuple(map(channels_last, encoded))
    _darknet_encode[(geometry.batch * layout.programs,)](views, lists, layout, form, masks, **LAUNCH)


@triton.jit
def own_slots(layout: Layout, MASKS: tl.constexpr) -> Slots:
    image, program = tl.program_id(0) // layout.programs, tl.program_id(0) % layout.programs
    level, first = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for i in tl.static_range(1, len(MASKS)):
        reached = program >= layout.first_programs[i]
        level, first = tl.where(reached, i, level), tl.where(reached, layout.first_programs[i], first)
    rows, columns = pick(layout.grids, level, 0), pick(layout.grids, level, 1)
    slot = (program - first) * BLOCK + tl.arange(0, BLOCK)
    line = slot // columns
    anchor = line // rows

    live = tl.zeros([BLOCK], tl.int1)
    w, h = tl.full([BLOCK], 1.0, tl.float32), tl.full([BLOCK], 1.0, tl.float32)
    for i in tl.static_range(len(MASKS)):
        for j in tl.static_range(len(MASKS[i])):
            here, size = (level == i) & (anchor == j), layout.anchors[MASKS[i][j]]
            live, w, h = live | here, tl.where(here, size[0], w), tl.where(here, size[1], h)
    index = image.to(tl.int64) * layout.slots + pick(layout.grids, level, 2) + slot
    return Slots(index, live, image, level, anchor, line % rows, slot % columns, rows, columns, w, h)


@triton.jit
def channels(views: tl.tuple, slots: Slots, form: Form) -> Channels:
    """Each slot's x, y, w, h, objectness and classes."""
    view = pick_view(views, slots.level)
    return locate(view, slots.image, slots.row, slots.column, slots.anchor * (5 + form.classes))


@triton.jit
def decode(code: Box, slots: Slots, layout: Layout) -> Box:
    return Box(
        divide(slots.column + code.x, slots.columns),
        divide(slots.row + code.y, slots.rows),
        divide(slots.anchor_w * size_factor(code.w), layout.width),
        divide(slots.anchor_h * size_factor(code.h), layout.height),
    )


@triton.jit
def stored_target(stored: Channels, slots: Slots, layout: Layout) -> Target:
    objectness = read(stored, 4, slots.live)
    code = read_box(stored, 0, objectness != 0)
    return Target(objectness, code, decode(code, slots, layout))


@triton.jit
def checked(target: Target, stored: Channels, slots: Slots, form: Form) -> Target:
    """An encoding's target, with an objectness of NaN where a slot is not one of this head's."""
    taken, x, y = target.objectness != 0, target.code.x, target.code.y
    empty = slots.live & ~taken
    misplaced = tl.maximum(read(stored, form.classes, empty), read(stored, form.classes + 4, empty))
    fits = is_object(target.objectness, x, highest_of(stored, 5, form.classes, taken))
    fits = tl.where(taken, fits & (x >= 0) & (y >= 0) & (x <= 1) & (y <= 1), misplaced <= EMPTY_AT_MOST)
    return Target(tl.where(fits, target.objectness, float("nan")), target.code, target.box)


@triton.jit
def _offset(centre: tl.tensor, cells: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(centre * cells - cell, 0.0), 1.0)


@triton.jit
def matched_target(
    lists: ObjectLists, matched: tl.tensor, slots: Slots, layout: Layout, form: Form
) -> tuple[Target, LabelSources]:
    """The last row on a slot sets its box; failing that, the object ``matched`` by IoU, if not 0."""
    first = tl.load(lists.slot_lists + slots.index, slots.live, 0)
    last = winner(lists, first, slots.level, form.levels, True)
    number = tl.where(last > 0, last, matched)
    box, taken = box_of(lists, number), number > 0
    code = Box(
        _offset(box.x, slots.columns, slots.column),
        _offset(box.y, slots.rows, slots.row),
        tl.log(tl.where(taken, tl.div_rn(box.w * layout.width, slots.anchor_w), 1.0)),
        tl.log(tl.where(taken, tl.div_rn(box.h * layout.height, slots.anchor_h), 1.0)),
    )
    return Target(taken.to(tl.float32), code, box), LabelSources(tl.where(matched > 0, matched, last), first)


@triton.jit
def matched_labels(
    lists: ObjectLists, sources: LabelSources, label: tl.tensor, slots: Slots, form: Form
) -> tl.tensor:
    """``[CHUNK, BLOCK]``: 1 where a slot has the class in ``label [CHUNK, 1]``."""
    found = label == label_of(lists, sources.single, form.levels)
    if not form.softmax:
        number = sources.first
        while tl.max(number) > 0:
            found |= label == label_of(lists, number, form.levels)
            number = next_on_slot(lists, number, slots.level, form.levels)
    return found.to(tl.float32)


@triton.jit
def _list_encoded(
    encoded: tl.tuple, lists: ObjectLists, layout: Layout, form: Form, MASKS: tl.constexpr
) -> None:
    slots = own_slots(layout, MASKS)
    target = stored_target(channels(encoded, slots, form), slots, layout)
    image, number = tl.broadcast_to(slots.image, [BLOCK]), (slots.index + 1).to(tl.int32)
    add_to_image(lists, number, image, target.box, target.objectness != 0, form.levels)


@triton.jit
def _darknet_encode(
    encoded: tl.tuple, lists: ObjectLists, layout: Layout, form: Form, MASKS: tl.constexpr
) -> None:
    slots = own_slots(layout, MASKS)
    out, factor = channels(encoded, slots, form), nan_if_bad(lists)
    target, sources = matched_target(lists, tl.zeros([BLOCK], tl.int32), slots, layout, form)
    filled = slots.live & (target.objectness * factor != 0)  # after a bad row, all are NaN
    if tl.max(filled.to(tl.int32)) > 0:
        for i in tl.static_range(4):
            write(out, i, target.code[i] * factor, filled)
        write(out, 4, target.objectness * factor, filled)
        for start in range(0, form.classes, CHUNK):
            label = start + tl.arange(0, CHUNK)[:, None]
            labels = matched_labels(lists, sources, label, slots, form) * factor
            write(out, 5 + label, labels, filled & (label < form.classes) & (labels != 0))
