"""Seeded inputs for the ops: what ``yolo-fast check``, the demo and the benchmarks run on."""

import torch
from torch import Tensor

from yolo_fast import geometry
from yolo_fast.heads import Head


def make_rows(
    batch: int, boxes: int, num_classes: int, device: str | torch.device = "cpu", seed: int = 0
) -> Tensor:
    """``boxes`` per image, sorted by image, inside it, with sides spread evenly in log from 0.03 to 0.6."""
    generator = torch.Generator().manual_seed(seed)
    count = batch * boxes
    size = 0.03 * 20 ** torch.rand(count, 2, generator=generator)
    centre = size / 2 + (1 - size) * torch.rand(count, 2, generator=generator)
    image = torch.arange(batch).repeat_interleave(boxes)
    label = torch.randint(num_classes, (count,), generator=generator)
    return torch.column_stack([image, label, centre, size]).to(device)


def make_pred(
    head: Head, batch: int, image_size: geometry.Shape, device: str | torch.device = "cpu"
) -> list[Tensor]:
    """The head's random output."""
    pred = head.sample(head.geometry(batch, image_size), torch.Generator().manual_seed(1))
    return [tensor.to(device) for tensor in pred]


def make_targets(
    head: Head, batch: int, boxes: int, image_size: geometry.Shape, device: str | torch.device = "cpu"
) -> tuple[Tensor, dict[str, Tensor]]:
    """``make_rows`` with the head's own columns, and its extra targets as keywords of ``yolo_loss``."""
    rows, generator = make_rows(batch, boxes, head.num_classes).float(), torch.Generator().manual_seed(3)
    rows, extras = head.sample_targets(rows, head.geometry(batch, image_size), generator)
    return rows.to(device), {name: tensor.to(device) for name, tensor in extras.items()}
