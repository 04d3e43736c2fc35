"""From each image's boxes in pixels to target rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.geometry import Shape, check_image_size
from yolo_fast.targets import PADDING

_FORMATS = ("xyxy", "xywh", "cxcywh")


def pack_targets(
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    image_size: Shape,
    box_format: str = "xyxy",
) -> Tensor:
    """The twin of ``ops.pack_targets``."""
    if box_format not in _FORMATS:
        raise ValueError(f"box_format must be one of {', '.join(map(repr, _FORMATS))}, got {box_format!r}")
    height, width = check_image_size(image_size)
    if isinstance(boxes, Tensor) and isinstance(labels, Tensor):
        image, label, box = _from_padded(boxes, labels)
    else:
        image, label, box = _from_lists(boxes, labels)
    box = box.to(torch.promote_types(box.dtype, torch.float32))
    first, second = box[:, :2], box[:, 2:]
    size = second - first if box_format == "xyxy" else second
    x, y = (first if box_format == "cxcywh" else first + size / 2).unbind(1)
    fields = [image, label, x / width, y / height, size[:, 0] / width, size[:, 1] / height]
    rows = torch.stack([field.to(box) for field in fields], 1)
    rows[:, 1:].masked_fill_(rows[:, :1] == PADDING, 0)
    return rows


def _from_padded(boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (
        boxes.dim() != 3
        or boxes.shape[2] != 4
        or labels.shape not in (boxes.shape[:2], (*boxes.shape[:2], 1))
    ):
        raise ValueError(
            "boxes and labels must be padded tensors [N, G, 4] and [N, G], or both lists of tensors, "
            f"got {list(boxes.shape)} and {list(labels.shape)}"
        )
    label = labels.flatten().to(torch.promote_types(labels.dtype, torch.int64))  # in uint8, 255 equals -1
    image = torch.arange(len(boxes), device=label.device).repeat_interleave(boxes.shape[1])
    return image.masked_fill(label == -1, PADDING), label, boxes.flatten(0, 1)


def _from_lists(
    boxes: Tensor | Sequence[Tensor], labels: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    if len(boxes) != len(labels):
        raise ValueError(f"boxes and labels must cover the same images, got {len(boxes)} and {len(labels)}")
    if not len(boxes):
        return torch.zeros(0), torch.zeros(0), torch.zeros(0, 4)
    for image, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        if not isinstance(box, Tensor) or not isinstance(label, Tensor):
            kinds = f"{type(box).__name__} and {type(label).__name__}"
            raise TypeError(f"the boxes and labels of image {image} must be tensors, got {kinds}")
        count = label.numel()
        if box.shape != (count, 4) and (count or box.numel()):
            raise ValueError(
                f"the boxes and labels of image {image} must be [G, 4] and [G], "
                f"got {list(box.shape)} and {list(label.shape)}"
            )
    images = [
        label.new_full((label.numel(),), image, dtype=torch.int64) for image, label in enumerate(labels)
    ]
    flat_labels, flat_boxes = [label.flatten() for label in labels], [box.reshape(-1, 4) for box in boxes]
    return torch.cat(images), torch.cat(flat_labels), torch.cat(flat_boxes)
