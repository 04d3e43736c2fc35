"""Our mask assembly behind the interfaces of Ultralytics' ``process_mask`` and ``process_mask_native``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolo_fast import backends
from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.ultralytics import probes
from yolo_fast.adapters.ultralytics.report import Report
from yolo_fast.geometry import check_image_size, show
from yolo_fast.heads.v8_seg import YOLOv8Seg, check_sides
from yolo_fast.ops.library import KERNEL_TYPES, check_tensors
from yolo_fast.ops.masks import assemble

MODULE = "ultralytics.utils.ops"
_SPEC = YOLOv8Seg().spec  # every head for masks assembles them alike


def process_mask(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool = False
) -> Tensor:
    """uint8 masks of one image of size ``shape``, from ``protos [P, h, w]`` and coefficients ``[n, P]``."""
    if not masks_in.shape[0]:
        return _no_masks(protos, shape if upsample else protos.shape[1:])
    return _assemble(protos[None], masks_in.T[None], bboxes[None], shape, upsample)[0]


def process_mask_native(protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]) -> Tensor:
    """``process_mask`` for an original image of size ``shape``, which was letterboxed into the input.

    Ultralytics first enlarges the logits until the padding is a whole number of cells. Enlarging is linear,
    so it can be done to the prototypes, or to the logits where those are fewer.
    """
    count, (channels, *grid) = masks_in.shape[0], protos.shape
    if not count:
        return _no_masks(protos, shape)
    pads = [pad for pad, _ in _window([4 * side for side in grid], shape)]
    factor = 1 if all(pad % 8 == 0 for pad in pads) else 2 if all(pad % 4 == 0 for pad in pads) else 4
    if factor > 1 and count < channels:  # each detection is then an image with one prototype
        planes = (masks_in.float() @ protos.float().flatten(1)).view(count, 1, *grid)
        coefficients, boxes = planes.new_ones(count, 1, 1), bboxes[:, None]
    else:
        planes, coefficients, boxes = protos[None], masks_in.T[None], bboxes[None]
    if factor > 1:
        planes = functional.interpolate(planes.float(), scale_factor=factor, mode="bilinear")
    rows, columns = (slice(pad // 2, pad // 2 + side) for pad, side in _window(planes.shape[2:], shape))
    return _assemble(planes[..., rows, columns], coefficients, boxes, shape, True).flatten(0, 1)


def _no_masks(like: Tensor, size: Sequence[int]) -> Tensor:
    return like.new_empty(0, size[0], size[1], dtype=torch.uint8)


def _assemble(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, shape: Sequence[int], upsample: bool
) -> Tensor:
    """Masks ``[N, K, H, W]`` of ``prototypes [N, P, h, w]``, ``coefficients [N, P, K]`` and their boxes."""
    (batch, channels, count), device = coefficients.shape, prototypes.device
    if prototypes.dim() != 4 or prototypes.shape[1] != channels or boxes.shape != (batch, count, 4):
        given = show([prototypes.shape[1:], coefficients.mT.shape[1:], boxes.shape[1:]])
        raise ValueError(
            f"prototypes, coefficients and boxes must be [P, h, w], [n, P] and [n, 4], got {given}"
        )
    check_sides("the prototypes", prototypes.shape[2:])
    tensors = [x if x.dtype in KERNEL_TYPES else x.float() for x in (coefficients, prototypes, boxes)]
    check_tensors("coefficients and boxes", tensors, device)
    indices = torch.arange(count, device=device).expand(batch, count)
    kernels, size = (
        backends.kernels(None, device, "masks", _SPEC),
        check_image_size((int(shape[0]), int(shape[1]))),
    )
    return assemble(kernels, tensors[0], tensors[1], tensors[2], indices, size, upsample)


class CheckedMasks:
    """Takes Ultralytics' calls of the function that ``ours`` stands for, after comparing the two once."""

    def __init__(self, ours: Callable[..., Tensor], report: Report) -> None:
        self._ours, self._report = ours, report
        self._covered: dict[tuple[Any, ...], bool] = {}

    def __call__(self, stock: Callable[..., Tensor], protos: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        key = (protos.device, len(args), *kwargs)
        if key not in self._covered:
            reason = missing_kernel(protos.device, "masks", _SPEC) or self._difference(stock, args, kwargs)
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


def _window(grid: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the padding and the length of an image of size ``shape`` letterboxed into ``grid``."""
    scale = min(grid[0] / shape[0], grid[1] / shape[1])
    sides = [max(round(side * scale), 1) for side in shape[:2]]
    return [(whole - side, side) for whole, side in zip(grid, sides, strict=True)]
