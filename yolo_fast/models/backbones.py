"""Image classifiers from timm as a detector's backbone. timm is imported only when one is used."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolo_fast import extras

_TRIAL_SIZE = (128, 192)  # not square, and no model's own, so that a model of one input size fails


class Summary(NamedTuple):
    """What a timm model takes and gives."""

    mean: tuple[float, ...]  # of the RGB input in [0, 1] that it was trained on
    std: tuple[float, ...]
    maps: dict[int, tuple[int, int]]  # by stride: a feature map's index in timm, and its channels


class TimmFeatures(nn.Module):
    """Normalises images as a timm model expects, and gives the list of its feature maps at ``indices``."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, indices: Sequence[int], mean: Sequence[float], std: Sequence[float]):
        super().__init__()
        self.name, self.indices = name, tuple(indices)
        self.model = _create(name, out_indices=self.indices)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model((images - self.mean) / self.std)


class Pick(nn.Module):
    """One tensor of a list."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return maps[self.index]


@functools.lru_cache(maxsize=16)
def summarise(name: str) -> Summary:
    """Run the untrained model once, to find the feature maps whose size is the input's over their stride."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():  # or a seed's weights would depend on the cache
        model = _create(name).eval()
        try:
            outputs = model(torch.zeros(1, 3, *_TRIAL_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"the backbone {name} takes images of one size only: {error!s:.200}") from error
    info, maps = model.feature_info, {}
    for index, stride, channels, output in zip(
        info.out_indices, info.reduction(), info.channels(), outputs, strict=True
    ):
        if output.shape[1:] == (channels, *(side // stride for side in _TRIAL_SIZE)):
            maps[stride] = (index, channels)
    return Summary(tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"]), maps)


@functools.lru_cache(maxsize=16)
def count_weights(name: str, indices: tuple[int, ...]) -> int:
    with torch.device("meta"):  # allocates nothing
        return sum(parameter.numel() for parameter in _create(name, out_indices=indices).parameters())


def load_backbone_weights(network: nn.Module) -> None:
    """Fill a network's timm backbone with its published weights, which timm downloads once and keeps."""
    backbones = [module for module in network.modules() if isinstance(module, TimmFeatures)]
    if not backbones:
        raise ValueError("this network has no timm backbone: build it with backbone=NAME")
    for backbone in backbones:
        trained = _create(backbone.name, out_indices=backbone.indices, pretrained=True)
        backbone.model.load_state_dict(trained.state_dict())


def _create(name: str, pretrained: bool = False, **options: Any) -> Any:
    timm = extras.require("timm", f"the backbone {name!r:.100}", "timm")
    # With a prefix such as hf-hub:, timm would fetch a description, even to open a checkpoint.
    if not isinstance(name, str) or ":" in name or not timm.is_model(name):
        raise ValueError(
            f"timm has no model {name!r:.100}: give a name such as resnet18.a1_in1k, "
            "from timm.list_models(pretrained=True)"
        )
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, **options)
    except Exception as error:  # timm, the hub's client and its HTTP library raise many kinds
        problem = "load the trained weights of" if pretrained else "take feature maps from"
        raise ValueError(f"timm could not {problem} {name}: {error!s:.400}") from error
