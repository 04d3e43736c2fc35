"""How the weights follow their gradients, and how the rate changes over a run."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from yolo_fast.heads import Head
from yolo_fast.models import Network
from yolo_fast.training.options import Options

RATE = 4e-3
FULL_RATE_INPUTS = 1024  # a layer with more inputs to each output learns at a rate lower in proportion
BACKBONE_SHARE = 0.1  # of the rate, for a timm backbone: the full rate would undo what it has learnt
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 10.0


# Darknet-19 as a classifier. It has no drops: its rate falls with a power of 4.
_CLASSIFIER_SCHEDULE: tuple[float, tuple[float, ...]] = (1e-1, ())


def learning_rate(options: Options, head: Head | None, progress: float) -> float:
    """The rate after this share of the run, for this head or for a classifier."""
    rise = 0.1 + 0.9 * progress / options.warmup if progress < options.warmup else 1.0
    if options.schedule == "linear":
        return (options.learning_rate or RATE) * rise * (1 - 0.99 * progress)
    if head is None:
        rate, drops = _CLASSIFIER_SCHEDULE
    elif head.paper_schedule:
        rate, drops = head.paper_schedule
    else:
        raise ValueError(f"the paper schedule is for YOLOv1, v2 and v3, not for {head.kind}")
    fall = 0.1 ** sum(progress >= drop for drop in drops) if drops else (1 - progress) ** 4
    return (options.learning_rate or rate) * rise * fall


def _groups(parameters: list[nn.Parameter], options: Options, share: float) -> list[dict[str, Any]]:
    """Parameter groups, each with its ``share`` of the rate. Biases and norms' scales do not decay."""
    vectors = {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0, "share": share}
    matrices = defaultdict(list)
    for matrix in (p for p in parameters if p.dim() > 1):
        # Adam moves every weight about equally, so a layer's output moves with its number of inputs.
        factor = 1.0 if options.schedule == "paper" else min(1.0, FULL_RATE_INPUTS / matrix[0].numel())
        matrices[share * factor].append(matrix)
    return [vectors, *({"params": members, "share": share} for share, members in matrices.items())]


class Optimiser:
    """AdamW, or the papers' SGD. Gradients are clipped, and under float16 the loss is scaled."""

    def __init__(self, network: Network, options: Options, dtype: torch.dtype) -> None:
        self._options, self._head = options, network.head
        self._parameters = list(network.parameters())
        self.rate = learning_rate(options, self._head, 0)
        backbone = network.backbone_parameters()
        in_backbone = set(backbone)
        groups = _groups([p for p in self._parameters if p not in in_backbone], options, 1.0)
        if backbone:
            groups += _groups(backbone, options, 1.0 if options.schedule == "paper" else BACKBONE_SHARE)
        self._inner: torch.optim.Optimizer
        if options.schedule == "paper":
            self._inner = torch.optim.SGD(groups, self.rate, momentum=0.9, weight_decay=5e-4)
        else:
            self._inner = torch.optim.AdamW(
                groups, self.rate, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
            )
        self._scaler = torch.amp.GradScaler(self._parameters[0].device.type, enabled=dtype == torch.float16)

    def step(self, loss: Tensor, progress: float) -> None:
        self.rate = learning_rate(self._options, self._head, progress)
        for group in self._inner.param_groups:
            group["lr"] = self.rate * group["share"]
        self._inner.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._inner)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self._scaler.step(self._inner)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self._inner.state_dict(), "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any], most_steps: int) -> None:
        """Raise unless ``state`` is this optimiser's after ``most_steps`` or fewer.

        Torch checks none of this, and its fused AdamW reads past the end of a tensor that is too small.
        """
        stored, groups = state["optimiser"], self._inner.state_dict()["param_groups"]
        if _settings(stored["param_groups"]) != _settings(groups):
            raise ValueError("its optimiser's settings are not those of its options and network")
        parameters = dict(enumerate(p for group in self._inner.param_groups for p in group["params"]))
        if not stored["state"].keys() <= parameters.keys():
            raise ValueError("its optimiser has other weights than its network")
        moments = {at: self._checked(each, parameters[at]) for at, each in stored["state"].items()}
        if any(not 0 <= each.get("step", 1) <= most_steps for each in moments.values()):
            raise ValueError("its optimiser's steps do not fit the epochs of its history")
        self._inner.load_state_dict({"state": moments, "param_groups": groups})
        if scaler := state["scaler"]:  # empty if the run began on a machine that did not need one
            scale, steps = float(scaler["scale"]), int(scaler["_growth_tracker"])
            if not (0 < scale < math.inf and 0 <= steps <= most_steps):
                raise ValueError(f"its loss scale cannot be {scale} for {steps} steps")
            self._scaler.load_state_dict(
                self._scaler.state_dict() | {"scale": scale, "_growth_tracker": steps}
            )

    def _checked(self, stored: dict[str, Tensor], parameter: Tensor) -> dict[str, Any]:
        """One parameter's moments, in its own type and memory format."""
        is_sgd = self._options.schedule == "paper"
        moments: dict[str, Any] = {} if is_sgd else {"step": float(stored["step"])}
        for name in ["momentum_buffer"] if is_sgd else ["exp_avg", "exp_avg_sq"]:
            moment, least = stored[name], 0 if name == "exp_avg_sq" else -math.inf
            if moment.shape != parameter.shape or not (moment.isfinite() & (moment >= least)).all():
                raise ValueError(f"its optimiser's {name} does not fit a weight of {list(parameter.shape)}")
            moments[name] = torch.empty_like(parameter).copy_(moment)
        return moments


def _settings(groups: list[dict[str, Any]]) -> list[list[Any]]:
    """What decides the updates, less the rate, which each step sets."""
    keys = ("params", "share", "weight_decay", "betas", "eps", "momentum")
    return [[group.get(key) for key in keys] for group in groups]
