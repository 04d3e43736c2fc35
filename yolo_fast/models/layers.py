"""Layers as plain data. Each knows the shape of its output, and builds its module.

A layer reads its ``sources``: a negative number counts back from it, any other number is a position in the
network, and a string is the latest ``Mark`` of that name.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

from yolo_fast.models import backbones, modules

Sources = Sequence[int | str]
# In place of a number of filters: as many as the head needs on this level, for this part of its output.
Part = Literal["all", "box", "class"]


class Shape(NamedTuple):
    """Of a layer's output, for one image."""

    channels: int
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.channels} x {self.rows} x {self.columns}"


@dataclass(frozen=True)
class Layer:
    """The base of all layers, which passes its input on."""

    @property
    def reads(self) -> Sources:
        return getattr(self, "sources", (-1,))

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]

    def weights(self, x: Shape, y: Shape) -> int:
        """The most values that its module holds."""
        return 0

    def build(self, x: Shape, y: Shape) -> nn.Module:
        """The module that turns a first input of shape ``x`` into an output of shape ``y``."""
        return nn.Identity()


@dataclass(frozen=True)
class Mark(Layer):
    """Names the previous layer's output. ``"backbone"`` is where a network's classifier form ends."""

    name: str


@dataclass(frozen=True)
class Output(Layer):
    """The previous layer's output is the head's next level."""


@dataclass(frozen=True)
class Weighted(Layer):
    """The base of the layers that choose their number of channels."""

    filters: int | Part


@dataclass(frozen=True)
class Conv(Weighted):
    """A convolution, then batch norm if it has one, then the activation."""

    size: int = 3
    stride: int = 1
    groups: int = 1
    padding: int | None = None  # size // 2 by default
    batch_norm: bool = True
    activation: str = "leaky"

    @property
    def margin(self) -> int:
        return self.size // 2 if self.padding is None else self.padding

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        x, filters = inputs[0], int(self.filters)
        if x.channels % self.groups or filters % self.groups:
            raise ValueError(
                f"{self.groups} groups do not divide {x.channels} channels and {filters} filters"
            )
        return _slide(x, filters, self.size, self.stride, 2 * self.margin)

    def weights(self, x: Shape, y: Shape) -> int:
        return y.channels * (x.channels // self.groups * self.size**2 + 4)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        conv = nn.Conv2d(
            x.channels, y.channels, self.size, self.stride, self.margin, 1, self.groups, not self.batch_norm
        )
        return _block(conv, nn.BatchNorm2d(y.channels) if self.batch_norm else None, self.activation)


@dataclass(frozen=True)
class Linear(Weighted):
    """Fully connected, over its input in channel, row, column order. The output is ``filters`` x 1 x 1."""

    batch_norm: bool = False
    activation: str = "leaky"

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return Shape(int(self.filters), 1, 1)

    def weights(self, x: Shape, y: Shape) -> int:
        return y.channels * (math.prod(x) + 4)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        linear = nn.Linear(math.prod(x), y.channels, not self.batch_norm)
        block = _block(linear, nn.BatchNorm1d(y.channels) if self.batch_norm else None, self.activation)
        return nn.Sequential(nn.Flatten(), *block, nn.Unflatten(1, tuple(y)))


@dataclass(frozen=True)
class Local(Weighted):
    """Locally connected."""

    size: int = 3
    stride: int = 1
    padding: int = 1
    activation: str = "leaky"

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return _slide(inputs[0], int(self.filters), self.size, self.stride, 2 * self.padding)

    def weights(self, x: Shape, y: Shape) -> int:
        return math.prod(y) * (x.channels * self.size**2 + 1)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        local = modules.LocallyConnected(x.channels, y, self.size, self.stride, self.padding)
        return nn.Sequential(local, modules.ACTIVATIONS[self.activation]())


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Batch norm on its own."""

    def weights(self, x: Shape, y: Shape) -> int:
        return 4 * y.channels

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return nn.BatchNorm2d(x.channels)


@dataclass(frozen=True)
class MaxPool(Layer):
    """The maximum of each window, with darknet's padding."""

    size: int = 2
    stride: int = 2
    padding: int | None = None  # on both sides together, the larger half last; size - 1 by default

    @property
    def margins(self) -> tuple[int, int]:
        total = self.size - 1 if self.padding is None else self.padding
        return total // 2, total - total // 2

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if max(self.margins) >= self.size:
            raise ValueError(f"a padding of {self.padding} leaves windows of size {self.size} empty")
        return _slide(inputs[0], inputs[0].channels, self.size, self.stride, sum(self.margins))

    def build(self, x: Shape, y: Shape) -> nn.Module:
        before, after = self.margins
        if before == after <= self.size // 2:
            return nn.MaxPool2d(self.size, self.stride, before)
        if (self.size, self.stride, before, after) == (2, 2, 0, 1):
            return nn.MaxPool2d(2, ceil_mode=True)  # the same, without a padded copy
        padding = nn.ConstantPad2d((before, after, before, after), -math.inf)
        return nn.Sequential(padding, nn.MaxPool2d(self.size, self.stride))


@dataclass(frozen=True)
class AveragePool(Layer):
    """The mean over all positions."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return Shape(inputs[0].channels, 1, 1)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return nn.AdaptiveAvgPool2d(1)


@dataclass(frozen=True)
class Upsample(Layer):
    """Repeats each value ``stride`` times along both sides."""

    stride: int = 2

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return Shape(inputs[0].channels, inputs[0].rows * self.stride, inputs[0].columns * self.stride)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return nn.Upsample(scale_factor=self.stride)


@dataclass(frozen=True)
class Reorg(Layer):
    """YOLOv2's passthrough: ``stride`` x ``stride`` positions become channels."""

    stride: int = 2

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        x, s = inputs[0], self.stride
        if x.channels % (s * s) or x.rows % s or x.columns % s:
            raise ValueError(f"a stride of {s} does not divide its input of {x}")
        return Shape(x.channels * s * s, x.rows // s, x.columns // s)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return modules.Passthrough(self.stride)


@dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes each value with this probability, in training."""

    probability: float = 0.5

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return nn.Dropout(self.probability)


@dataclass(frozen=True)
class Route(Layer):
    """Joins the channels of its sources, or of slice ``group`` of ``groups`` of each."""

    sources: Sources
    groups: int = 1
    group: int = 0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        _check_one_size(inputs)
        if self.group >= self.groups or any(x.channels % self.groups for x in inputs):
            raise ValueError(f"its inputs have no slice {self.group} of {self.groups} equal ones")
        return inputs[0]._replace(channels=sum(x.channels for x in inputs) // self.groups)

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return modules.Concatenate(self.groups, self.group)


@dataclass(frozen=True)
class Shortcut(Layer):
    """Adds two or more sources. As in darknet, the others are cut or padded to the first one's channels."""

    sources: Sources
    activation: str = "linear"

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        _check_one_size(inputs)
        return inputs[0]

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return modules.Add(modules.ACTIVATIONS[self.activation]())


@dataclass(frozen=True)
class Scale(Layer):
    """Multiplies its first source by its second, which has a factor ``per`` channel, position or value."""

    sources: Sources
    per: Literal["channel", "position", "value"] = "channel"
    activation: str = "linear"

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        x, factors = inputs
        needed = {"channel": Shape(x.channels, 1, 1), "position": x._replace(channels=1), "value": x}[
            self.per
        ]
        if factors != needed:
            raise ValueError(f"a factor per {self.per} of {x} needs an input of {needed}, got {factors}")
        return x

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return modules.Multiply(modules.ACTIVATIONS[self.activation]())


@dataclass(frozen=True)
class Backbone(Layer):
    """A timm model's feature maps, which only ``Feature`` layers can read. Its shape is the image's."""

    name: str
    indices: Sequence[int]  # of the maps, in timm's numbering
    mean: Sequence[float]
    std: Sequence[float]

    def weights(self, x: Shape, y: Shape) -> int:
        return backbones.count_weights(self.name, tuple(self.indices))

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return backbones.TimmFeatures(self.name, self.indices, self.mean, self.std)


@dataclass(frozen=True)
class Feature(Layer):
    """The map at place ``index`` among those of a ``Backbone``."""

    sources: Sources
    index: int
    channels: int
    stride: int

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        image = inputs[0]
        return Shape(self.channels, -(-image.rows // self.stride), -(-image.columns // self.stride))

    def build(self, x: Shape, y: Shape) -> nn.Module:
        return backbones.Pick(self.index)


KINDS: dict[str, type[Layer]] = {
    kind.__name__: kind for kind in (*Layer.__subclasses__(), *Weighted.__subclasses__())
}


def _check_one_size(inputs: Sequence[Shape]) -> None:
    if any(x[1:] != inputs[0][1:] for x in inputs):
        raise ValueError(f"its inputs differ in size: {', '.join(map(str, inputs)):.200}")


def _slide(x: Shape, channels: int, size: int, stride: int, padding: int) -> Shape:
    if min(x.rows, x.columns) + padding < size:
        raise ValueError(f"a window of size {size} does not fit its input of {x}")
    return Shape(
        channels, (x.rows + padding - size) // stride + 1, (x.columns + padding - size) // stride + 1
    )


def _block(layer: nn.Conv2d | nn.Linear, norm: nn.Module | None, activation: str) -> nn.Sequential:
    if norm is None and activation != "linear":
        # Under torch's default the signal fades away within a few layers that have no batch norm.
        nn.init.kaiming_uniform_(layer.weight, a=0.1)
    return nn.Sequential(layer, *([] if norm is None else [norm]), modules.ACTIVATIONS[activation]())
