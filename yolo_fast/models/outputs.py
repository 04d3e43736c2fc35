"""How a network ends in a head: the channels of each level, their first biases, and the form of ``pred``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.geometry import Prediction
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8

# Nearly every box is background. Starting there spares the first steps a huge loss.
_RARE = math.log(0.01 / 0.99)


def slots(head: Head, level: int) -> tuple[int, int]:
    """A level's channels are so many slots, each of so many box channels and then the classes."""
    if isinstance(head, YOLOv1):
        return 1, 5 * head.boxes_per_cell
    if isinstance(head, YOLOv8 | YOLOX):
        return 1, 5 if isinstance(head, YOLOX) else 4 * head.reg_max
    assert isinstance(head, YOLOv2 | YOLOv3 | YOLOv5)
    if level >= len(head.masks):
        raise ValueError(f"the head has only {len(head.masks)} levels")
    return len(head.masks[level]), 5


def filters(head: Head, level: int, part: str, dense: bool) -> int:
    """The channels of this part of a level. A ``dense`` layer gives those of every cell at once."""
    count, box = slots(head, level)
    if part != "all" and count > 1:
        raise ValueError("separate box and class branches need a head with one anchor a level")
    cells = math.prod(head.grid) if dense and isinstance(head, YOLOv1) else 1
    return cells * count * {"all": box + head.num_classes, "box": box, "class": head.num_classes}[part]


def first_bias(head: Head, level: int, part: str, dense: bool) -> Tensor:
    """The bias that the layer giving this part of a level starts with."""
    count, box = slots(head, level)
    bias = torch.zeros(count, box + head.num_classes)
    if isinstance(head, YOLOv1):
        if head.layout == "darknet":
            return torch.zeros(filters(head, level, part, dense))
        size = 0.5 if head.predicts_sqrt else 0.25
        bias[:, :box] = torch.tensor([0.5, 0.5, size, size, 0.0]).repeat(head.boxes_per_cell)
    elif isinstance(head, YOLOv8):
        bias[:, :box], bias[:, box:] = 1.0, _RARE
    else:
        bias[:, 4:] = _RARE
    bias = {"all": bias, "box": bias[:, :box], "class": bias[:, box:]}[part].flatten()
    return bias.repeat(filters(head, level, part, dense) // len(bias))


def as_prediction(head: Head, levels: Sequence[Tensor]) -> Prediction:
    """The head's ``pred``, from each level's ``[N, channels, rows, columns]``."""
    if isinstance(head, YOLOv1):
        if head.layout == "darknet":
            return levels[0].flatten(1)
        cells = levels[0].permute(0, 2, 3, 1)
        return cells.reshape(len(cells), *head.grid, 5 * head.boxes_per_cell + head.num_classes)
    if isinstance(head, YOLOv2):
        return levels[0]
    if isinstance(head, YOLOv5):
        return [x.unflatten(1, (-1, 5 + head.num_classes)).permute(0, 1, 3, 4, 2) for x in levels]
    if isinstance(head, YOLOv8):
        parts = [x.flatten(2).split([4 * head.reg_max, head.num_classes], 1) for x in levels]
        return tuple(torch.cat(part, 2) for part in zip(*parts, strict=True))
    return list(levels)
