"""A copy of a network that only predicts, and is faster for it in torch."""

import copy

import torch
from torch import Tensor, nn

from yolo_fast import torch_internals
from yolo_fast.models import Network


def fold_batch_norm(network: Network) -> Network:
    """A copy in eval mode, with each batch norm that follows a convolution folded into its weights."""
    folded = copy.deepcopy(network).eval().requires_grad_(False)
    for block in [module for module in folded.modules() if type(module) is nn.Sequential]:
        for at in reversed(range(1, len(block))):
            conv, norm = block[at - 1], block[at]
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                block[at - 1] = nn.utils.fuse_conv_bn_eval(conv, norm)
                del block[at]
    return folded


def tune_for_cpu(folded: Network) -> None:
    """Swap in modules that give the same float32 results sooner on a CPU."""
    for parent in list(folded.modules()):
        for name, module in list(parent.named_children()):
            if type(module) is nn.MaxPool2d and (module.kernel_size, module.stride, module.padding) == (
                2,
                2,
                0,
            ):
                setattr(parent, name, _Halve(module))
        if type(parent) is not nn.Sequential or len(parent) == 0:  # timm's models have empty ones
            continue
        if type(parent[0]) is nn.Conv2d and torch_internals.can_pack_conv():
            is_leaky = len(parent) > 1 and type(parent[1]) is nn.LeakyReLU
            parent[0] = _PackedConv(parent[0], parent[1].negative_slope if is_leaky else None)  # type: ignore[arg-type]
            if is_leaky:
                del parent[1]


class _PackedConv(nn.Module):
    """A convolution and its leaky ReLU in one pass, on weights that oneDNN lays out only once."""

    def __init__(self, conv: nn.Conv2d, slope: float | None) -> None:
        super().__init__()
        self.conv, self.slope = conv, slope
        self._packed: tuple[torch.Size, torch_internals.PackedConv] | None = None  # for inputs of that shape

    def forward(self, x: Tensor) -> Tensor:
        packed = self._packed
        if packed is None or packed[0] != x.shape:
            self._packed = packed = x.shape, torch_internals.pack_conv(self.conv, self.slope, x.shape)
        return packed[1](x)


class _Halve(nn.Module):
    """A 2 x 2 max pool that does not find the indices of the maxima, as torch's does."""

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % 2 or x.shape[3] % 2:
            return self.pool(x)
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])
