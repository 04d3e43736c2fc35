"""How the kernels see tensors, and how they are launched."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.kernels.maths import Box

BLOCK = tl.constexpr(128)  # the rows, cells or slots of one program: one a thread
CHUNK = tl.constexpr(8)  # the classes that it holds at a time

# A fused multiply-add would round IoUs differently from the other backends.
LAUNCH: dict[str, Any] = {"num_warps": 4, "enable_fp_fusion": False}
if not torch.version.hip:  # left to itself, ptxas spills a few registers to fit one program more
    LAUNCH["maxnreg"] = 168


class View(NamedTuple):
    """A tensor, and its strides."""

    data: Any
    image: int
    row: int
    column: int
    channel: int


class Channels(NamedTuple):
    """Inside a kernel: the first channel of each of ``BLOCK`` places, and the stride to the next."""

    first: tl.tensor
    stride: tl.tensor


def channels_last(tensor: torch.Tensor) -> View:
    """Of ``[N, H, W, channels]``."""
    return View(tensor, *tensor.stride())


def channels_first(tensor: torch.Tensor) -> View:
    """Of ``[N, channels, H, W]``."""
    image, channel, row, column = tensor.stride()
    return View(tensor, image, row, column, channel)


def one_type(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A program picks its level's pointer at run time, so levels of several types are copied to float32."""
    if all(tensor.dtype == tensors[0].dtype for tensor in tensors):
        return tensors
    return [tensor.float() for tensor in tensors]


def blocks(count: int) -> int:
    return -(-count // BLOCK.value)


@triton.jit
def pick(records: tl.tuple, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """``records[index][FIELD]``, for an index that is known only at run time."""
    value = records[0][FIELD]
    for i in tl.static_range(1, len(records)):
        value = tl.where(index == i, records[i][FIELD], value)
    return value


@triton.jit
def pick_view(views: tl.tuple, i: tl.tensor) -> View:
    return View(pick(views, i, 0), pick(views, i, 1), pick(views, i, 2), pick(views, i, 3), pick(views, i, 4))


@triton.jit
def locate(view: View, image: tl.tensor, row: tl.tensor, column: tl.tensor, channel: tl.tensor) -> Channels:
    offset = image.to(tl.int64) * view.image + row.to(tl.int64) * view.row + column.to(tl.int64) * view.column
    stride = tl.cast(view.channel, tl.int64)
    return Channels(view.data + offset + channel * stride, stride)


@triton.jit
def read(place: Channels, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """One channel ``[BLOCK]``, or ``[CHUNK, BLOCK]`` for channels ``[CHUNK, 1]``. 0 outside the mask."""
    return tl.load(place.first + channel * place.stride, mask, 0.0).to(tl.float32)


@triton.jit
def read_box(place: Channels, channel: tl.tensor, mask: tl.tensor) -> Box:
    """Four channels, from this one on."""
    x, y = read(place, channel, mask), read(place, channel + 1, mask)
    return Box(x, y, read(place, channel + 2, mask), read(place, channel + 3, mask))


@triton.jit
def write(place: Channels, channel: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(place.first + channel * place.stride, value, mask)
