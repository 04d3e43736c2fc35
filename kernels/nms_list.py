"""``nms`` and ``batched_nms``: sort, then suppress tile by tile.

The tiles work at once, each against the boxes kept so far, and only their last step is taken in turn.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo_fast.kernels.nms_tile import (
    LAUNCH,
    TILE,
    load_box,
    make_key,
    number_of,
    round_iou_threshold,
    settle,
    spared,
    suppresses,
    threats,
)

_BLOCK = tl.constexpr(1024)


def nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float, keep: Tensor) -> int:
    """Write the kept indices to the front of ``keep``, and give their number."""
    count = len(scores)
    if count == 0:
        return 0
    _list_keys[(triton.cdiv(count, _BLOCK.value),)](scores, scores.stride(0), count, keep, **LAUNCH)
    chain = keep.new_zeros(2)  # tiles settled << 32 | boxes kept by them; and tickets taken
    _suppress_tiles[(triton.cdiv(count, TILE.value),)](
        torch.sort(keep).values,
        count,
        (boxes, *boxes.stride()),
        groups,
        0 if groups is None else groups.stride(0),
        round_iou_threshold(iou_threshold),
        keep,
        chain,
        **LAUNCH,
    )
    return int(chain[0]) & 0xFFFFFFFF


@triton.jit(do_not_specialize=["count"])
def _list_keys(scores_ptr: tl.tensor, stride: tl.tensor, count: tl.tensor, keys_ptr: tl.tensor) -> None:
    index = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    score = tl.load(scores_ptr + index * stride, index < count, other=0).to(tl.float32)
    tl.store(keys_ptr + index, make_key(score, index), index < count)


@triton.jit
def _load(boxes: Any, groups_ptr: Any, group_stride: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    group = tl.zeros([TILE], tl.int32)
    if groups_ptr is not None:
        group = tl.load(groups_ptr + index * group_stride, mask, other=0)
    return load_box(boxes[0] + index * boxes[1], boxes[2], mask), group


@triton.jit(do_not_specialize=["count"])
def _suppress_tiles(
    keys_ptr: tl.tensor,
    count: tl.tensor,
    boxes: Any,
    groups_ptr: Any,
    group_stride: tl.tensor,
    threshold: tl.tensor,
    keep_ptr: tl.tensor,
    chain_ptr: tl.tensor,
) -> None:
    # Tiles are handed out in the order in which programs start, so one only ever waits for running ones.
    ticket = tl.atomic_add(chain_ptr + 1, 1)
    lane = tl.arange(0, TILE)
    alive = ticket * TILE + lane < count
    index = number_of(tl.load(keys_ptr + ticket * TILE + lane, alive, other=0)).to(tl.int64)
    box, group = _load(boxes, groups_ptr, group_stride, index, alive)

    progress = ticket * 0
    while (progress >> 32) < ticket:
        first = progress & 0xFFFFFFFF
        progress = tl.atomic_add(chain_ptr, 0, sem="acquire")
        while first < (progress & 0xFFFFFFFF):
            known = first + lane < (progress & 0xFFFFFFFF)
            earlier = tl.load(keep_ptr + first + lane, known, other=0, volatile=True)
            kept_box, kept_group = _load(boxes, groups_ptr, group_stride, earlier, known)
            alive &= spared(suppresses(kept_box, kept_group, box, group, threshold))
            first += TILE

    stands, place, kept = settle(threats(box, group, threshold), alive)
    tl.store(keep_ptr + (progress & 0xFFFFFFFF) + place, index, stands)
    tl.debug_barrier()
    tl.atomic_xchg(chain_ptr, progress + (1 << 32) + kept, sem="release")
