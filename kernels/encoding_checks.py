"""What tells a dense target from one of another layout or unit, fused into the losses' reads of it.

``yolo_fast.reference.encoding_checks`` has the reasons. A cell that fails gets an objectness of NaN.
"""

import triton
import triton.language as tl

from yolo_fast.kernels.views import BLOCK, Channels, read
from yolo_fast.reference import encoding_checks

EMPTY_AT_MOST = tl.constexpr(encoding_checks.EMPTY_AT_MOST)


@triton.jit
def highest_of(place: Channels, first: tl.tensor, count: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The highest of 0 and ``count`` channels from ``first`` on. A negative one counts as infinite."""
    highest = tl.zeros([BLOCK], tl.float32)
    if tl.max(mask.to(tl.int32)) > 0:
        for channel in range(count):  # one at a time: a tile of them would spill the loss's registers
            values = read(place, first + channel, mask)
            highest = tl.maximum(highest, tl.where(values < 0, float("inf"), values))
    return highest


@triton.jit
def is_object(objectness: tl.tensor, x: tl.tensor, highest_class: tl.tensor) -> tl.tensor:
    is_objectness = (objectness == 1) | ((objectness > 0) & (objectness < 1) & (x != 1))
    return is_objectness & (highest_class > 0) & (highest_class <= 1)
