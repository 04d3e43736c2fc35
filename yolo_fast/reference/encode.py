"""Dense targets for the heads that have them."""

import torch
from torch import Tensor

from yolo_fast.geometry import Shape, of_encoding
from yolo_fast.heads import Head, YOLOv1, YOLOv2, YOLOv3
from yolo_fast.reference import anchored, v1
from yolo_fast.reference.objects import read_rows
from yolo_fast.targets import check_layout


def encode_targets(
    targets: Tensor, head: Head = YOLOv1(), *, batch_size: int, image_size: Shape | None = None
) -> Tensor | list[Tensor]:
    """The twin of ``ops.encode_targets``."""
    geometry = of_encoding(head, batch_size, image_size)
    check_layout(targets)
    objects, _, any_bad = read_rows(targets, batch_size, head.num_classes, targets.device, torch.float32)
    if isinstance(head, YOLOv1):
        encoded = [v1.encode(objects, head, geometry)[0]]
    else:
        assert isinstance(head, YOLOv2 | YOLOv3)
        encoded = [anchored.encode(objects, layer) for layer in anchored.layers(head, geometry)]
    if any_bad is not None:
        encoded = [tensor.masked_fill(any_bad, torch.nan) for tensor in encoded]
    return encoded[0] if isinstance(head, YOLOv1) else encoded
