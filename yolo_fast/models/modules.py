"""The operations of darknet that torch.nn lacks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": lambda: nn.LeakyReLU(0.1, inplace=True),
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": lambda: nn.ReLU6(inplace=True),
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "logistic": nn.Sigmoid,
    "tanh": nn.Tanh,
}


class Concatenate(nn.Module):
    """Joins the channels of its inputs, or of one of ``groups`` equal slices of each."""

    def __init__(self, groups: int, group: int) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [x.chunk(self.groups, 1)[self.group] if self.groups > 1 else x for x in inputs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Add(nn.Module):
    """Adds to the first input the channels of the others that it has too."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, *inputs: Tensor) -> Tensor:
        total = inputs[0]
        for x in inputs[1:]:
            missing = total.shape[1] - x.shape[1]
            if missing > 0:
                x = functional.pad(x, (0, 0, 0, 0, 0, missing))
            total = total + (x[:, :missing] if missing < 0 else x)
        return self.activation(total)


class Multiply(nn.Module):
    """Multiplies its first input by its second."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor, factors: Tensor) -> Tensor:
        return self.activation(x * factors)


class Passthrough(nn.Module):
    """Darknet's reorg. It has the shapes of space-to-depth but another order, which trained weights need."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels, rows, columns), s = x.shape, self.stride
        blocks = x.reshape(batch, channels // (s * s), rows, s, columns, s).permute(0, 3, 5, 1, 2, 4)
        return blocks.reshape(batch, channels * s * s, rows // s, columns // s)


class LocallyConnected(nn.Module):
    """A convolution with other weights at every position."""

    def __init__(self, channels: int, output: tuple[int, int, int], size: int, stride: int, padding: int):
        super().__init__()
        self.size, self.stride, self.padding = size, stride, padding
        filters, rows, columns = output
        self.weight = nn.Parameter(torch.empty(rows * columns, filters, channels * size * size))
        self.bias = nn.Parameter(torch.zeros(output))
        bound = math.sqrt(6 / self.weight.shape[2])
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        patches = functional.unfold(x, self.size, padding=self.padding, stride=self.stride)
        return (
            torch.einsum("nip,poi->nop", patches, self.weight).unflatten(2, self.bias.shape[1:]) + self.bias
        )
