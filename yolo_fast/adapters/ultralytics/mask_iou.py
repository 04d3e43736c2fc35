"""Our mask IoU in the segmentation validator, which would convert every mask to float32 and multiply them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from yolo_fast import ops
from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.patching import ModuleFunction, replaced_attribute
from yolo_fast.adapters.ultralytics.report import Report

_MODULE = "ultralytics.models.yolo.segment.val"
_MASK_IOU = ModuleFunction(_MODULE, "mask_iou")
_PART = "mask IoU"


class CheckedMaskIou:
    """A patch for a validator's ``update_metrics``. The first image's IoUs are compared with Ultralytics'."""

    def __init__(self, validator: Any, report: Report) -> None:
        self._validator, self._report = validator, report
        self._covered: bool | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        stock = self._validator._process_batch
        if getattr(stock, "__module__", None) != _MODULE:
            self._report.record(_PART, "the validator has a custom _process_batch")
            yield
            return
        with replaced_attribute(self._validator, "_process_batch", lambda *args: self._match(stock, *args)):
            yield

    def _match(self, stock: Callable[..., Any], preds: dict[str, Any], batch: dict[str, Any]) -> Any:
        masks = preds["masks"].flatten(1)
        if self._covered is False or not len(masks) or not len(batch["masks"]):
            return stock(preds, batch)
        if self._covered is None:
            with _MASK_IOU.replaced_by(lambda *args: self._compare(masks, *args))():
                return stock(preds, batch)
        # Ultralytics gets masks without pixels to convert, and our function reads the real ones.
        with _MASK_IOU.replaced_by(lambda _, labels, *__: ops.mask_iou(labels, masks))():
            return stock(preds | {"masks": masks[:, :0]}, batch)

    def _compare(self, masks: Tensor, stock: Callable[..., Tensor], labels: Tensor, *args: Any) -> Tensor:
        expected = stock(labels, *args)
        reason = missing_kernel(masks.device, "mask_iou")
        if reason is None and not torch.allclose(ops.mask_iou(labels, masks), expected, rtol=1e-6, atol=0):
            reason = "on the first image it gives other IoUs"
        self._covered = reason is None
        self._report.record(_PART, reason)
        if self._covered and not expected.any():  # that shows too little
            self._covered = None
        return expected
