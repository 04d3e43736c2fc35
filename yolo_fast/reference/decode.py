"""From a head's raw output to boxes and scores."""

from torch import Tensor

from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import Head, YOLOv1
from yolo_fast.reference.inputs import read_prediction
from yolo_fast.reference.registry import module_of


def decode(
    pred: Prediction, head: Head = YOLOv1(), *, image_size: Shape | None = None
) -> tuple[Tensor, Tensor]:
    """The twin of ``ops.decode``."""
    tensors, geometry = read_prediction(as_tensors(pred), head, image_size)
    return module_of(head).decode(tensors, head, geometry)
