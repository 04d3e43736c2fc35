"""What NMS takes and gives: its options, the checks of its arguments, and ``Detections``."""

import inspect
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

# A candidate is a (box, class) pair, and the kernels number an image's candidates in 31 bits.
MAX_CANDIDATES = 2**31 - 1

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Detections(NamedTuple):
    """A batch's detections, best first, padded to K = ``max_detections`` with 0 (labels and indices: -1)."""

    boxes: Tensor  # [N, K, 4] float32, pixel xyxy, not clipped; rotated boxes are [N, K, 5]
    scores: Tensor  # [N, K] float32
    labels: Tensor  # [N, K] int64
    indices: Tensor  # [N, K] int64, the row of the source box
    counts: Tensor  # [N] int64

    def to_list(self) -> list[dict[str, Tensor]]:
        """A dict of ``boxes``, ``scores`` and ``labels`` per image, without padding. It waits for the GPU."""
        return [
            {"boxes": self.boxes[i, :n], "scores": self.scores[i, :n], "labels": self.labels[i, :n]}
            for i, n in enumerate(self.counts.tolist())
        ]


class Options(NamedTuple):
    """The options of ``multiclass_nms`` and ``detect``, which are keywords there:

    score_threshold: a score passes if it is strictly above.
    iou_threshold: a kept box suppresses one whose overlap with it is strictly above.
    max_detections: K, per image.
    multi_label: a box competes under each class, not only its best.
    class_agnostic: boxes of different classes suppress each other.
    classes: keeps these, after the best class is chosen and before the cut to K.
    overlap: ``"iou"``; ``"diou"``, darknet's, for upright boxes; or ``"probiou"``, for rotated ones.
    diou_beta: the exponent of DIoU's penalty.
    diou_size: DIoU measures distances in fractions of this ``(height, width)``. By default that is the
        input's size in ``detect``, and ``(1, 1)`` in ``multiclass_nms``.
    """

    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_detections: int = 300
    multi_label: bool = False
    class_agnostic: bool = False
    classes: Sequence[int] | None = None
    overlap: str = "iou"
    diou_beta: float = 0.6
    diou_size: Sequence[int] | None = None

    def check(self, boxes: int, num_classes: int) -> None:
        """Check these options for images of so many boxes and classes."""
        check_iou_threshold(self.iou_threshold)
        if not self.score_threshold <= math.inf:
            raise ValueError("score_threshold must be a number, got nan")
        if isinstance(self.max_detections, float) or not 0 <= self.max_detections <= MAX_CANDIDATES:
            raise ValueError(
                f"max_detections must be an integer from 0 to {MAX_CANDIDATES}, got {self.max_detections!r}"
            )
        if self.classes is not None and not all(
            isinstance(label, int) and 0 <= label < num_classes for label in self.classes
        ):
            raise ValueError(
                f"classes must be integers from 0 to {num_classes - 1}, got {self.classes!r:.200}"
            )
        if not 0 < self.diou_beta < math.inf:
            raise ValueError(f"diou_beta must be above 0, got {self.diou_beta!r}")
        size = self.diou_size
        if size is not None and not (
            isinstance(size, list | tuple) and len(size) == 2 and size[0] > 0 and size[1] > 0
        ):
            raise ValueError(f"diou_size must be (height, width), both above 0, got {size!r:.200}")
        if boxes * num_classes > MAX_CANDIDATES:
            raise ValueError(f"an image may have {MAX_CANDIDATES} scores, got {boxes} x {num_classes}")

    def check_for_head(self, boxes: int, num_classes: int) -> None:
        """``check`` for ``detect``, whose scores are probabilities."""
        self.check(boxes, num_classes)
        if 1 < (threshold := self.score_threshold) < math.inf:
            hint = f": for {threshold:g}%, use {threshold / 100:g}" if threshold <= 100 else ""
            raise ValueError(
                f"score_threshold must be at most 1, since scores are probabilities, got {threshold:g}{hint}"
            )

    def rule(self, columns: int) -> tuple[str, ...]:
        """The overlap rule for boxes of so many columns, as ``backends`` names it."""
        if self.overlap == "iou":
            return () if columns == 4 else ("rotated",)
        check_overlap(self.overlap, columns)
        return (self.overlap,)

    def diou_aspect(self, default_size: Sequence[int]) -> float:
        """How much more a vertical distance counts than a horizontal one."""
        height, width = self.diou_size or default_size
        return width / height if height else 1.0


def as_classes(classes: Sequence[int] | Tensor | None) -> list[int] | None:
    """The ``classes`` option as a list, from any sequence, array or tensor of class numbers."""
    if classes is None:
        return None
    return classes.tolist() if hasattr(classes, "tolist") else list(classes)


def read_options(keywords: dict[str, Any]) -> Options:
    """``Options(**keywords)``, with ``classes`` as a list."""
    if keywords.get("classes") is not None:
        keywords = {**keywords, "classes": as_classes(keywords["classes"])}
    try:
        return Options(**keywords)
    except TypeError:
        unknown = [name for name in keywords if name not in Options._fields]
        raise TypeError(
            f"{unknown[0]!r} is no option of NMS. They are {', '.join(Options._fields)}"
        ) from None


def documents_options(function: _Function) -> _Function:
    """Adds the options and their defaults to the docstring of a function that takes ``**options``."""
    defaults = ", ".join(f"{name}={value!r}" for name, value in Options._field_defaults.items())
    parts = [
        inspect.getdoc(function),
        inspect.getdoc(Options),
        textwrap.fill(f"The defaults are {defaults}.", 100),
    ]
    function.__doc__ = "\n\n".join(filter(None, parts))
    return function


def check_overlap(overlap: str, columns: int) -> None:
    kind, names = ("upright", ("iou", "diou")) if columns == 4 else ("rotated", ("iou", "probiou"))
    if overlap not in names:
        raise ValueError(
            f"overlap must be {names[0]!r} or {names[1]!r} for {kind} boxes, got {overlap!r:.200}"
        )


def check_soft(method: str, sigma: float, score_threshold: float) -> None:
    """Check the options of ``soft_nms``."""
    if method not in ("linear", "gaussian"):
        raise ValueError(f"method must be 'linear' or 'gaussian', got {method!r:.200}")
    if not 1e-30 <= sigma <= 1e30:
        raise ValueError(f"sigma must be above 0 (from 1e-30 to 1e30), got {sigma!r}")
    if not score_threshold >= 0:
        raise ValueError(
            "score_threshold must be 0 or more, since decay would raise a negative score, "
            f"got {score_threshold!r}"
        )


def check_iou_threshold(iou_threshold: float) -> None:
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be between 0 and 1, got {iou_threshold!r}")


def check_list(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, columns: int = 4
) -> None:
    """Check the arguments of an op on one list of boxes."""
    _check_pair(boxes, scores)
    check_iou_threshold(iou_threshold)
    shape = scores.shape
    if len(shape) != 1 or boxes.shape != (shape[0], columns):
        raise ValueError(
            f"boxes and scores must be [n, {columns}] and [n], got {list(boxes.shape)} and {list(shape)}"
        )
    if shape[0] > MAX_CANDIDATES:
        raise ValueError(f"there may be {MAX_CANDIDATES} boxes, got {shape[0]}")
    if idxs is not None and (idxs.shape != shape or idxs.device != boxes.device or idxs.dtype.is_complex):
        raise ValueError(
            f"idxs must be {list(shape)} class numbers on {boxes.device}, "
            f"got {list(idxs.shape)} of {idxs.dtype} on {idxs.device}"
        )


def check_batch(boxes: Tensor, scores: Tensor, options: Options) -> None:
    """Check the arguments of ``multiclass_nms``."""
    _check_pair(boxes, scores)
    shape = scores.shape
    if (
        len(shape) != 3
        or shape[2] == 0
        or boxes.shape not in ((shape[0], shape[1], 4), (shape[0], shape[1], 5))
    ):
        raise ValueError(
            "boxes and scores must be [N, A, 4] and [N, A, C], with a class or more, "
            f"got {list(boxes.shape)} and {list(shape)}. Rotated boxes are [N, A, 5]."
        )
    options.check(shape[1], shape[2])


def _check_pair(boxes: Tensor, scores: Tensor) -> None:
    if not isinstance(boxes, Tensor) or not isinstance(scores, Tensor):
        raise TypeError(
            f"boxes and scores must be tensors, got {type(boxes).__name__} and {type(scores).__name__}"
        )
    if boxes.dtype not in _FLOATS or scores.dtype not in _FLOATS:
        raise TypeError(
            "boxes and scores must be float32, float16, bfloat16 or float64, "
            f"got {boxes.dtype} and {scores.dtype}"
        )
    if boxes.device != scores.device:
        raise ValueError(f"boxes and scores must be on one device, got {boxes.device} and {scores.device}")
