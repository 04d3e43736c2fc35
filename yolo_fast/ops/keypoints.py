"""``keypoints``: the keypoints of the kept detections."""

from torch import Tensor

from yolo_fast import reference
from yolo_fast.detections import Detections
from yolo_fast.geometry import Prediction, Shape
from yolo_fast.heads import Head
from yolo_fast.ops.library import profiled


def keypoints(pred: Prediction, detections: Detections, head: Head, *, image_size: Shape) -> Tensor:
    """``[N, K, num_keypoints, keypoint_dims]`` for ``detect``'s K detections, and 0 for padding.

    A keypoint is x and y in pixels, not clipped, and with three dimensions the probability that it is
    visible. This is plain, differentiable PyTorch.
    """
    with profiled("keypoints"):
        return reference.keypoints(pred, detections, head, image_size=image_size)
