"""What NMS takes and gives: its options, the checks of its arguments, and ``Detections``."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A candidate is a (box, class) pair, and the kernels number an image's candidates in 31 bits.
MAX_CANDIDATES = 2**31 - 1

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Detections(NamedTuple):
    """A batch's detections, best first, padded to K = ``max_detections`` with 0 (labels and indices: -1)."""

    boxes: Tensor  # [N, K, 4] float32, pixel xyxy, not clipped
    scores: Tensor  # [N, K] float32
    labels: Tensor  # [N, K] int64
    indices: Tensor  # [N, K] int64, the row of the source box
    counts: Tensor  # [N] int64

    def to_list(self) -> list[dict[str, Tensor]]:
        """A dict of ``boxes``, ``scores`` and ``labels`` an image, without padding. It waits for the GPU."""
        return [
            {"boxes": self.boxes[i, :n], "scores": self.scores[i, :n], "labels": self.labels[i, :n]}
            for i, n in enumerate(self.counts.tolist())
        ]


class Options(NamedTuple):
    """The keyword arguments of ``multiclass_nms`` and ``detect``, in the order that their torch ops take."""

    score_threshold: float
    iou_threshold: float
    max_detections: int
    multi_label: bool
    class_agnostic: bool
    classes: Sequence[int] | None

    def check(self, boxes: int, num_classes: int) -> None:
        """Check these options for images of so many boxes and classes."""
        check_iou_threshold(self.iou_threshold)
        if self.score_threshold != self.score_threshold:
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
        if boxes * num_classes > MAX_CANDIDATES:
            raise ValueError(f"an image may have {MAX_CANDIDATES} scores, got {boxes} x {num_classes}")


def as_classes(classes: Sequence[int] | Tensor | None) -> list[int] | None:
    """The ``classes`` option as a list, from any sequence, array or tensor of class numbers."""
    if classes is None:
        return None
    return classes.tolist() if hasattr(classes, "tolist") else list(classes)


def check_iou_threshold(iou_threshold: float) -> None:
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be between 0 and 1, got {iou_threshold!r}")


def check_list(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> None:
    """Check the arguments of ``nms`` and ``batched_nms``."""
    _check_pair(boxes, scores)
    check_iou_threshold(iou_threshold)
    shape = scores.shape
    if len(shape) != 1 or boxes.shape != (shape[0], 4):
        raise ValueError(
            f"boxes and scores must be [n, 4] and [n], got {list(boxes.shape)} and {list(shape)}"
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
    if len(shape) != 3 or boxes.shape != (shape[0], shape[1], 4) or shape[2] == 0:
        raise ValueError(
            "boxes and scores must be [N, A, 4] and [N, A, C], with a class or more, "
            f"got {list(boxes.shape)} and {list(shape)}"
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
