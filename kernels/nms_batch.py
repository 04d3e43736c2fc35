"""``multiclass_nms`` for a whole batch, in two launches and without a wait.

The first fuses the score threshold, the choice of a box's class and the class filter, so the scores,
most of the input, are read once. The second, one program per image, fuses sorting and suppression: it sorts a
shortlist at a time and stops at ``max_detections``, so most candidates are never sorted or compared.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo_fast.detections import Detections
from yolo_fast.kernels.nms_tile import (
    HIGHEST_KEY,
    LAUNCH,
    STEP,
    TILE,
    Boxes,
    Strided,
    as_row,
    greedy_in_tile,
    load_boxes,
    load_float,
    make_key,
    number_of,
    place_among,
    round_iou_threshold,
    spared,
    suppression_mask,
)

_SHORTLIST = tl.constexpr(1024)  # the most candidates that are sorted at once
_COUNTER_SPACING = tl.constexpr(32)  # atomics on one cache line would queue behind each other
_FILTER_ELEMENTS = 2048


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    options: tuple[float, float, bool, bool, Tensor | None, str, float, float],
    found: Detections,
) -> None:
    score_threshold, iou_threshold, multi_label, class_agnostic, allowed = options[
        :5
    ]  # the overlap is always the IoU
    (batch, count, classes), limit = scores.shape, found.scores.shape[1]
    if batch == 0:
        return
    capacity = count * (classes if multi_label else 1)
    keys = scores.new_empty((batch, 2 * _SHORTLIST.value + capacity), dtype=torch.int64)
    counters = scores.new_zeros(batch * _COUNTER_SPACING.value, dtype=torch.int32)
    width = min(32, triton.next_power_of_2(classes))
    height = min(512, _FILTER_ELEMENTS // width)
    if count > 0:
        _filter[(batch * triton.cdiv(count, height),)](
            Strided(scores, *scores.stride()),
            count,
            classes,
            torch.tensor(float(score_threshold), dtype=torch.float64, device="cpu").float().item(),
            allowed,
            keys[:, 2 * _SHORTLIST.value :],
            keys.stride(0),
            counters,
            MULTI_LABEL=bool(multi_label),
            HEIGHT=height,
            WIDTH=width,
            **LAUNCH,
        )
    _suppress_image[(batch,)](
        Strided(boxes, *boxes.stride()),
        Strided(scores, *scores.stride()),
        classes,
        keys,
        keys.stride(0),
        counters,
        round_iou_threshold(iou_threshold),
        0 if class_agnostic else -1,
        limit,
        found,
        **LAUNCH,
    )


@triton.jit
def _append(
    passing: tl.tensor,
    score: tl.tensor,
    box: tl.tensor,
    label: tl.tensor,
    classes: tl.tensor,
    keys_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    allowed_ptr: tl.tensor,
) -> None:
    """Add the passing candidates of a ``[boxes, classes]`` tile to the image's keys, in no fixed order."""
    if allowed_ptr is not None:
        label = tl.broadcast_to(label, passing.shape)
        passing &= ((tl.load(allowed_ptr + label // 64, passing, other=0) >> (label % 64)) & 1) != 0
    total = tl.sum(passing.to(tl.int32))
    if total > 0:
        start = tl.atomic_add(counter_ptr, total, sem="relaxed")
        chosen = tl.ravel(passing.to(tl.int32)) != 0  # Triton 3.6 cannot compile a scan of a [boxes, 1] tile
        tl.store(
            keys_ptr + start + place_among(chosen), tl.ravel(make_key(score, box * classes + label)), chosen
        )


@triton.jit
def _filter(
    scores: Strided,
    count: tl.tensor,
    classes: tl.tensor,
    threshold: tl.tensor,
    allowed_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    keys_stride: tl.tensor,
    counters_ptr: tl.tensor,
    MULTI_LABEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    per_image = (count - 1) // HEIGHT + 1
    image = program // per_image
    box = (program % per_image * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    rows_ptr = scores.start + image * scores.image + box * scores.box
    keys_ptr += image * keys_stride
    counters_ptr += image * _COUNTER_SPACING

    best = tl.full([HEIGHT, WIDTH], -float("inf"), tl.float32)
    best_label = tl.zeros([HEIGHT, WIDTH], tl.int32)
    step = program * 0
    while step * WIDTH < classes:
        label = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        inside = (box < count) & (label < classes)
        score = load_float(rows_ptr + label * scores.channel, inside)
        if MULTI_LABEL:
            _append(
                inside & (score > threshold), score, box, label, classes, keys_ptr, counters_ptr, allowed_ptr
            )
        else:
            better = inside & (score > best)
            best = tl.where(better, score, best)
            best_label = tl.where(better, label.to(tl.int32), best_label)
        step += 1
    if not MULTI_LABEL:
        top = tl.max(best, 1)[:, None]
        first = tl.min(tl.where(best == top, best_label, 0x7FFFFFFF), 1)[:, None]
        _append(top > threshold, top, box, first, classes, keys_ptr, counters_ptr, allowed_ptr)


@triton.jit
def _load_waiting(keys_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, done: tl.tensor) -> tl.tensor:
    """A block of an image's keys, with ``HIGHEST_KEY`` past the end and for those up to ``done``."""
    at = first + tl.arange(0, _SHORTLIST)
    keys = tl.load(keys_ptr + at, at < count, other=HIGHEST_KEY)
    return tl.where(keys > done, keys, HIGHEST_KEY)


@triton.jit
def _find_cut(keys_ptr: tl.tensor, count: tl.tensor, done: tl.tensor) -> tl.tensor:
    """A key up to which the waiting ones, which overfill a shortlist, fill half of it or more."""
    low, high, first = count * 0 + HIGHEST_KEY, done, count * 0
    while first < count:
        keys = _load_waiting(keys_ptr, first, count, done)
        low = tl.minimum(low, tl.min(keys))
        high = tl.maximum(high, tl.max(tl.where(keys < HIGHEST_KEY, keys, done)))
        first += _SHORTLIST

    taken = tl.full([], 0, tl.int32)
    while taken < _SHORTLIST // 2:
        step = (high >> 3) - (low >> 3) + 1
        pivots = low + step * tl.arange(0, 8)
        tally = tl.zeros([8, _SHORTLIST], tl.int32)
        first = count * 0
        while first < count:
            tally += (_load_waiting(keys_ptr, first, count, done)[None, :] <= pivots[:, None]).to(tl.int32)
            first += _SHORTLIST
        counts = tl.sum(tally, 1)
        taken = tl.max(tl.where(counts <= _SHORTLIST, counts, 0))
        low = tl.max(tl.where(counts <= _SHORTLIST, pivots, low))
        high = tl.minimum(high, low + step)
    return low


@triton.jit
def _shortlist(
    keys_ptr: tl.tensor,
    count: tl.tensor,
    done: tl.tensor,
    cut: tl.tensor,
    picked_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
) -> tl.tensor:
    """Sort the keys after ``done`` and up to ``cut``, by counting the smaller ones. Gives their number."""
    size, first = count * 0, count * 0
    while first < count:
        keys = _load_waiting(keys_ptr, first, count, done)
        wanted = keys <= cut
        tl.store(picked_ptr + size + tl.cumsum(wanted.to(tl.int32), 0) - 1, keys, wanted)
        size += tl.sum(wanted.to(tl.int32))
        first += _SHORTLIST
    tl.debug_barrier()

    own = _load_waiting(picked_ptr, 0, size, done)
    rank = tl.zeros([_SHORTLIST], tl.int32)
    first = count * 0
    while first < size:
        at = first + tl.arange(0, 4)
        others = tl.load(picked_ptr + at, at < size, other=HIGHEST_KEY)
        rank += tl.sum((others[:, None] < own[None, :]).to(tl.int32), 0)
        first += 4
    tl.store(sorted_ptr + rank, own, own < HIGHEST_KEY)
    tl.debug_barrier()
    return size


@triton.jit
def _store_detections(
    found: Detections,
    at: tl.tensor,
    mask: tl.tensor,
    box: Boxes,
    score: tl.tensor,
    label: tl.tensor,
    index: tl.tensor,
) -> None:
    for corner in tl.static_range(4):
        tl.store(found.boxes + 4 * at + corner, box[corner], mask)
    tl.store(found.scores + at, score, mask)
    tl.store(found.labels + at, label, mask)
    tl.store(found.indices + at, index, mask)


@triton.jit(do_not_specialize=["classes", "keys_stride", "group_mask", "limit"])
def _suppress_image(
    boxes: Strided,
    scores: Strided,
    classes: tl.tensor,
    scratch_ptr: tl.tensor,
    keys_stride: tl.tensor,
    counters_ptr: tl.tensor,
    threshold: tl.tensor,
    group_mask: tl.tensor,  # a label's group is label & group_mask
    limit: tl.tensor,
    found: Detections,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    picked_ptr = scratch_ptr + image * keys_stride
    sorted_ptr, keys_ptr = picked_ptr + _SHORTLIST, picked_ptr + 2 * _SHORTLIST
    count = tl.load(counters_ptr + image * _COUNTER_SPACING).to(tl.int64)
    lane, start = tl.arange(0, TILE), image * limit

    waiting, done, kept = count, count * 0 - HIGHEST_KEY, count * 0
    while (waiting > 0) & (kept < limit):
        cut = count * 0 + (HIGHEST_KEY - 1)
        if waiting > _SHORTLIST:
            cut = _find_cut(keys_ptr, count, done)
        size = _shortlist(keys_ptr, count, done, cut, picked_ptr, sorted_ptr)
        waiting -= size
        done = cut

        first = count * 0
        while (first < size) & (kept < limit):
            alive = first + lane < size
            number = number_of(tl.load(sorted_ptr + first + lane, alive, other=0))
            index, label = (number // classes).to(tl.int64), number % classes
            x1_ptr = boxes.start + image * boxes.image + index * boxes.box
            own = load_boxes(x1_ptr, boxes.channel, label & group_mask, alive)
            row = as_row(own)
            earlier = count * 0
            while earlier < kept:
                at = start + earlier + tl.arange(0, STEP)
                known = at < start + kept
                group = tl.load(found.labels + at, known, other=0).to(tl.int32) & group_mask
                alive &= spared(load_boxes(found.boxes + 4 * at, 1, group, known), row, threshold)
                earlier += STEP

            is_kept = greedy_in_tile(suppression_mask(own, alive, threshold), alive)
            place = place_among(is_kept)
            is_kept &= kept + place < limit
            score_ptr = (
                scores.start + image * scores.image + index * scores.box + label.to(tl.int64) * scores.channel
            )
            score = load_float(score_ptr, is_kept)
            _store_detections(found, start + kept + place, is_kept, own, score, label, index)
            kept += tl.sum(is_kept.to(tl.int32))
            first += TILE
            tl.debug_barrier()  # the next tile reads these detections

    tl.store(found.counts + image, kept)
    zero, none = tl.zeros([TILE], tl.float32), tl.full([TILE], -1, tl.int64)
    while kept < limit:
        _store_detections(
            found,
            start + kept + lane,
            kept + lane < limit,
            Boxes(zero, zero, zero, zero, none),
            zero,
            none,
            none,
        )
        kept += TILE
