"""How a network ends in a head: the channels of each level's output layers, and their first biases."""

import math

from torch import Tensor

from yolo_fast.heads import Head


def filters(head: Head, level: int, part: str, dense: bool) -> int:
    """The channels of this part of a level. A ``dense`` layer gives those of every cell at once."""
    count, box = head.channels(level)
    if part != "all" and count > 1:
        raise ValueError("separate box and class branches need a head with one anchor per level")
    cells = math.prod(head.fixed_grid) if dense and head.fixed_grid else 1
    return cells * count * {"all": box + head.num_classes, "box": box, "class": head.num_classes}[part]


def first_bias(head: Head, level: int, part: str, dense: bool) -> Tensor:
    """The bias that the layer giving this part of a level starts with."""
    bias, (_, box) = head.first_bias(level), head.channels(level)
    bias = {"all": bias, "box": bias[:, :box], "class": bias[:, box:]}[part].flatten()
    return bias.repeat(filters(head, level, part, dense) // len(bias))
