"""Seeded inputs for the ops: what ``yolo-fast check``, the demo and the benchmarks run on."""

import torch
from torch import Tensor

from yolo_fast import geometry
from yolo_fast.heads import Head, YOLOv1, YOLOv8


def make_rows(
    batch: int, boxes: int, num_classes: int, device: str | torch.device = "cpu", seed: int = 0
) -> Tensor:
    """``boxes`` an image, sorted by image, inside it, with sides spread evenly in log from 0.03 to 0.6."""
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
    """Uniform outputs for YOLOv1, normal logits for the rest. YOLOv8's scores are low, as in training."""
    generator = torch.Generator().manual_seed(1)
    draw = torch.rand if isinstance(head, YOLOv1) else torch.randn
    shapes = geometry.predicted_shapes(head, geometry.of_image(head, batch, image_size))
    pred = [draw(shape, generator=generator).to(device) for shape in shapes]
    if isinstance(head, YOLOv8):
        pred[1] -= 4
    return pred
