"""The formulas that the losses share. NaN gives NaN."""

from typing import NamedTuple

import triton
import triton.language as tl

MAX_SIZE_LOGIT = tl.constexpr(30.0)


class Box(NamedTuple):
    """A centre and a size."""

    x: tl.tensor
    y: tl.tensor
    w: tl.tensor
    h: tl.tensor


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Rounded correctly, unlike ``/``, so that decisions fall as on the other backends."""
    return tl.div_rn(x, tl.cast(y, tl.float32))


@triton.jit
def _overlap(centre: tl.tensor, size: tl.tensor, other_centre: tl.tensor, other_size: tl.tensor) -> tl.tensor:
    low = tl.maximum(centre - size * 0.5, other_centre - other_size * 0.5, tl.PropagateNan.ALL)
    high = tl.minimum(centre + size * 0.5, other_centre + other_size * 0.5, tl.PropagateNan.ALL)
    return tl.maximum(high - low, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _area(box: Box, FROM_CORNERS: tl.constexpr) -> tl.tensor:
    if FROM_CORNERS:
        area = ((box.x + box.w * 0.5) - (box.x - box.w * 0.5)) * (
            (box.y + box.h * 0.5) - (box.y - box.h * 0.5)
        )
    else:
        area = box.w * box.h
    return area


@triton.jit
def iou(a: Box, b: Box, FROM_CORNERS: tl.constexpr) -> tl.tensor:
    """0 without an intersection. With areas from the corners, equal boxes give exactly 1."""
    intersection = _overlap(a.x, a.w, b.x, b.w) * _overlap(a.y, a.h, b.y, b.h)
    union = _area(a, FROM_CORNERS) + _area(b, FROM_CORNERS) - intersection
    return tl.div_rn(intersection, tl.where(intersection == 0, 1.0, union))


@triton.jit
def size_factor(logit: tl.tensor) -> tl.tensor:
    return tl.exp(tl.where(logit > MAX_SIZE_LOGIT, MAX_SIZE_LOGIT, logit))


@triton.jit
def sigmoid(logit: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logit))
    return tl.where(logit < 0, small, 1.0) / (1 + small)


@triton.jit
def cross_entropy(logit: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The binary cross-entropy, and its derivative."""
    small = tl.exp(-tl.abs(logit))
    # ln(1 + small): dividing by what the sum kept of `small` undoes its rounding.
    kept = (1 + small) - 1
    log1p = tl.where(kept == 0, small, tl.log(1 + small) * (small / tl.where(kept == 0, 1.0, kept)))
    return tl.where(logit < 0, -target, 1 - target) * logit + log1p, sigmoid(logit) - target


@triton.jit
def divergence(logit: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cross-entropy less the target's entropy, and its derivative."""
    value, derivative = cross_entropy(logit, target)
    log_yes, log_no = (
        tl.log(tl.where(target == 0, 1.0, target)),
        tl.log(tl.where(target == 1, 1.0, 1 - target)),
    )
    # Near 0 the difference is all rounding, so there it is a Taylor series in the gap between the logits.
    gap, variance = logit - (log_yes - log_no), target * (1 - target)
    series = variance * gap * gap * (0.5 + gap * ((1 - 2 * target) / 6 + gap * (1 - 6 * variance) / 24))
    near = (tl.abs(gap) < 0.1) & (variance > 0)
    return tl.where(near, series, value + target * log_yes + (1 - target) * log_no), derivative


@triton.jit
def squared_error(logit: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Half the squared error of the logit's sigmoid, and its derivative."""
    probability = sigmoid(logit)
    error = probability - target
    return 0.5 * error * error, error * probability * (1 - probability)
