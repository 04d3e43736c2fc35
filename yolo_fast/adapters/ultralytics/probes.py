"""Small made-up batches on which Ultralytics' rules are compared with ours.

A version number does not settle them, since people edit their installed copy. A real batch does not either:
it may hold no small box, and Ultralytics breaks its ties in no fixed order. These have no ties that matter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# (image, cx, cy, w, h) in finest strides. No point lies in three boxes, where ties would matter.
_BOXES = (
    (0, 5.3, 5.1, 7.3, 6.1), (0, 7.2, 6.4, 5.9, 8.3), (1, 10.4, 9.3, 9.7, 11.1), (1, 2.6, 12.3, 0.7, 3.1),
    # Many small ones, so that the rules for them give different losses even where a box takes one point.
    *((2, x + 0.03, y + 0.02, 0.9, 0.9) for x in (4, 8, 12) for y in (4, 8, 12)),  # these hold no point
    *((2, x + 0.7, y + 0.7, 1.3, 1.3) for x in (1, 5, 9, 13) for y in (1, 5, 9, 13)),
)  # fmt: skip
IMAGES = 3


def loss_batch(strides: Sequence[int], reg_max: int, classes: int, device: Any) -> tuple[Any, Any]:
    """``preds`` and ``batch`` with boxes that overlap, boxes under one stride, and boxes under two."""
    generator = torch.Generator().manual_seed(0)
    side = max(16 * min(strides), max(strides))
    feats = [torch.empty(IMAGES, 0, side // stride, side // stride, device=device) for stride in strides]
    points = sum((side // stride) ** 2 for stride in strides)
    boxes = torch.rand(IMAGES, 4, reg_max, points, generator=generator) * 2  # sides about one cell away
    boxes = (boxes - 0.7 * torch.arange(reg_max)[:, None]).flatten(1, 2)
    scores = torch.randn(IMAGES, classes, points, generator=generator) - 4
    rows = torch.tensor(_BOXES, device=device)
    batch = {
        "batch_idx": rows[:, 0],
        "cls": (torch.arange(len(rows), device=device) % classes).float()[:, None],
        "bboxes": rows[:, 1:] * (min(strides) / side),
    }
    return {"boxes": boxes.to(device), "scores": scores.to(device), "feats": feats}, batch


def painted(masks: Tensor, batch: dict[str, Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Maps ``[count, h, w]`` of the smallest object at each pixel: its number in its image, and its class."""
    numbers = masks.new_zeros((count, *masks.shape[1:]), dtype=torch.float32)
    classes, images = numbers.clone(), batch["batch_idx"].long().tolist()
    for row in masks.sum((1, 2)).argsort(descending=True).tolist():
        inside = masks[row] != 0
        numbers[images[row]].masked_fill_(inside, 1 + images[:row].count(images[row]))
        classes[images[row]].masked_fill_(inside, batch["cls"][row, 0])
    return numbers, classes


def nms_batch(channels: int, labels: Sequence[int], is_rotated: bool) -> Tensor:
    """A crowded ``[1, channels, 64]`` with distinct scores for ``labels``.

    Its corners are whole pixels, which Ultralytics' class offsets leave exact.
    """
    generator = torch.Generator().manual_seed(0)
    prediction = torch.zeros(1, channels, 64)
    prediction[0, :2] = torch.randint(400, 600, (2, 64), generator=generator)
    prediction[0, 2:4] = 2 * torch.randint(100, 200, (2, 64), generator=generator)
    ranks = torch.randperm(len(labels) * 64, generator=generator)
    prediction[0, [4 + label for label in labels]] = ((ranks + 0.5) / len(ranks)).view(-1, 64)
    if is_rotated:  # less crowded, or Fast NMS would leave one box whatever the threshold
        prediction[0, :2] *= 8
        prediction[0, -1] = 3 * torch.rand(64, generator=generator)
    return prediction


def mask_batch() -> tuple[Tensor, Tensor, Tensor]:
    """Prototypes ``[4, 16, 24]``, and the coefficients and pixel boxes of five detections."""
    generator = torch.Generator().manual_seed(0)
    corners = 30 * torch.rand(5, 2, generator=generator) - 5
    boxes = torch.cat([corners, corners + 10 + 60 * torch.rand(5, 2, generator=generator)], 1)
    return torch.randn(4, 16, 24, generator=generator), torch.randn(5, 4, generator=generator), boxes
