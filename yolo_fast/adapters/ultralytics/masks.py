"""Our mask assembly behind the interfaces of Ultralytics' ``process_mask`` and ``process_mask_native``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolo_fast import ops
from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.ultralytics import probes
from yolo_fast.adapters.ultralytics.report import Report
from yolo_fast.detections import Detections
from yolo_fast.heads import YOLOv8Seg

MODULE = "ultralytics.utils.ops"


def process_mask(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool = False
) -> Tensor:
    """uint8 masks of one image of size ``shape``, from ``protos [P, h, w]`` and coefficients ``[n, P]``."""
    (count, prototypes), size = masks_in.shape, (int(shape[0]), int(shape[1]))
    # ops.masks looks the coefficients up by point, so they become the first points of a coarse grid.
    stride = 1 << max((size[0] * size[1] // max(count, 1)).bit_length() - 1, 0) // 2
    head = _head(prototypes, stride)
    points = head.geometry(1, size).boxes
    if count > points:
        parts = zip(masks_in.split(points), bboxes.split(points), strict=True)
        return torch.cat([process_mask(protos, *part, shape, upsample) for part in parts])
    coefficients = functional.pad(masks_in.float(), (0, 0, 0, points - count)).T[None]
    unused = coefficients[:, :1]
    pred = unused.expand(-1, 4, -1), unused, coefficients, protos.float()[None]
    indices = torch.arange(count, device=protos.device)[None]
    kept = Detections(
        bboxes.float()[None], unused[:, 0, :count], indices, indices, indices.new_full([1], count)
    )
    return ops.masks(pred, kept, head, image_size=size, upsample=upsample)[0]


def process_mask_native(protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]) -> Tensor:
    """``process_mask`` for an original image of size ``shape``, which was letterboxed into the input.

    Ultralytics first enlarges the logits until the padding is a whole number of cells. Enlarging is linear,
    so it can be done to the prototypes, or to the logits where those are fewer.
    """
    pads = [pad for pad, _ in _window([4 * side for side in protos.shape[1:]], shape)]
    factor = 1 if all(pad % 8 == 0 for pad in pads) else 2 if all(pad % 4 == 0 for pad in pads) else 4
    if factor > 1 and 0 < len(masks_in) < len(protos):
        protos = (masks_in.float() @ protos.float().flatten(1)).unflatten(1, protos.shape[1:])
        masks_in = torch.eye(len(masks_in), device=protos.device)
    if factor > 1 and len(masks_in):
        protos = functional.interpolate(protos.float()[None], scale_factor=factor, mode="bilinear")[0]
    rows, columns = (slice(pad // 2, pad // 2 + side) for pad, side in _window(protos.shape[1:], shape))
    return process_mask(protos[:, rows, columns], masks_in, bboxes, shape, upsample=True)


class CheckedMasks:
    """Takes Ultralytics' calls of the function that ``ours`` stands for, after comparing the two once."""

    def __init__(self, ours: Callable[..., Tensor], report: Report) -> None:
        self._ours, self._report = ours, report
        self._covered: dict[tuple[Any, ...], bool] = {}

    def __call__(self, stock: Callable[..., Tensor], protos: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        key = (protos.device, len(args), *kwargs)
        if key not in self._covered:
            spec = _head(len(protos), 1).spec
            reason = missing_kernel(protos.device, "masks", spec) or self._difference(stock, args, kwargs)
            self._covered[key] = reason is None
            self._report.record("mask assembly", reason)
        return (self._ours if self._covered[key] else stock)(protos, *args, **kwargs)

    def _difference(self, stock: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> str | None:
        upsamples = self._ours is process_mask
        if len(args) > 3 + upsamples or not kwargs.keys() <= {"shape", *["upsample"] * upsamples}:
            return "it is called with options that we do not know"
        calls = (
            [((64, 96), False), ((64, 96), True)] if upsamples else [((32, 48),), ((50, 120),), ((90, 75),)]
        )
        for options in calls:
            ours, theirs = (function(*probes.mask_batch(), *options) for function in (self._ours, stock))
            # A logit within rounding of 0 may fall either way.
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype or (ours != theirs).sum() > 2:
                return "on a test batch it gives other masks"
        return None


@functools.lru_cache(64)
def _head(prototypes: int, stride: int) -> YOLOv8Seg:
    return YOLOv8Seg(num_classes=1, strides=(stride,), reg_max=1, num_prototypes=prototypes)


def _window(grid: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the padding and the length of an image of size ``shape`` letterboxed into ``grid``."""
    scale = min(grid[0] / shape[0], grid[1] / shape[1])
    sides = [max(round(side * scale), 1) for side in shape[:2]]
    return [(whole - side, side) for whole, side in zip(grid, sides, strict=True)]
