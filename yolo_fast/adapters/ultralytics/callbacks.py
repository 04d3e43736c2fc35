"""``accelerate``. The host builds a new model or validator for each job, so it works by callbacks.

They are plain functions of this module, which is how they reach the processes of a multi-GPU run.
"""

import functools
from typing import Any, TypeVar

import torch

from yolo_fast.adapters.hosts import Switch, divert, log, undivert, unwrap
from yolo_fast.adapters.ultralytics.loss import NotCovered, or_keep_the_hosts, speed_up
from yolo_fast.adapters.ultralytics.nms import CheckedNms, host_module

Model = TypeVar("Model")

_switch = functools.cache(Switch)


def accelerate(model: Model) -> Model:
    """Make ``train``, ``val`` and ``predict`` of this ``ultralytics.YOLO`` use our loss and NMS."""
    for event, callback in _CALLBACKS:
        if callback not in _callbacks(model)[event]:
            _callbacks(model)[event].append(callback)
    if torch.cuda.device_count() > 1 and not _workers_get_callbacks():
        log.warning(
            "yolo_fast: this Ultralytics starts multi-GPU training without callbacks, so that keeps its own "
            "loss and NMS. Upgrade it, or start your script with torchrun"
        )
    return model


def restore(model: Model) -> Model:
    """Undo ``accelerate``. Returns ``model``."""
    for event, callback in _CALLBACKS:
        if callback in _callbacks(model)[event]:
            _callbacks(model)[event].remove(callback)
    undivert(getattr(model, "predictor", None), "postprocess")
    return model


def use_our_loss(trainer: Any) -> None:
    # The validation loss comes from the averaged copy of the model, which has a criterion of its own.
    models = unwrap(trainer.model), getattr(trainer.ema, "ema", None)
    with or_keep_the_hosts():
        for model in (model for model in models if model is not None):
            criterion = getattr(model, "criterion", None)
            if criterion is None and not hasattr(model, "init_criterion"):
                raise NotCovered(f"{type(model).__name__} has no criterion")
            model.criterion = speed_up(model.init_criterion() if criterion is None else criterion)


def use_our_nms(predictor_or_validator: Any) -> None:
    divert(predictor_or_validator, "postprocess", _switch(host_module(), "non_max_suppression"), CheckedNms())


_CALLBACKS = (
    ("on_train_start", use_our_loss),
    ("on_val_start", use_our_nms),
    ("on_predict_start", use_our_nms),
)


def _callbacks(model: Any) -> dict[str, list[Any]]:
    if not isinstance(getattr(model, "callbacks", None), dict):
        raise TypeError(
            f"expected an ultralytics.YOLO, got {type(model).__name__}. In a loop of your own, "
            "set model.criterion = DetectionLoss(model)"
        )
    return model.callbacks


def _workers_get_callbacks() -> bool:
    from ultralytics.utils.dist import generate_ddp_file

    return "callbacks" in generate_ddp_file.__code__.co_names
