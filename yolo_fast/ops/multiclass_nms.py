"""``multiclass_nms``: a batch's score filter and NMS in one call."""

import functools
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from yolo_fast import backends, reference
from yolo_fast.detections import Detections, Options, check_batch, documents_options, read_options
from yolo_fast.geometry import Shape
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.nms import is_double
from yolo_fast.torch_internals import is_plain

# Saved programs call the ops by position, with `backend` after this many options. The rest have defaults.
_BEFORE_BACKEND = Options._fields.index("overlap")

CPU = torch.device("cpu")


@documents_options
def multiclass_nms(
    boxes: Tensor, scores: Tensor, *, backend: str | None = None, **options: Any
) -> Detections:
    """Filter ``scores [N, A, C]``, and run greedy NMS on their boxes, image by image.

    ``boxes`` are xyxy ``[N, A, 4]``, or rotated ``[N, A, 5]`` as in ``nms_rotated``. Candidates go by
    descending score, with ties to the lower box and then the lower class. Any strides are read in place, and
    nothing waits for a GPU.
    """
    if direct := not is_dynamo_compiling() and backends.direct.get(backend):
        try:
            packed, limit = _direct_arguments(**options)
        except (TypeError, ValueError):
            pass  # the usual way takes these options, or says why not
        else:
            if tensors := direct.multiclass_nms(boxes, scores, packed, limit):
                return tuple.__new__(Detections, tensors)
    chosen = read_options(options)
    check_batch(boxes, scores, chosen)
    rule, plain = chosen.rule(boxes.shape[2]), is_plain((boxes, scores))
    if not plain and onnx_export.is_exporting():
        return onnx_export.multiclass_nms(boxes, scores, chosen)
    if backends.runs_reference(backend, boxes.device, is_double(boxes, scores), "multiclass_nms", None, rule):
        with profiled("multiclass_nms"):
            return reference.multiclass_nms(boxes, scores, **options)
    if not plain:
        return Detections(*_op(boxes, scores, *to_op_arguments(chosen, backend)))
    found = suppress(boxes, scores, chosen, backend)
    if chosen.score_threshold > 1 and scores.is_cpu and not found.counts.any():
        _warn_if_probabilities(scores.detach(), chosen.score_threshold)
    return found


def read_constant_options(keywords: dict[str, Any]) -> Options:
    """``read_options`` for a result that is kept, which a tensor or a list as an option could outdate."""
    if not all(isinstance(value, Real | str | None) for value in keywords.values()):
        raise TypeError("a direct call takes only numbers and strings as options")
    return read_options(keywords)


@functools.lru_cache(maxsize=256, typed=True)
def _direct_arguments(**options: Any) -> tuple[tuple[Any, ...], int]:
    chosen = read_constant_options(options)
    chosen.check_for_head(0, 1)  # a threshold above 1 may need a warning
    chosen.rule(4 if chosen.overlap == "diou" else 5)
    return pack(chosen, 1, CPU), chosen.max_detections


def _warn_if_probabilities(scores: Tensor, threshold: float) -> None:
    """Logits may well have a threshold above 1, so only the scores can tell that it is a percentage."""
    if threshold <= 100 and scores.numel() and scores.min() >= 0 and 0 < scores.max() <= 1:
        warnings.warn(
            f"no score can pass score_threshold={threshold:g}, since all are from 0 to 1. "
            f"For {threshold:g}%, use {threshold / 100:g}.",
            stacklevel=3,
        )


def suppress(boxes: Tensor, scores: Tensor, options: Options, backend: str | None) -> Detections:
    """Run the kernel on checked arguments."""
    device, (batch, _, num_classes), columns = scores.device, scores.shape, boxes.shape[2]
    found = allocate(batch, options.max_detections, columns, device)
    kernels = backends.kernels(backend, device, "multiclass_nms", None, options.rule(columns))
    kernels.run("multiclass_nms", boxes, scores, pack(options, num_classes, device), found)
    return found


def allocate(batch: int, limit: int, columns: int, device: torch.device) -> Detections:
    labels = torch.empty(batch, limit, dtype=torch.int64, device=device)
    return Detections(
        torch.empty(batch, limit, columns, dtype=torch.float32, device=device),
        torch.empty(batch, limit, dtype=torch.float32, device=device),
        labels,
        torch.empty_like(labels),
        torch.empty(batch, dtype=torch.int64, device=device),
    )


def pack(
    options: Options, num_classes: int, device: torch.device, image_size: Shape = (1, 1)
) -> tuple[Any, ...]:
    """``options`` as the kernels take them (csrc/bindings/nms.h), with ``classes`` as a bit per class."""
    return (
        options.score_threshold,
        options.iou_threshold,
        options.multi_label,
        options.class_agnostic,
        None if options.classes is None else _as_bits(options.classes, num_classes, device),
        options.overlap,
        options.diou_beta,
        options.diou_aspect(image_size),
    )


def _as_bits(classes: Sequence[int], num_classes: int, device: torch.device) -> Tensor:
    words = [0] * ((num_classes + 63) // 64)
    for label in classes:
        words[label // 64] |= -(2**63) if label % 64 == 63 else 1 << label % 64
    if device.type == "cpu":
        return torch.tensor(words, dtype=torch.int64, device=device)
    bits = torch.zeros(len(words), dtype=torch.int64, device=device)
    for index, word in enumerate(words):
        if word:
            bits[index].fill_(word)  # unlike a copy from the host, a CUDA graph can replay it
    return bits


def to_op_arguments(options: Options, backend: str | None) -> tuple[Any, ...]:
    return (*options[:_BEFORE_BACKEND], backend, *options[_BEFORE_BACKEND:])


def from_op_arguments(arguments: Sequence[Any]) -> tuple[Options, str | None]:
    return Options(*arguments[:_BEFORE_BACKEND], *arguments[_BEFORE_BACKEND + 1 :]), arguments[
        _BEFORE_BACKEND
    ]


def schema(start: str) -> str:
    """The schema of an op that begins so, takes the options and gives ``Detections``."""
    types = {"classes": "int[]?", "diou_size": "SymInt[]?"}
    fields = [
        f"{types.get(name, type(default).__name__)} {name}" + f"={default!r}" * (place >= _BEFORE_BACKEND)
        for place, (name, default) in enumerate(Options._field_defaults.items())
    ]
    fields.insert(_BEFORE_BACKEND, "str? backend")
    return f"{start}, {', '.join(fields)}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"


def _multiclass_nms(boxes: Tensor, scores: Tensor, *arguments: Any) -> Detections:
    options, backend = from_op_arguments(arguments)
    check_batch(boxes, scores, options)
    check_tensors("boxes and scores", (boxes, scores), boxes.device)
    return suppress(boxes, scores, options, backend)


def fake_detections(first: Tensor, columns: int, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    if columns == 5:
        onnx_export.refuse()
    options, _ = from_op_arguments(arguments)
    return tuple(allocate(first.shape[0], options.max_detections, columns, first.device))


def _fake(boxes: Tensor, scores: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return fake_detections(scores, boxes.shape[2], arguments)


_op = define_without_gradient(schema("multiclass_nms(Tensor boxes, Tensor scores"), _multiclass_nms, _fake)
