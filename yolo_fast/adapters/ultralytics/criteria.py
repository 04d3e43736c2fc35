"""Making one of Ultralytics' criteria use our loss.

The criterion stays the object that Ultralytics built. Only its class changes, to a subclass that overrides
``loss``, so that programs can go on reading and changing it, and so that it can be changed back.
"""

import contextlib
import copy
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from yolo_fast.adapters.patching import replaced_attribute, unwrap
from yolo_fast.adapters.ultralytics.checked_loss import ATTRIBUTE, CheckedLoss
from yolo_fast.adapters.ultralytics.report import Report, is_supported
from yolo_fast.adapters.ultralytics.tasks import TASKS
from yolo_fast.adapters.ultralytics.tasks.detect import Batch

_BRANCHES = ("one2many", "one2one")
_TWO_BRANCHES = ("E2ELoss", "E2EDetectLoss")

_subclasses: dict[tuple[type, type], type] = {}


def criterion(model: Any) -> Any:
    """A drop-in for ``model.init_criterion()``, whatever the task. ``model`` is a network or a ``YOLO``.

    It is that criterion, using our loss where that is covered. Otherwise one warning says why.
    """
    network = unwrap(model)
    if not hasattr(type(network), "init_criterion") and isinstance(
        getattr(network, "model", None), nn.Module
    ):
        network = network.model
    if not hasattr(network, "init_criterion"):
        raise TypeError(f"expected one of Ultralytics' models, got {type(model).__name__}")
    with _args_as_attributes(network):
        built = network.init_criterion()
    return take_over(built, Report()) if is_supported() else built


def take_over(criterion: Any, report: Report) -> Any:
    """Make ``criterion``, or each of its two branches, use our loss if it is a stock one. Returns it."""
    for branch in _branches(criterion):
        if checked := _checked_loss(branch):
            if checked.covered:
                report.record("loss")
        elif _is_stock(type(branch)) and type(branch).__name__ in TASKS:
            setattr(branch, ATTRIBUTE, CheckedLoss(type(branch), report))
            branch.__class__ = _subclass(Accelerated, type(branch))
        else:
            report.record("loss", f"{type(branch).__name__} is not covered")
    return criterion


def release(criterion: Any, report: Report) -> None:
    """Undo the ``take_over`` that had this ``report``."""
    for branch in _branches(criterion):
        if (checked := _checked_loss(branch)) and checked.report is report:
            branch.__class__ = vars(branch).pop(ATTRIBUTE).stock


class Accelerated:
    """Comes before a stock criterion's class. It pickles as that class, to open without yolo_fast."""

    def loss(self, preds: Batch, batch: Batch) -> tuple[Tensor, Any]:
        if checked := _checked_loss(self):
            return checked(self, preds, batch)
        return super().loss(preds, batch)  # type: ignore[misc]  # a program built it as type(criterion)(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = object.__new__(next(filter(_is_stock, type(self).__mro__)))
        vars(plain).update({name: value for name, value in vars(self).items() if name != ATTRIBUTE})
        return copy.copy, (plain,)


class DetectionLoss(Accelerated):
    """A drop-in for ``v8DetectionLoss``, also as the ``loss_fn`` of ``E2ELoss`` or for a two-branch model."""

    def __init__(self, model: Any, tal_topk: int = 10, tal_topk2: int | None = None) -> None:
        from ultralytics.utils.loss import E2ELoss, v8DetectionLoss

        if not isinstance(self, v8DetectionLoss):  # a base class that cannot be imported with this module
            self.__class__ = _subclass(type(self), v8DetectionLoss)
        model, report = unwrap(model), Report()
        with _args_as_attributes(model):
            v8DetectionLoss.__init__(self, model, tal_topk, tal_topk2)
            pair = E2ELoss(model) if getattr(model.model[-1], "one2one_cv2", None) is not None else None
        setattr(self, ATTRIBUTE, CheckedLoss(v8DetectionLoss, report))
        # What it stands for once it is called with both branches.
        self._two_branches = SimpleNamespace(criterion=pair and take_over(pair, report), used=False)

    def __call__(self, preds: Any, batch: Batch) -> tuple[Tensor, Any]:
        """The (box, class, distance) losses of the whole batch ``[3]``, and their detached means."""
        preds, both = preds[1] if isinstance(preds, tuple) else preds, self._two_branches
        if both.criterion is None or _BRANCHES[0] not in preds:
            return self.loss(preds, batch)
        both.used = True
        return both.criterion(preds, batch)

    def update(self) -> None:
        """After each epoch, shift a two-branch model's weight to its one-to-one branch."""
        if self._two_branches.criterion is not None:
            self._two_branches.criterion.update()

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (copy.copy, (self._two_branches.criterion,)) if self._two_branches.used else super().__reduce__()
        )


def _subclass(ours: type, stock: type) -> type:
    if (ours, stock) not in _subclasses:
        _subclasses[ours, stock] = type(stock.__name__, (ours, stock), {"__module__": __name__})
    return _subclasses[ours, stock]


def _is_stock(cls: type) -> bool:
    """By where it was defined, since a program may rebind a stock class's name to a subclass."""
    return cls.__module__ == "ultralytics.utils.loss"


def _checked_loss(criterion: Any) -> CheckedLoss | None:
    return getattr(criterion, ATTRIBUTE, None) if isinstance(criterion, Accelerated) else None


def _branches(criterion: Any) -> list[Any]:
    if _is_stock(type(criterion)) and type(criterion).__name__ in _TWO_BRANCHES:
        return [getattr(criterion, name) for name in _BRANCHES]
    return [criterion]


def _args_as_attributes(model: Any) -> contextlib.AbstractContextManager[None]:
    """A criterion reads ``model.args.box``, but in a model that no trainer has set up, ``args`` is a dict."""
    if isinstance(getattr(model, "args", None), dict):
        return replaced_attribute(model, "args", SimpleNamespace(**model.args))
    return contextlib.nullcontext()
