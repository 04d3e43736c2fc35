"""``masks``: the instance masks of the kept detections."""

from torch import Tensor

from yolo_fast import reference
from yolo_fast.detections import Detections
from yolo_fast.geometry import Prediction, Shape
from yolo_fast.heads import Head
from yolo_fast.ops.library import profiled


def masks(
    pred: Prediction, detections: Detections, head: Head, *, image_size: Shape, upsample: bool = True
) -> Tensor:
    """uint8 ``[N, K, H, W]``, of 0 and 1: the mask of each of ``detect``'s K detections, and 0 for padding.

    A detection's logits are resized bilinearly to ``image_size``, compared with 0, and cropped to its box.
    With ``upsample=False`` the masks keep the prototypes' size, as in Ultralytics' validation.
    """
    with profiled("masks"):
        return reference.masks(pred, detections, head, image_size=image_size, upsample=upsample)
