"""The loss of YOLOv2 and v3, or its gradient, in one kernel.

It fuses box decoding, the ignore mask (each box's IoU with its image's objects) and every term, so no matrix
of boxes by objects exists, and class logits, which are most of the prediction, are read only at positives.
Forward saves one int32 per box, ignored or not, so that backward takes no IoU for the mask.

Each term's function gives its values and, if ``out`` is not None, writes its gradient times ``factor``
into zeros.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv2, YOLOv3
from yolo_fast.kernels import darknet
from yolo_fast.kernels.darknet import (
    Form,
    LabelSources,
    Layout,
    Slots,
    Target,
    channels,
    checked,
    decode,
    matched_labels,
    matched_target,
    own_slots,
    stored_target,
)
from yolo_fast.kernels.maths import Box, cross_entropy, divergence, iou, sigmoid, squared_error
from yolo_fast.kernels.objects import CHAINS, ObjectLists, box_of, next_in_image
from yolo_fast.kernels.terms import Terms, Upstream, factors, new_sums, store_sums
from yolo_fast.kernels.views import (
    BLOCK,
    CHUNK,
    LAUNCH,
    Channels,
    channels_first,
    channels_last,
    read,
    read_box,
    write,
)

# In `saved`, where 0 is background and more is the object above the truth threshold.
_IGNORED = tl.constexpr(-1)
_NO_OBJECT = tl.constexpr(2**31 - 1)


encode = darknet.encode


class _Weights(NamedTuple):
    ignore_threshold: float
    truth_threshold: float = 1.0
    coord: float = 1.0
    obj: float = 1.0
    noobj: float = 1.0
    classes: float = 1.0
    prior: float = 0.0


def forward(
    plan: Any,
    pred: list[torch.Tensor],
    targets: list[torch.Tensor],
    seen: torch.Tensor | None,
    saved: torch.Tensor | None,
) -> tuple[torch.Tensor | None, ObjectLists | None]:
    """Each program's sums, and the objects."""
    if plan.encoded:
        lists, encoded = darknet.list_encoded(targets, plan.head, plan.geometry), targets
    else:
        lists, encoded = darknet.list_rows(targets[0], plan.head, plan.geometry), None
    return _launch(plan.head, plan.geometry, pred, lists, encoded, seen, saved), lists


def backward(
    plan: Any,
    pred: list[torch.Tensor],
    targets: list[torch.Tensor],
    seen: torch.Tensor | None,
    saved: torch.Tensor | None,
    zeros: list[torch.Tensor],
    upstream: Upstream,
) -> None:
    lists = None if plan.encoded else darknet.list_rows(targets[0], plan.head, plan.geometry)
    encoded = targets if plan.encoded else None
    _launch(plan.head, plan.geometry, pred, lists, encoded, seen, saved, zeros, upstream)


def _launch(
    head: YOLOv2 | YOLOv3,
    geometry: Geometry,
    pred: list[torch.Tensor],
    lists: ObjectLists | None,
    encoded: list[torch.Tensor] | None,
    seen: torch.Tensor | None,
    saved: torch.Tensor | None,
    grads: list[torch.Tensor] | None = None,
    upstream: Upstream | None = None,
) -> torch.Tensor | None:
    """Gives the programs' sums or, with ``upstream``, writes into the zeros of ``grads``."""
    if isinstance(head, YOLOv2):
        lambdas = (
            head.lambda_coord,
            head.lambda_obj,
            head.lambda_noobj,
            head.lambda_class,
            head.lambda_prior,
        )
        weights = _Weights(*map(float, (head.ignore_threshold, 1, *lambdas)))
        prior = None if seen is None else (seen, head.prior_images)
    else:
        weights, prior = _Weights(float(head.ignore_threshold), float(head.truth_threshold)), None
    layout, form, masks = darknet.describe(head, geometry)
    programs = geometry.batch * layout.programs
    sums = new_sums(programs, pred[0].device) if grads is None else None
    _darknet_loss[(programs,)](
        tuple(map(channels_first, pred)),
        lists,
        0 if lists is None else len(lists.boxes) - 1,
        None if encoded is None else tuple(map(channels_last, encoded)),
        prior, saved, weights, sums,
        None if grads is None else tuple(map(channels_first, grads)),
        upstream, layout, form, masks, **LAUNCH,
    )  # fmt: skip
    return sums


@triton.jit
def _match(predicted: Box, lists: ObjectLists, image: tl.tensor, weights: _Weights, form: Form) -> tl.tensor:
    """What its highest IoU with the image's objects makes of each box: see ``_IGNORED``. NaN counts as 0."""
    number = tl.load(lists.image_lists + image.to(tl.int64) * CHAINS + tl.arange(0, CHAINS)[:, None])
    best, first = tl.zeros([CHAINS, BLOCK], tl.float32), tl.full([CHAINS, BLOCK], _NO_OBJECT, tl.int32)
    left = tl.load(lists.image_counts + image)
    while left > 0:
        overlap = iou(predicted, box_of(lists, number), False)
        if form.truth:
            first = tl.where((overlap > best) | ((overlap == best) & (number < first)), number, first)
        best = tl.where(overlap > best, overlap, best)
        number = next_in_image(lists, number, form.levels)
        left -= CHAINS
    highest = tl.max(best, 0)
    state = tl.where(highest > weights.ignore_threshold, _IGNORED, 0)
    if form.truth:
        state = tl.where(
            highest > weights.truth_threshold, tl.min(tl.where(best == highest, first, _NO_OBJECT), 0), state
        )
    return state


@triton.jit
def _box_term(
    logits: Box, target: Target, in_prior: tl.tensor, weights: _Weights, form: Form,
    out: Channels | None, factor: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The prior is the same error against the middle of the cell and the anchor's size."""
    taken = target.objectness != 0
    size_weight = 2 - tl.minimum(target.box.w, 1.0) * tl.minimum(target.box.h, 1.0)
    weight, used = tl.where(taken, weights.coord * size_weight, weights.prior), taken | in_prior
    total = tl.zeros([BLOCK], tl.float32)
    for i in tl.static_range(4):
        if i >= 2:
            derivative = logits[i] - tl.where(taken, target.code[i], 0.0)
            value = 0.5 * derivative * derivative
        elif form.region:
            value, derivative = squared_error(logits[i], tl.where(taken, target.code[i], 0.5))
        else:
            value, derivative = divergence(logits[i], target.code[i])
        total += value
        if out is not None:
            write(out, i, weight * derivative * factor, used)
    return tl.where(used, weight * total, 0.0)


@triton.jit
def _objectness_term(
    logit: tl.tensor, predicted: Box, target: Target, ignored: tl.tensor, live: tl.tensor, weights: _Weights,
    form: Form, out: Channels | None, factor: tl.tensor,
) -> tl.tensor:  # fmt: skip
    taken, wanted = target.objectness != 0, target.objectness
    if form.rescore:
        wanted = tl.where(taken, wanted * iou(predicted, target.box, False), 0.0)
    if form.region:
        value, derivative = squared_error(logit, wanted)
    else:
        value, derivative = cross_entropy(logit, wanted)
    weight, used = tl.where(taken, weights.obj, weights.noobj), taken | (live & ~ignored)
    if out is not None:
        write(out, 4, weight * derivative * factor, used)
    return tl.where(used, weight * value, 0.0)


@triton.jit
def _softmax_sums(
    place: Channels, stored: Channels | None, taken: tl.tensor, form: Form
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest class logit, the logarithm of the softmax's sum from there, and the sum of the labels."""
    peak, mass = tl.full([BLOCK], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    label_sum = tl.full([BLOCK], 1.0 if stored is None else 0.0, tl.float32)
    for start in range(0, form.classes, CHUNK):
        label = start + tl.arange(0, CHUNK)[:, None]
        used = taken & (label < form.classes)
        logits = tl.where(label < form.classes, read(place, 5 + label, used), float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 0))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher), 0)
        if stored is not None:
            label_sum += tl.sum(read(stored, 5 + label, used), 0)
    return peak, tl.log(mass), label_sum


@triton.jit
def _class_term(
    place: Channels, lists: ObjectLists | None, sources: LabelSources | None, stored: Channels | None,
    taken: tl.tensor, slots: Slots, weights: _Weights, form: Form,
    out: Channels | None, factor: tl.tensor,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([BLOCK], tl.float32)
    if tl.max(taken.to(tl.int32)) > 0:  # most programs hold no object
        if form.softmax:
            peak, log_mass, label_sum = _softmax_sums(place, stored, taken, form)
        for start in range(0, form.classes, CHUNK):
            label = start + tl.arange(0, CHUNK)[:, None]
            used = taken & (label < form.classes)
            logits = read(place, 5 + label, used)
            if stored is None:
                labels = matched_labels(lists, sources, label, slots, form)
            else:
                labels = read(stored, 5 + label, used)
            if form.softmax:
                log_p = logits - peak - log_mass
                value, derivative = -labels * log_p, label_sum * tl.exp(log_p) - labels
            else:
                value, derivative = cross_entropy(logits, labels)
            total += tl.sum(tl.where(used, value, 0.0), 0)
            if out is not None:
                write(out, 5 + label, weights.classes * derivative * factor, used)
    return weights.classes * total


@triton.jit(do_not_specialize=["objects"])
def _darknet_loss(
    pred: tl.tuple,
    lists: ObjectLists | None,
    objects: tl.tensor,
    encoded: tl.tuple | None,
    prior: tl.tuple | None,
    saved: tl.tensor,
    weights: _Weights,
    sums: tl.tensor,
    grad: tl.tuple | None,
    upstream: Upstream | None,
    layout: Layout,
    form: Form,
    MASKS: tl.constexpr,
) -> None:
    slots = own_slots(layout, MASKS)
    place, live = channels(pred, slots, form), slots.live
    logits, logit = read_box(place, 0, live), read(place, 4, live)
    predicted = decode(Box(sigmoid(logits.x), sigmoid(logits.y), logits.w, logits.h), slots, layout)
    out = None if grad is None else channels(grad, slots, form)
    if grad is None:
        state, factor = _match(predicted, lists, slots.image, weights, form), Terms(1.0, 1.0, 1.0)
        if saved is not None:
            tl.store(saved + slots.index, state, live)
    else:
        state, factor = tl.load(saved + slots.index, live, 0), factors(upstream, lists)

    stored = None if encoded is None else channels(encoded, slots, form)
    if encoded is None:
        # `saved` comes from the caller, so its numbers are not trusted.
        matched = tl.where(live & (state > 0) & (state <= objects) & form.truth, state, 0)
        from_rows = matched_target(lists, matched, slots, layout, form)
        target = from_rows[0]
    else:
        target = checked(stored_target(stored, slots, layout), stored, slots, form)
    sources = from_rows[1] if encoded is None else None
    in_prior = live & (False if prior is None else tl.load(prior[0]) < prior[1])

    taken, ignored = target.objectness != 0, state == _IGNORED
    values = Terms(
        _box_term(logits, target, in_prior, weights, form, out, factor.box),
        _objectness_term(logit, predicted, target, ignored, live, weights, form, out, factor.objectness),
        _class_term(place, lists, sources, stored, taken, slots, weights, form, out, factor.classes),
    )
    if sums is not None:
        store_sums(sums, values)
