"""WordTree: a softmax within each group, which is a run of consecutive classes with one parent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.reference.nms import first_max
from yolo_fast.transfers import constant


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


def cross_entropy(logits: Tensor, labels: Tensor, tree: Sequence[int]) -> Tensor:
    """``[P, C]``. Only the groups on a label's path count."""
    group = groups(tree, logits.device)
    on_path = group_sum(labels.abs(), group) != 0
    return -labels * log_conditional(logits.where(on_path, 0), group)


def probabilities(logits: Tensor, tree: Sequence[int]) -> Tensor:
    """``P(class)``: the product of the conditional probabilities from each class up to its root."""
    conditional = torch.nn.functional.pad(log_conditional(logits, groups(tree, logits.device)), (0, 1))
    total = torch.zeros_like(logits)
    for node in paths(tree, logits.device).unbind(1):
        total = total + conditional[..., node]
    return total.exp()


def descend(probabilities: Tensor, tree: Sequence[int], threshold: float) -> Tensor:
    """Darknet's choice of a class from ``P(class)``: down the likeliest path while it is certain enough."""
    device = probabilities.device
    group = groups(tree, device)
    # Of several groups under one parent, darknet knows the last. A leaf gets -1.
    last_child = {parent: node for node, parent in enumerate(tree)}
    children = constant([last_child.get(node, -1) for node in range(len(tree))], torch.int64, device)
    below = torch.cat([group, group.new_full((1,), -1)])[children]

    label = group.new_zeros(probabilities.shape[:-1])
    current = torch.zeros_like(label)
    certainty = probabilities.new_ones(label.shape)
    for depth in range(paths(tree, device).shape[1]):
        inside = group == current[..., None]
        node = first_max(probabilities.nan_to_num(-1).where(inside, -2))
        certainty = certainty * probabilities.gather(-1, node[..., None])[..., 0]
        goes_on = (current >= 0) & (certainty > threshold)
        label = node if depth == 0 else node.where(goes_on, label)
        current = below[node].where(goes_on, -1)
    return label
