"""Dense targets for the heads that have them."""

import torch
from torch import Tensor

from yolo_fast.geometry import Shape
from yolo_fast.heads import Head, YOLOv1, check_head
from yolo_fast.reference.objects import read_rows
from yolo_fast.reference.registry import module_of
from yolo_fast.targets import check_layout


def encode_targets(
    targets: Tensor, head: Head = YOLOv1(), *, batch_size: int, image_size: Shape | None = None
) -> Tensor | list[Tensor]:
    """The twin of ``ops.encode_targets``."""
    check_head(head)
    geometry = head.encoding_geometry(batch_size, image_size)
    check_layout(targets, head)
    objects, _, any_bad = read_rows(targets, batch_size, head, targets.device, torch.float32)
    encoded = module_of(head).encode(objects, head, geometry)
    if any_bad is not None:
        encoded = [tensor.masked_fill(any_bad, torch.nan) for tensor in encoded]
    return head.as_encoding(encoded)
