"""WordTree: a softmax within each group, which is a run of consecutive classes with one parent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.reference.constants import constant


def groups(tree: Sequence[int], device: torch.device) -> Tensor:
    """``[C]``: each class's group."""
    parent = constant(tree, torch.int64, device)
    return (parent.diff(prepend=parent[:1]) != 0).cumsum(0)


def paths(tree: Sequence[int], device: torch.device) -> Tensor:
    """``[C, depth]``: each class and then its ancestors, padded with -1."""
    depths: list[int] = []
    for parent in tree:
        depths.append(1 if parent < 0 else depths[parent] + 1)
    above = constant([*tree, -1], torch.int64, device)
    steps = [torch.arange(len(tree), device=device)]
    for _ in range(max(depths) - 1):
        steps.append(above[steps[-1]])
    return torch.stack(steps, 1)


def group_sum(values: Tensor, group: Tensor) -> Tensor:
    """For each class in ``values [..., C]``, the sum over its group."""
    return torch.zeros_like(values).index_add(-1, group, values)[..., group]


def log_conditional(logits: Tensor, group: Tensor) -> Tensor:
    """``ln p(class | parent)`` of ``logits [..., C]``."""
    peak = logits.detach().scatter_reduce(
        -1, group.expand_as(logits), logits.detach(), "amax", include_self=False
    )
    shifted = logits - peak[..., group]
    return shifted - group_sum(shifted.exp(), group).log()


def probabilities(logits: Tensor, tree: Sequence[int]) -> Tensor:
    """``P(class)``: the product of the conditional probabilities from each class up to its root."""
    conditional = torch.nn.functional.pad(log_conditional(logits, groups(tree, logits.device)), (0, 1))
    total = torch.zeros_like(logits)
    for node in paths(tree, logits.device).unbind(1):
        total = total + conditional[..., node]
    return total.exp()
