"""``decode``: from a head's raw output to boxes and scores."""

from torch import Tensor

from yolo_fast import reference
from yolo_fast.geometry import Prediction, Shape
from yolo_fast.heads import Head, YOLOv1
from yolo_fast.ops.library import profiled


def decode(
    pred: Prediction, head: Head = YOLOv1(), *, image_size: Shape | None = None
) -> tuple[Tensor, Tensor]:
    """Every box that ``pred`` holds, in plain, differentiable PyTorch.

    Gives ``boxes [N, A, 4]``, as pixel xyxy and not clipped, and ``scores [N, A, C]``, as objectness times
    class probability. Both are float32, or float64 for float64. Boxes are listed by level, then anchor
    (in YOLOv1, box number), row and column.
    """
    with profiled("decode"):
        return reference.decode(pred, head, image_size=image_size)
