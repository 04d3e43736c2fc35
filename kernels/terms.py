"""The reduction of a loss going forward, and each term's upstream gradient going back.

One small kernel adds the programs' partial sums in a fixed order, which float atomics would not, and applies
the batch's scale. Backward folds the upstream into one factor per term, so a gradient is written once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.kernels.objects import DROPPED, ObjectLists, nan_if_bad
from yolo_fast.kernels.views import LAUNCH

_SPAN = tl.constexpr(256)  # the partial sums that are added at a time


class Terms(NamedTuple):
    box: Any
    objectness: Any
    classes: Any


class Upstream(NamedTuple):
    """The gradients of the loss and of its terms, either of which may be None, and the reduction's factor."""

    loss: Any
    terms: Any
    scale: float


def new_sums(programs: int, device: torch.device) -> torch.Tensor:
    """Room for each program's terms. They are added in a fixed order, as atomics would not be."""
    return torch.empty((programs, 4), dtype=torch.float32, device=device)


def finish(
    sums: torch.Tensor,
    lists: ObjectLists | None,
    scale: float,
    loss: torch.Tensor,
    terms: torch.Tensor | None,
    dropped: torch.Tensor | None,
) -> None:
    _add_up[(1,)](sums, len(sums), lists, float(scale), loss, terms, dropped, **LAUNCH)


@triton.jit
def store_sums(sums: tl.tensor, values: Terms) -> None:
    for term in tl.static_range(3):
        tl.store(sums + tl.program_id(0).to(tl.int64) * 4 + term, tl.sum(values[term]))


@triton.jit
def _factor(upstream: Upstream, lists: ObjectLists | None, term: tl.constexpr) -> tl.tensor:
    factor = tl.zeros([], tl.float32)
    if upstream.loss is not None:
        factor += tl.load(upstream.loss).to(tl.float32)
    if upstream.terms is not None:
        factor += tl.load(upstream.terms + term).to(tl.float32)
    if lists is not None:
        factor *= nan_if_bad(lists)
    return factor * upstream.scale


@triton.jit
def factors(upstream: Upstream, lists: ObjectLists | None) -> Terms:
    return Terms(_factor(upstream, lists, 0), _factor(upstream, lists, 1), _factor(upstream, lists, 2))


@triton.jit(do_not_specialize=["count"])
def _add_up(
    sums: tl.tensor,
    count: tl.tensor,
    lists: ObjectLists | None,
    scale: float,
    loss: tl.tensor,
    terms: tl.tensor,
    dropped: tl.tensor,
) -> None:
    term, total, start = tl.arange(0, 4), tl.zeros([_SPAN, 4], tl.float32), tl.zeros([], tl.int64)
    while start < count:
        program = start + tl.arange(0, _SPAN)[:, None]
        total += tl.load(sums + program * 4 + term, (program < count) & (term < 3), 0.0)
        start += _SPAN
    values, lost = tl.sum(total, 0) * scale, tl.zeros([], tl.int32)
    if lists is not None:
        values, lost = values * nan_if_bad(lists), tl.load(lists.status + DROPPED)
    tl.store(loss, tl.sum(values))
    if terms is not None:
        tl.store(terms + term, values, term < 3)
    if dropped is not None:
        tl.store(dropped, lost)
