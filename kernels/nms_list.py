"""``nms`` and ``batched_nms``: a sort, and then one kernel that suppresses tile by tile.

It fuses the IoUs with the greedy scan, so there is no n x n mask and memory is linear. The tiles work at
once, each against the boxes kept so far, and only their last step is taken in turn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo_fast.kernels.nms_tile import (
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

_BLOCK = tl.constexpr(1024)


def nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float, keep: Tensor) -> int:
    """Write the kept indices to the front of ``keep``, and give their number."""
    count = len(scores)
    if count == 0:
        return 0
    _list_keys[(triton.cdiv(count, _BLOCK.value),)](scores, scores.stride(0), count, keep, **LAUNCH)
    chain = keep.new_zeros(2)  # tiles finished << 32 | boxes kept by them; and tickets taken
    _suppress_tiles[(triton.cdiv(count, TILE.value),)](
        torch.sort(keep).values,
        count,
        Strided(boxes, 0, *boxes.stride()),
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
    score = load_float(scores_ptr + index * stride, index < count)
    tl.store(keys_ptr + index, make_key(score, index), index < count)


@triton.jit
def _load(
    boxes: Strided, groups_ptr: tl.tensor, group_stride: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> Boxes:
    group = tl.zeros(index.shape, tl.int32)
    if groups_ptr is not None:
        group = tl.load(groups_ptr + index * group_stride, mask, other=0)
    return load_boxes(boxes.start + index * boxes.box, boxes.channel, group, mask)


@triton.jit(do_not_specialize=["count"])
def _suppress_tiles(
    keys_ptr: tl.tensor,
    count: tl.tensor,
    boxes: Strided,
    groups_ptr: tl.tensor,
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
    own = _load(boxes, groups_ptr, group_stride, index, alive)
    words, row = suppression_mask(own, alive, threshold), as_row(own)

    progress = ticket * 0
    while (progress >> 32) < ticket:
        first = progress & 0xFFFFFFFF
        progress = tl.atomic_add(chain_ptr, 0, sem="acquire")
        while first < (progress & 0xFFFFFFFF):
            at = first + tl.arange(0, STEP)
            known = at < (progress & 0xFFFFFFFF)
            earlier = tl.load(keep_ptr + at, known, other=0, volatile=True)
            alive &= spared(_load(boxes, groups_ptr, group_stride, earlier, known), row, threshold)
            first += STEP

    is_kept = greedy_in_tile(words, alive)
    tl.store(keep_ptr + (progress & 0xFFFFFFFF) + place_among(is_kept), index, is_kept)
    tl.debug_barrier()
    tl.atomic_xchg(chain_ptr, progress + (1 << 32) + tl.sum(is_kept.to(tl.int32)), sem="release")
