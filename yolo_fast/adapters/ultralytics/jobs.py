"""What ``accelerate`` does to one trainer, validator or predictor, and how to undo it."""

import contextlib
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
from yolo_fast.adapters.ultralytics import criteria, nms
from yolo_fast.adapters.ultralytics.report import Report

_NMS = ModuleFunction(nms.MODULE, "non_max_suppression")


class Job:
    """Its ``owner`` is the trainer, validator or predictor. It holds no strong reference to that."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.report = weakref.proxy(owner), Report()
        self.patches: list[Patch] = []

    def undo(self) -> None:
        self.patches.clear()  # a tracker wraps the patched method, which then cannot be taken out
        unpatch_methods(self.owner)


class Inference(Job):
    """A validator or a predictor: our NMS, while it post-processes."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self.patches.append(_NMS.replaced_by(nms.CheckedNms(self.report)))

    def start(self) -> None:
        patch_method(self.owner, "postprocess", self.patches)


class Training(Job):
    """A trainer: our loss, in whichever criterion the model has when a batch comes."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._batch = contextlib.ExitStack()
        # The validation loss comes from the averaged copy of the model, which builds a criterion of its own.
        self.patches.append(lambda: self._watching(self._averaged_model()))
        patch_method(owner, "validate", self.patches)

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
