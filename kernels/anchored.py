"""What YOLOv2 and v3 ask of each slot, from rows or from an encoding, and the encoding itself.

A program takes ``BLOCK`` slots of one level of one image.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv2, YOLOv3
from yolo_fast.kernels.claims import (
    Claims,
    add_to_image,
    allocate,
    as_floats,
    box_of,
    claim,
    grids,
    label_of,
    next_on_slot,
    spoil,
    winner,
)
from yolo_fast.kernels.maths import Box, divide, size_factor
from yolo_fast.kernels.views import (
    BLOCK,
    CHUNK,
    LAUNCH,
    Channels,
    View,
    blocks,
    channels_last,
    locate,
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


class Layer(NamedTuple):
    level: int
    rows: int
    columns: int
    start: int  # among an image's slots
    image_slots: int
    programs: int  # for each image
    anchors: tuple[tuple[float, float], ...]
    width: float  # of the image
    height: float


class Slots(NamedTuple):
    index: tl.tensor  # in the batch
    live: tl.tensor
    image: tl.tensor
    anchor: tl.tensor
    row: tl.tensor
    column: tl.tensor
    anchor_w: tl.tensor
    anchor_h: tl.tensor


class Target(NamedTuple):
    """What each slot should predict. It holds an object if its objectness is not 0."""

    objectness: tl.tensor
    code: Box  # x*, y*, w*, h*
    box: Box  # normalised


class Claimants(NamedTuple):
    """Whose classes a slot takes: one object's and, unless they are a softmax, those of a list."""

    single: tl.tensor
    first: tl.tensor


def form(head: YOLOv2 | YOLOv3) -> Form:
    if isinstance(head, YOLOv2):
        flags = (True, head.softmax, head.rescore, False)
    else:
        flags = (False, False, False, head.truth_threshold < 1)
    return Form(*map(tl.constexpr, (head.num_classes, len(head.strides), *flags)))


def layers(head: YOLOv2 | YOLOv3, geometry: Geometry) -> list[Layer]:
    height, width = map(float, geometry.image_size)
    found = []
    for level, (grid, mask) in enumerate(zip(grids(geometry), head.masks, strict=True)):
        programs, anchors = (
            blocks(len(mask) * grid.rows * grid.columns),
            as_floats([head.anchors[i] for i in mask]),
        )
        found.append(Layer(level, *grid, geometry.boxes, programs, anchors, width, height))
    return found


def claim_rows(rows: torch.Tensor, head: YOLOv2 | YOLOv3, geometry: Geometry) -> Claims:
    return claim(rows, geometry, head.num_classes, head.anchors, head.masks)


def list_encoded(encoded: list[torch.Tensor], head: YOLOv2 | YOLOv3, geometry: Geometry) -> Claims:
    """File the boxes of an encoding under their images, for the ignore mask."""
    claims = allocate(geometry, geometry.batch * geometry.boxes, encoded[0].device)
    for tensor, layer in zip(encoded, layers(head, geometry), strict=True):
        _list_encoded[(geometry.batch * layer.programs,)](
            channels_last(tensor), claims, layer, form(head), **LAUNCH
        )
    return claims


def encode(head: YOLOv2 | YOLOv3, geometry: Geometry, claims: Claims, encoded: list[torch.Tensor]) -> None:
    for tensor, layer in zip(encoded, layers(head, geometry), strict=True):
        _anchored_encode[(geometry.batch * layer.programs,)](
            claims, layer, form(head), channels_last(tensor), **LAUNCH
        )


@triton.jit
def own_slots(layer: Layer) -> Slots:
    image = tl.program_id(0) // layer.programs
    slot = tl.program_id(0) % layer.programs * BLOCK + tl.arange(0, BLOCK)
    line = slot // layer.columns
    anchor = line // layer.rows
    w, h = tl.full([BLOCK], 1.0, tl.float32), tl.full([BLOCK], 1.0, tl.float32)
    for i in tl.static_range(len(layer.anchors)):
        w, h = tl.where(anchor == i, layer.anchors[i][0], w), tl.where(anchor == i, layer.anchors[i][1], h)
    index = image.to(tl.int64) * layer.image_slots + layer.start + slot
    return Slots(
        index, anchor < len(layer.anchors), image, anchor, line % layer.rows, slot % layer.columns, w, h
    )


@triton.jit
def channels(view: View, slots: Slots, form: Form) -> Channels:
    """Each slot's x, y, w, h, objectness and classes."""
    return locate(view, slots.image, slots.row, slots.column, slots.anchor * (5 + form.classes))


@triton.jit
def decode(code: Box, slots: Slots, layer: Layer) -> Box:
    return Box(
        divide(slots.column + code.x, layer.columns),
        divide(slots.row + code.y, layer.rows),
        divide(slots.anchor_w * size_factor(code.w), layer.width),
        divide(slots.anchor_h * size_factor(code.h), layer.height),
    )


@triton.jit
def stored_target(stored: Channels, slots: Slots, layer: Layer) -> Target:
    objectness = read(stored, 4, slots.live)
    code = read_box(stored, 0, objectness != 0)
    return Target(objectness, code, decode(code, slots, layer))


@triton.jit
def _offset(centre: tl.tensor, cells: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(centre * cells - cell, 0.0), 1.0)


@triton.jit
def claimed_target(
    claims: Claims, matched: tl.tensor, slots: Slots, layer: Layer, form: Form
) -> tuple[Target, Claimants]:
    """The last row that claims a slot sets its box; failing that, the object ``matched`` by IoU, if not 0."""
    first = tl.load(claims.slot_lists + slots.index, slots.live, 0)
    last = winner(claims, first, layer.level, form.levels, True)
    number = tl.where(last > 0, last, matched)
    box, taken = box_of(claims, number), number > 0
    code = Box(
        _offset(box.x, layer.columns, slots.column),
        _offset(box.y, layer.rows, slots.row),
        tl.log(tl.where(taken, tl.div_rn(box.w * layer.width, slots.anchor_w), 1.0)),
        tl.log(tl.where(taken, tl.div_rn(box.h * layer.height, slots.anchor_h), 1.0)),
    )
    return Target(taken.to(tl.float32), code, box), Claimants(tl.where(matched > 0, matched, last), first)


@triton.jit
def claimed_labels(
    claims: Claims, claimants: Claimants, label: tl.tensor, layer: Layer, form: Form
) -> tl.tensor:
    """``[CHUNK, BLOCK]``: 1 where a slot has the class in ``label [CHUNK, 1]``."""
    found = label == label_of(claims, claimants.single, form.levels)
    if not form.softmax:
        number = claimants.first
        while tl.max(number) > 0:
            found |= label == label_of(claims, number, form.levels)
            number = next_on_slot(claims, number, layer.level, form.levels)
    return found.to(tl.float32)


@triton.jit
def _list_encoded(encoded: View, claims: Claims, layer: Layer, form: Form) -> None:
    slots = own_slots(layer)
    target = stored_target(channels(encoded, slots, form), slots, layer)
    image, number = tl.broadcast_to(slots.image, [BLOCK]), (slots.index + 1).to(tl.int32)
    add_to_image(claims, number, image, target.box, target.objectness != 0, form.levels)


@triton.jit
def _anchored_encode(claims: Claims, layer: Layer, form: Form, encoded: View) -> None:
    slots = own_slots(layer)
    out, factor = channels(encoded, slots, form), spoil(claims)
    target, claimants = claimed_target(claims, tl.zeros([BLOCK], tl.int32), slots, layer, form)
    for i in tl.static_range(4):
        write(out, i, target.code[i] * factor, slots.live)
    write(out, 4, target.objectness * factor, slots.live)
    for start in range(0, form.classes, CHUNK):
        label = start + tl.arange(0, CHUNK)[:, None]
        labels = claimed_labels(claims, claimants, label, layer, form)
        write(out, 5 + label, labels * factor, slots.live & (label < form.classes))
