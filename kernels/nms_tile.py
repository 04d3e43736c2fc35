"""The decisions of greedy NMS, on tiles of candidates. A box is a tuple of four vectors: x1, y1, x2, y2."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

TILE = tl.constexpr(128)
HIGHEST_KEY = tl.constexpr(2**63 - 1)  # no candidate has it

# A fused multiply-add would round an IoU differently from the CPU.
LAUNCH = {"num_warps": 8, "enable_fp_fusion": False}


def round_iou_threshold(threshold: float) -> float:
    """A float32 IoU is above the threshold exactly when it is above the last float32 that is not."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(0)) if float(nearest) > threshold else nearest)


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
def load_box(x1_ptr: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> Any:
    """An empty box, which touches no other, where the mask is not set."""
    return (
        tl.load(x1_ptr, mask, other=0).to(tl.float32),
        tl.load(x1_ptr + stride, mask, other=0).to(tl.float32),
        tl.load(x1_ptr + stride + stride, mask, other=0).to(tl.float32),
        tl.load(x1_ptr + stride + stride + stride, mask, other=0).to(tl.float32),
    )


@triton.jit
def suppresses(a: Any, a_group: tl.tensor, b: Any, b_group: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """``[i, j]``: whether ``a[i]`` would suppress ``b[j]``. Rounded as in torchvision's CPU kernel."""
    width = tl.minimum(a[2][:, None], b[2][None, :]) - tl.maximum(a[0][:, None], b[0][None, :])
    height = tl.minimum(a[3][:, None], b[3][None, :]) - tl.maximum(a[1][:, None], b[1][None, :])
    meets = (width > 0) & (height > 0) & (a_group[:, None] == b_group[None, :])
    shared = width * height
    covered = ((a[2] - a[0]) * (a[3] - a[1]))[:, None] + ((b[2] - b[0]) * (b[3] - b[1]))[None, :] - shared
    # Zeros would take the division's slow path, so pairs that do not meet divide ones.
    return meets & (tl.div_rn(tl.where(meets, shared, 1.0), tl.where(meets, covered, 1.0)) > threshold)


@triton.jit
def spared(suppressions: tl.tensor) -> tl.tensor:
    return tl.max(suppressions.to(tl.int32), 0) == 0


@triton.jit
def threats(box: Any, group: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, TILE)
    return suppresses(box, group, box, group, threshold) & (lane[:, None] < lane[None, :])


@triton.jit
def settle(edges: tl.tensor, alive: tl.tensor) -> Any:
    """Greedy NMS within a tile: which candidates stand, each one's place among them, and their number.

    A candidate stands unless a standing one threatens it. Each round settles one more at least.
    """
    stands = alive
    changes = tl.sum(alive.to(tl.int32))
    while changes > 0:
        settled = alive & spared(edges & stands[:, None])
        changes = tl.sum((settled != stands).to(tl.int32))
        stands = settled
    return stands, tl.cumsum(stands.to(tl.int32), 0) - 1, tl.sum(stands.to(tl.int32))
