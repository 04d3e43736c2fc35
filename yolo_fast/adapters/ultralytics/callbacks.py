"""``accelerate``. Ultralytics builds a new model or validator for each job, so it works by callbacks.

They are plain functions of this module, which is how they reach the processes of a multi-GPU run.
"""

import weakref
from typing import Any, TypeVar

import torch

from yolo_fast.adapters.fallback import log
from yolo_fast.adapters.ultralytics.jobs import Prediction, Training, Validation
from yolo_fast.adapters.ultralytics.report import is_supported

Model = TypeVar("Model")

_jobs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by trainer, validator or predictor


def accelerate(model: Model) -> Model:
    """Make ``train``, ``val`` and ``predict`` of this ``ultralytics.YOLO`` use our kernels. Returns it."""
    callbacks = _callbacks(model)
    if not is_supported():
        return model
    for event, callback in _CALLBACKS:
        if callback not in callbacks[event]:
            callbacks[event].append(callback)
    if torch.cuda.device_count() > 1 and not _workers_get_callbacks():
        log.warning(
            "yolo_fast: this Ultralytics starts multi-GPU training without callbacks, so that keeps its own "
            "loss and NMS. Upgrade it, or start your script with torchrun"
        )
    return model


def restore(model: Model) -> Model:
    """Undo ``accelerate``, also in the trainer, validators and predictors that it has reached. Returns it."""
    tables = [_callbacks(model)]
    if (trainer := getattr(model, "trainer", None)) is not None:
        tables.append(trainer.callbacks)  # a copy, which its validator shares
    for callbacks in filter(None, tables):
        for event, callback in _CALLBACKS:
            # A new list, since Ultralytics is going through the old one if a callback has called us.
            callbacks[event] = [other for other in callbacks[event] if other is not callback]
        for owner in [owner for owner in _jobs if owner.callbacks is callbacks]:
            _jobs.pop(owner).undo()
    return model


def start_training_batch(trainer: Any) -> None:
    _job(trainer, Training).start_batch()


def end_training_batch(trainer: Any) -> None:
    if job := _jobs.get(trainer):
        job.end_batch()
        job.report.announce("train")


def start_validation(validator: Any) -> None:
    _job(validator, Validation).start()


def end_validation_batch(validator: Any) -> None:
    if job := _jobs.get(validator):
        job.report.announce("val")


def start_prediction(predictor: Any) -> None:
    _job(predictor, Prediction).start()


def end_prediction_batch(predictor: Any) -> None:
    if job := _jobs.get(predictor):
        job.report.announce("predict")


_CALLBACKS = (
    ("on_train_batch_start", start_training_batch),
    ("on_train_batch_end", end_training_batch),
    ("on_val_start", start_validation),
    ("on_val_batch_end", end_validation_batch),
    ("on_predict_start", start_prediction),
    ("on_predict_batch_end", end_prediction_batch),
)


def _job(owner: Any, kind: type) -> Any:
    if owner not in _jobs:
        _jobs[owner] = kind(owner)
    return _jobs[owner]


def _callbacks(model: Any) -> dict[str, list[Any]]:
    if not isinstance(getattr(model, "callbacks", None), dict):
        raise TypeError(
            f"expected an ultralytics.YOLO, got {type(model).__name__}. In a loop of your own, "
            "set model.criterion = criterion(model)"
        )
    return model.callbacks


def _workers_get_callbacks() -> bool:
    from ultralytics.utils.dist import generate_ddp_file

    return "callbacks" in generate_ddp_file.__code__.co_names
