"""The order and the overlap test of greedy NMS, on tiles of candidates in registers, for both NMS kernels."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

TILE = tl.constexpr(128)
STEP = tl.constexpr(16)  # boxes that a tile is tested against at once; more would spill registers
HIGHEST_KEY = tl.constexpr(2**63 - 1)  # no candidate has it

# A fused multiply-add would round an IoU differently from the CPU.
LAUNCH = {"num_warps": 8, "enable_fp_fusion": False}
if not torch.version.hip:
    LAUNCH["maxnreg"] = 255  # without it, ptxas spills a few registers to fit one program more


class Strided(NamedTuple):
    """An ``[images, boxes, channels]`` tensor: its address, and the stride of each dimension."""

    start: tl.tensor
    image: tl.tensor
    box: tl.tensor
    channel: tl.tensor


class Boxes(NamedTuple):
    """A tile of corners. Only boxes of one group suppress each other."""

    x1: tl.tensor
    y1: tl.tensor
    x2: tl.tensor
    y2: tl.tensor
    group: tl.tensor


def round_iou_threshold(threshold: float) -> float:
    """A float32 IoU is above the threshold exactly when it is above the last float32 that is not."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(0)) if float(nearest) > threshold else nearest)


@triton.jit
def load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, and 0 where the mask is not set."""
    value = tl.load(pointer, mask, other=0)
    if value.dtype == tl.bfloat16:  # the interpreter's conversion loses subnormals
        wide = (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def make_key(score: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Ascending keys are descending scores, NaN last, and then ascending numbers."""
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with 0
    rank = tl.where(bits < 0, bits & 0x7FFFFFFF, ~bits)
    return (tl.where(score != score, 0x7FFFFFFF, rank).to(tl.int64) << 32) + number


@triton.jit
def number_of(key: tl.tensor) -> tl.tensor:
    return (key & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def load_boxes(x1_ptr: tl.tensor, stride: tl.tensor, group: tl.tensor, mask: tl.tensor) -> Boxes:
    """An empty box, which touches no other, where the mask is not set."""
    x1, y1 = load_float(x1_ptr, mask), load_float(x1_ptr + stride, mask)
    x2_ptr = x1_ptr + stride + stride
    return Boxes(x1, y1, load_float(x2_ptr, mask), load_float(x2_ptr + stride, mask), group)


@triton.jit
def as_row(boxes: Boxes) -> Boxes:
    """``[1, TILE]``. Call it outside the loops that use it, or Triton 3.6 fails to compile them."""
    return Boxes(
        boxes.x1[None, :], boxes.y1[None, :], boxes.x2[None, :], boxes.y2[None, :], boxes.group[None, :]
    )


@triton.jit
def _suppresses(a: Boxes, b: Boxes, threshold: tl.tensor) -> tl.tensor:
    """``[i, j]``: whether ``a[i]`` would suppress ``b[0, j]``. Rounded as in torchvision's CPU kernel."""
    width = tl.minimum(a.x2[:, None], b.x2) - tl.maximum(a.x1[:, None], b.x1)
    height = tl.minimum(a.y2[:, None], b.y2) - tl.maximum(a.y1[:, None], b.y1)
    meets = (width > 0) & (height > 0) & (a.group[:, None] == b.group)
    shared = width * height
    areas = ((a.x2 - a.x1) * (a.y2 - a.y1))[:, None] + (b.x2 - b.x1) * (b.y2 - b.y1)
    # Zeros would take the division's slow path, so pairs that do not meet divide ones.
    return meets & (tl.div_rn(tl.where(meets, shared, 1.0), tl.where(meets, areas - shared, 1.0)) > threshold)


@triton.jit
def spared(kept: Boxes, row: Boxes, threshold: tl.tensor) -> tl.tensor:
    """Which of ``row`` none of the ``STEP`` in ``kept`` suppresses."""
    return tl.max(_suppresses(kept, row, threshold).to(tl.int32), 0) == 0


@triton.jit
def suppression_mask(boxes: Boxes, alive: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Bit i of ``[w, j]``: candidate ``w * STEP + i`` comes before candidate j, and would suppress it."""
    words = tl.zeros([TILE // STEP, TILE], tl.int32)
    last = tl.max(tl.where(alive, tl.arange(0, TILE), 0))
    number, row = last * 0, as_row(boxes)
    while number * STEP < last:
        rows = number * STEP + tl.arange(0, STEP)
        earlier = Boxes(
            tl.gather(boxes.x1, rows, 0),
            tl.gather(boxes.y1, rows, 0),
            tl.gather(boxes.x2, rows, 0),
            tl.gather(boxes.y2, rows, 0),
            tl.gather(boxes.group, rows, 0),
        )
        edges = _suppresses(earlier, row, threshold) & (rows[:, None] < tl.arange(0, TILE)[None, :])
        word = tl.sum(edges.to(tl.int32) << tl.arange(0, STEP)[:, None], 0)
        words = tl.where(tl.arange(0, TILE // STEP)[:, None] == number, word[None, :], words)
        number += 1
    return words


@triton.jit
def greedy_in_tile(words: tl.tensor, alive: tl.tensor) -> tl.tensor:
    """Greedy NMS within a tile, from its ``suppression_mask``: which candidates are kept.

    A candidate is kept unless a kept one suppresses it. Each round decides one more at least.
    """
    is_kept = alive
    changes = tl.sum(alive.to(tl.int32))
    while changes > 0:
        bits = is_kept.to(tl.int32) << (tl.arange(0, TILE) % STEP)
        kept_bits = tl.sum(tl.reshape(bits, [TILE // STEP, STEP]), 1)
        updated = alive & (tl.max(((words & kept_bits[:, None]) != 0).to(tl.int32), 0) == 0)
        changes = tl.sum((updated != is_kept).to(tl.int32))
        is_kept = updated
    return is_kept


@triton.jit
def place_among(is_kept: tl.tensor) -> tl.tensor:
    return tl.cumsum(is_kept.to(tl.int32), 0) - 1
