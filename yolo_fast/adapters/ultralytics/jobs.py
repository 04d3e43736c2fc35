"""What ``accelerate`` does to one trainer, validator or predictor, and how to undo it."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from yolo_fast.adapters.patching import (
    ModuleFunction,
    Patch,
    patch_method,
    replaced_attribute,
    unpatch_methods,
    unwrap,
)
from yolo_fast.adapters.ultralytics import criteria, masks, nms
from yolo_fast.adapters.ultralytics.mask_iou import CheckedMaskIou
from yolo_fast.adapters.ultralytics.report import Report

_NMS = ModuleFunction(nms.MODULE, "non_max_suppression")
_MASKS: dict[Any, ModuleFunction] = {
    ours: ModuleFunction(masks.MODULE, ours.__name__)
    for ours in (masks.process_mask, masks.process_mask_native)
}


class Job:
    """Its ``owner`` is the trainer, validator or predictor. It holds no strong reference to that."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.report = weakref.proxy(owner), Report()
        self.patches: dict[str, list[Patch]] = {}  # by the owner's method that runs inside them

    def start(self) -> None:
        for name, patches in self.patches.items():
            patch_method(self.owner, name, patches)

    def undo(self) -> None:
        for patches in self.patches.values():
            patches.clear()  # a tracker wraps the patched method, which then cannot be taken out
        unpatch_methods(self.owner)


class Prediction(Job):
    """A predictor: our NMS and mask assembly, while it post-processes."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self.patches["postprocess"] = [_NMS.replaced_by(nms.CheckedNms(self.report))]
        if owner.args.task == "segment":
            for ours, function in _MASKS.items():
                self.patches["postprocess"].append(
                    function.replaced_by(masks.CheckedMasks(ours, self.report))
                )


class Validation(Job):
    """A validator: our NMS and mask assembly, and then our mask IoU."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self.patches["postprocess"] = [_NMS.replaced_by(nms.CheckedNms(self.report))]
        if owner.args.task == "segment":
            self._checked = {ours.__name__: masks.CheckedMasks(ours, self.report) for ours in _MASKS}
            self.patches["postprocess"].append(self._our_masks)
            self.patches["update_metrics"] = [CheckedMaskIou(self.owner, self.report)]

    def _our_masks(self) -> contextlib.AbstractContextManager[None]:
        """The validator keeps its choice of the two functions as ``process``."""
        stock: Any = getattr(self.owner, "process", None)
        checked = self._checked.get(getattr(stock, "__name__", ""))
        if checked is None:
            self.report.record("mask assembly", "the validator has a custom one")
            return contextlib.nullcontext()
        return replaced_attribute(self.owner, "process", functools.partial(checked, stock))


class Training(Job):
    """A trainer: our loss, in whichever criterion the model has when a batch comes."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._batch = contextlib.ExitStack()
        # The validation loss comes from the averaged copy of the model, which builds a criterion of its own.
        self.patches["validate"] = [lambda: self._watching(self._averaged_model())]
        self.start()

    def start_batch(self) -> None:
        self._batch.close()  # a batch that ran out of memory has no end
        self._batch.enter_context(self._watching(unwrap(self.owner.model)))

    def end_batch(self) -> None:
        self._batch.close()

    def undo(self) -> None:
        super().undo()
        self._batch.close()
        for model in (unwrap(self.owner.model), self._averaged_model()):
            criteria.release(getattr(model, "criterion", None), self.report)

    def _averaged_model(self) -> Any:
        return unwrap(getattr(self.owner.ema, "ema", None))

    @contextlib.contextmanager
    def _watching(self, model: Any) -> Iterator[None]:
        """Take over the model's criterion as soon as there is one.

        We never build it. Ultralytics does so inside the first batch, and which one it builds depends on
        that batch and on what callbacks have done until then. One that does not come from
        ``init_criterion`` runs its first batch unchanged.
        """
        build = getattr(model, "init_criterion", None)
        if self._take_over(model) or build is None:
            yield
            return
        with replaced_attribute(model, "init_criterion", lambda: criteria.take_over(build(), self.report)):
            yield
        self._take_over(model)

    def _take_over(self, model: Any) -> bool:
        criterion = getattr(model, "criterion", None)
        if criterion is not None:
            criteria.take_over(criterion, self.report)
        return criterion is not None
