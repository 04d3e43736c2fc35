"""YOLOv1's loss and encoding. A program takes ``BLOCK`` cells, whatever images they are in.

One kernel fuses the target of each cell, the choice of its responsible box by IoU, and all three squared
errors or their gradients. In PyTorch these are dozens of launches on tensors too small to fill a GPU, so the
time goes to launching. No dense target or mask is built, and backward recomputes rather than stores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.geometry import Geometry, Level
from yolo_fast.heads import YOLOv1
from yolo_fast.kernels.encoding_checks import EMPTY_AT_MOST, highest_of, is_object
from yolo_fast.kernels.maths import Box, divide, iou
from yolo_fast.kernels.objects import ObjectLists, box_of, label_of, list_objects, nan_if_bad, winner
from yolo_fast.kernels.terms import Terms, Upstream, factors, new_sums, store_sums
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

_LINEAR_BELOW = tl.constexpr(1e-3)


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    rows: Any
    columns: Any
    boxes: Any
    classes: Any
    darknet: Any
    rescore: Any
    predicts_sqrt: Any


class _Cells(NamedTuple):
    number: tl.tensor
    live: tl.tensor
    image: tl.tensor
    row: tl.tensor
    column: tl.tensor


class _Parts(NamedTuple):
    """Where a cell's values are. Box j's lie ``j * box_step`` and ``j * confidence_step`` channels on."""

    box: Channels
    confidence: Channels
    classes: Channels
    box_step: Any
    confidence_step: Any


class _Weights(NamedTuple):
    coord: float
    obj: float
    noobj: float
    classes: float


def list_rows(rows: torch.Tensor, head: YOLOv1, geometry: Geometry) -> ObjectLists:
    """A cell is a slot with a single anchor."""
    cells = geometry._replace(levels=(Level(1, *head.grid),))
    return list_objects(rows, cells, head.num_classes, ((1, 1),), ((0,),))


def forward(
    plan: Any,
    pred: list[torch.Tensor],
    targets: list[torch.Tensor],
    seen: torch.Tensor | None,
    saved: torch.Tensor | None,
) -> tuple[torch.Tensor | None, ObjectLists | None]:
    """Each program's sums, and the objects."""
    lists = None if plan.encoded else list_rows(targets[0], plan.head, plan.geometry)
    return _launch(plan.head, pred[0], lists or targets[0]), lists


def backward(
    plan: Any,
    pred: list[torch.Tensor],
    targets: list[torch.Tensor],
    seen: torch.Tensor | None,
    saved: torch.Tensor | None,
    zeros: list[torch.Tensor],
    upstream: Upstream,
) -> None:
    given = targets[0] if plan.encoded else list_rows(targets[0], plan.head, plan.geometry)
    _launch(plan.head, pred[0], given, zeros[0], upstream)


def _launch(
    head: YOLOv1,
    pred: torch.Tensor,
    targets: torch.Tensor | ObjectLists,
    grad: torch.Tensor | None = None,
    upstream: Upstream | None = None,
) -> torch.Tensor | None:
    """Gives the programs' sums or, with ``upstream``, writes into the zeros of ``grad``."""
    cells = len(pred) * head.grid[0] * head.grid[1]
    sums = new_sums(blocks(cells), pred.device) if grad is None else None
    lists, encoded = (targets, None) if isinstance(targets, ObjectLists) else (None, _view(targets, head))
    weights = _Weights(
        *map(float, (head.lambda_coord, head.lambda_obj, head.lambda_noobj, head.lambda_class))
    )
    _v1_loss[(blocks(cells),)](
        _view(pred, head), lists, encoded, cells, weights, _form(head), sums,
        None if grad is None else _view(grad, head), upstream, **LAUNCH,
    )  # fmt: skip
    return sums


def encode(head: YOLOv1, geometry: Geometry, rows: torch.Tensor, zeros: list[torch.Tensor]) -> None:
    lists, encoded = list_rows(rows, head, geometry), zeros[0]
    cells = len(encoded) * head.grid[0] * head.grid[1]
    _v1_encode[(blocks(cells),)](lists, cells, _form(head), _view(encoded, head), **LAUNCH)


def _form(head: YOLOv1) -> _Form:
    flags = (head.layout == "darknet", head.rescore, head.predicts_sqrt)
    return _Form(*map(tl.constexpr, (*head.grid, head.boxes_per_cell, head.num_classes, *flags)))


def _view(tensor: torch.Tensor, head: YOLOv1) -> View:
    if tensor.dim() == 4:
        return channels_last(tensor)
    image, channel = tensor.stride()
    column = 0 if head.layout == "darknet" else (5 * head.boxes_per_cell + head.num_classes) * channel
    return View(tensor, image, head.grid[1] * column, column, channel)


@triton.jit
def _cells(count: tl.tensor, form: _Form) -> _Cells:
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    line = number // form.columns
    return _Cells(number, number < count, line // form.rows, line % form.rows, number % form.columns)


@triton.jit
def _parts(view: View, cells: _Cells, form: _Form) -> _Parts:
    if form.darknet:
        cell, area = cells.row * form.columns + cells.column, tl.cast(form.rows * form.columns, tl.int64)
        box, confidence = (
            area * (form.classes + form.boxes) + cell * form.boxes * 4,
            area * form.classes + cell * form.boxes,
        )
        classes, box_step, confidence_step = cell * form.classes, 4, 1
    else:
        box, confidence, classes, box_step, confidence_step = 0, 4, 5 * form.boxes, 5, 5
    return _Parts(
        locate(view, cells.image, cells.row, cells.column, box),
        locate(view, cells.image, cells.row, cells.column, confidence),
        locate(view, cells.image, cells.row, cells.column, classes),
        box_step,
        confidence_step,
    )


@triton.jit
def _numbered_box(parts: _Parts, number: tl.tensor, mask: tl.tensor) -> Box:
    return read_box(parts.box, number * parts.box_step, mask)


@triton.jit
def _first_object(lists: ObjectLists, cells: _Cells, form: _Form) -> tuple[Box, tl.tensor, tl.tensor]:
    """The box, confidence and class of the first row in each cell. The box is 0 without one."""
    number = winner(lists, tl.load(lists.slot_lists + cells.number, cells.live, 0), 0, 1, False)
    x, y, w, h = box_of(lists, number)
    if form.predicts_sqrt:
        w, h = tl.sqrt_rn(w), tl.sqrt_rn(h)
    x = tl.where(number > 0, x * form.columns - cells.column.to(tl.float32), 0.0)
    y = tl.where(number > 0, y * form.rows - cells.row.to(tl.float32), 0.0)
    return Box(x, y, w, h), (number > 0).to(tl.float32), label_of(lists, number, 1)


@triton.jit
def _checked(confidence: tl.tensor, box: Box, stored: _Parts, cells: _Cells, form: _Form) -> tl.tensor:
    """An encoding's confidences, with NaN where a cell is not one of this head's."""
    highest_class, empty = (
        highest_of(stored.classes, 0, form.classes, cells.live),
        cells.live & (confidence == 0),
    )
    highest = highest_class
    for number in range(form.boxes):
        highest = tl.maximum(
            highest, highest_of(stored.confidence, number * stored.confidence_step, 1, empty)
        )
        highest = tl.maximum(highest, highest_of(stored.box, number * stored.box_step, 4, empty))
    fits = (
        is_object(confidence, box.x, highest_class) & (box.w > 0) & (box.h > 0) & (box.w <= 2) & (box.h <= 2)
    )
    fits &= ((box.x >= 0) | (cells.column == 0)) & ((box.x <= 1) | (cells.column == form.columns - 1))
    fits &= ((box.y >= 0) | (cells.row == 0)) & ((box.y <= 1) | (cells.row == form.rows - 1))
    return tl.where(tl.where(confidence == 0, highest <= EMPTY_AT_MOST, fits), confidence, float("nan"))


@triton.jit
def _in_image_units(box: Box, form: _Form) -> Box:
    w, h = box.w, box.h
    if form.predicts_sqrt:
        w, h = w * w, h * h
    return Box(divide(box.x, form.columns), divide(box.y, form.rows), w, h)


@triton.jit
def _responsible(
    parts: _Parts, true_box: Box, has_object: tl.tensor, form: _Form
) -> tuple[tl.tensor, tl.tensor]:
    """The box of highest IoU, or the nearest if all are 0, and that IoU. The first NaN wins."""
    truth = _in_image_units(true_box, form)
    first, highest = tl.zeros([BLOCK], tl.int32), tl.full([BLOCK], -1.0, tl.float32)
    nearest, least = tl.zeros([BLOCK], tl.int32), tl.full([BLOCK], float("inf"), tl.float32)
    for number in range(form.boxes):
        box = _in_image_units(_numbered_box(parts, number, has_object), form)
        overlap, distance = iou(box, truth, True), tl.zeros([BLOCK], tl.float32)
        for i in tl.static_range(4):
            distance += (box[i] - truth[i]) * (box[i] - truth[i])
        better = ~(overlap <= highest) & (highest == highest)
        first, highest = tl.where(better, number, first), tl.where(better, overlap, highest)
        nearest, least = (
            tl.where(distance < least, number, nearest),
            tl.where(distance < least, distance, least),
        )
    return tl.where(highest == 0, nearest, first), highest


@triton.jit
def _root(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The signed root, which is linear near 0, and its derivative."""
    linear = tl.abs(size) < _LINEAR_BELOW
    root = tl.sqrt_rn(tl.where(linear, _LINEAR_BELOW, tl.abs(size)))
    return tl.div_rn(size, root), tl.where(linear, 1.0, 0.5) / root


@triton.jit
def _box_error(box: Box, true_box: Box, form: _Form) -> tuple[tl.tensor, Box]:
    """The squared error, and its derivatives."""
    x, y = box.x - true_box.x, box.y - true_box.y
    if form.predicts_sqrt:
        w, h, w_derivative, h_derivative = box.w - true_box.w, box.h - true_box.h, 1.0, 1.0
    else:
        w, w_derivative = _root(box.w)
        h, h_derivative = _root(box.h)
        w, h = w - _root(true_box.w)[0], h - _root(true_box.h)[0]
    return x * x + y * y + w * w + h * h, Box(2 * x, 2 * y, 2 * w * w_derivative, 2 * h * h_derivative)


@triton.jit(do_not_specialize=["count"])
def _v1_loss(
    pred: View,
    lists: ObjectLists | None,
    encoded: View | None,
    count: tl.tensor,
    weights: _Weights,
    form: _Form,
    sums: tl.tensor,
    grad: View | None,
    upstream: Upstream | None,
) -> None:
    cells = _cells(count, form)
    parts = _parts(pred, cells, form)
    if grad is not None:
        out, factor = _parts(grad, cells, form), factors(upstream, lists)
    if encoded is None:
        true_box, true_confidence, label = _first_object(lists, cells, form)
    else:
        stored = _parts(encoded, cells, form)
        true_confidence = read(stored.confidence, 0, cells.live)
        true_box = _numbered_box(stored, 0, true_confidence != 0)
        true_confidence = _checked(true_confidence, true_box, stored, cells, form)
    has_object = true_confidence != 0

    chosen, overlap = _responsible(parts, true_box, has_object, form)
    box_error, derivatives = _box_error(_numbered_box(parts, chosen, has_object), true_box, form)
    if grad is not None:
        for i in tl.static_range(4):
            write(out.box, chosen * out.box_step + i, weights.coord * derivatives[i] * factor.box, has_object)
    if form.rescore:
        true_confidence *= overlap

    confidence_error = tl.zeros([BLOCK], tl.float32)
    for number in range(form.boxes):
        responsible = has_object & (chosen == number)
        error = read(parts.confidence, number * parts.confidence_step, cells.live)
        error -= tl.where(responsible, true_confidence, 0.0)
        weighted = tl.where(responsible, weights.obj, weights.noobj) * error
        confidence_error += weighted * error
        if grad is not None:
            write(out.confidence, number * out.confidence_step, 2 * weighted * factor.objectness, cells.live)

    class_error = tl.zeros([CHUNK, BLOCK], tl.float32)
    for start in range(0, form.classes, CHUNK):
        channel = start + tl.arange(0, CHUNK)[:, None]
        used = has_object & (channel < form.classes)
        if encoded is None:
            errors = read(parts.classes, channel, used) - (channel == label).to(tl.float32)
        else:
            errors = read(parts.classes, channel, used) - read(stored.classes, channel, used)
        class_error += errors * errors
        if grad is not None:
            write(out.classes, channel, 2 * weights.classes * errors * factor.classes, used)

    if sums is not None:
        store_sums(sums, Terms(weights.coord * box_error, confidence_error, weights.classes * class_error))


@triton.jit(do_not_specialize=["count"])
def _v1_encode(lists: ObjectLists, count: tl.tensor, form: _Form, encoded: View) -> None:
    cells = _cells(count, form)
    out, factor = _parts(encoded, cells, form), nan_if_bad(lists)
    box, confidence, label = _first_object(lists, cells, form)
    for number in range(form.boxes):
        present = tl.where(number == 0, confidence, 0.0) * factor
        mask = cells.live & (present != 0)
        write(out.confidence, number * out.confidence_step, present, mask)
        for i in tl.static_range(4):
            write(out.box, number * out.box_step + i, box[i] * present, mask)
    for start in range(0, form.classes, CHUNK):
        channel = start + tl.arange(0, CHUNK)[:, None]
        labels = (channel == label).to(tl.float32) * factor
        write(out.classes, channel, labels, cells.live & (channel < form.classes) & (labels != 0))
