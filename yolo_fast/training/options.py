"""What decides a run's result. A checkpoint stores it, and the command line is made from it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from yolo_fast.data.augment import Augmentation

DEFAULT_MODEL = "yolov8-small"
DEFAULT_EPOCHS = 100


def _option(default: Any, kind: type, text: str, *limits: Any) -> Any:
    """A field, with its help text and either its choices or its least and greatest value."""
    return field(default=default, metadata={"kind": kind, "help": text, "limits": limits})


@dataclass(frozen=True)
class Options:
    """Those that ``train`` and ``pretrain`` share."""

    epochs: int | None = _option(None, int, f"how long to train (default {DEFAULT_EPOCHS})", 1, 10**6)
    minutes: float | None = _option(None, float, "train for this long instead", 1e-6, 10**6)
    batch_size: int = _option(16, int, "images per step, over all processes", 1, 2**16)
    size: int | None = _option(None, int, "the input's long side (default: the model's)", 16, 2**14)
    schedule: str = _option("linear", str, "paper: SGD at the rates of the head's paper", "linear", "paper")
    learning_rate: float | None = _option(None, float, "the peak rate (default: the schedule's)", 1e-12, 1e12)
    warmup: float = _option(0.03, float, "the share of the run over which the rate rises", 0, 1)
    precision: str = _option(
        "auto", str, "auto: a half type where the hardware has one", "auto", "float32", "bfloat16", "float16"
    )
    batch_norm: bool = _option(True, bool, "batch norm in a model that is built by name, without --weights")
    seed: int = _option(0, int, "of the weights, the order and the augmentation", 0, 2**32 - 1)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, kind, limits = (
                getattr(self, option.name),
                option.metadata["kind"],
                option.metadata["limits"],
            )
            if value is None and option.default is None:
                continue
            if kind is str and not limits:
                holds, expected = isinstance(value, str), "a name"
            elif kind is str:
                holds, expected = value in limits, f"one of {', '.join(limits)}"
            elif kind is bool:
                holds, expected = isinstance(value, bool), "True or False"
            else:
                holds = (
                    isinstance(value, int | kind) and math.isfinite(value) and limits[0] <= value <= limits[1]
                )
                expected = (
                    f"{'an integer' if kind is int else 'a number'} from {limits[0]:g} to {limits[1]:g}"
                )
            if not holds:
                raise ValueError(f"{option.name} must be {expected}, got {value!r}")
            # A NumPy float would not load from a checkpoint.
            object.__setattr__(self, option.name, kind(value))
        if self.epochs is not None and self.minutes is not None:
            raise ValueError("give epochs or minutes, not both")

    def progress(self, epochs: float, seconds: float, reserved: float) -> float:
        """The share of the run done after so many epochs and seconds, with ``reserved`` seconds to keep."""
        if not self.minutes:
            return epochs / (self.epochs or DEFAULT_EPOCHS)
        available = 60 * self.minutes - reserved
        return seconds / available if available > 0 else 1.0


@dataclass(frozen=True)
class PretrainingOptions(Options):
    """The options of ``pretrain``."""

    final_size: int | None = _option(
        None, int, "the input's side in the last epochs (default: twice --size for YOLOv2)", 16, 2**14
    )


@dataclass(frozen=True)
class DetectionOptions(Options):
    """The options of ``train``."""

    backbone: str | None = _option(
        None, str, "start from this timm model's trained weights, such as resnet18.a1_in1k"
    )
    multi_scale: bool = _option(False, bool, "a new input size every 10 steps, from 0.75 to 1.5 times --size")
    anchors: str = _option(
        "auto", str, "auto: fit them to the data, unless --weights is given", "auto", "fit", "keep"
    )
    flip: float = _option(Augmentation.flip, float, "the chance of a mirror image", 0, 1)
    scale: float = _option(Augmentation.scale, float, "zoom in or out by up to 1 + this", 0, 1)
    stretch: float = _option(Augmentation.stretch, float, "change the aspect ratio by up to 1 + this", 0, 1)
    shift: float = _option(Augmentation.shift, float, "move by up to this share of the input", 0, 1)
    hue: float = _option(Augmentation.hue, float, "turn colours by up to this share of the wheel", 0, 1)
    saturation: float = _option(Augmentation.saturation, float, "change saturation by up to 1 + this", 0, 1)
    exposure: float = _option(Augmentation.exposure, float, "change brightness by up to 1 + this", 0, 1)
    mosaic: float = _option(Augmentation.mosaic, float, "the chance that four images share the input", 0, 1)

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(**{option.name: getattr(self, option.name) for option in fields(Augmentation)})
