"""``pack_targets``: from each image's boxes in pixels to target rows."""

from collections.abc import Sequence

from torch import Tensor

from yolo_fast import reference
from yolo_fast.geometry import Shape
from yolo_fast.ops.library import profiled


def pack_targets(
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    image_size: Shape,
    box_format: str = "xyxy",
) -> Tensor:
    """Rows ``[T, 6]`` of ``(image, class, cx, cy, w, h)``, normalised by ``image_size = (height, width)``.

    Takes lists with a tensor ``[G, 4]`` and ``[G]`` for each image, or padded tensors ``[N, G, 4]`` and
    ``[N, G]``, in which a label of -1 gives a padding row. Boxes are in pixels, as ``"xyxy"`` (corners),
    ``"xywh"`` (top left corner and size) or ``"cxcywh"``. Rows keep their order, and are float32, or
    float64 for float64 boxes. Values are checked where the rows are used.
    """
    with profiled("pack_targets"):
        return reference.pack_targets(boxes, labels, image_size, box_format)
