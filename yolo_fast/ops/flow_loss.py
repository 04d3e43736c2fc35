"""``flow_loss``: YOLO26's keypoint term with parameters, in PyTorch on the fast assignment."""

from collections.abc import Callable

from torch import Tensor

from yolo_fast.geometry import Prediction, Shape
from yolo_fast.heads import Head
from yolo_fast.ops.assign import assign
from yolo_fast.ops.library import profiled
from yolo_fast.reference.instances import assigned_flow_loss


def flow_loss(
    pred: Prediction,
    targets: Tensor,
    head: Head,
    log_density: Callable[[Tensor], Tensor],
    *,
    keypoints: Tensor,
    image_size: Shape,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """The residual log-likelihood (RLE) term that YOLO26 adds to a ``YOLOv8Pose``'s ``yolo_loss``.

    ``pred`` ends with the sigmas. ``log_density`` takes the labelled keypoints' scaled errors ``[V, 2]`` to
    ``[V]``; in Ultralytics it is the head's ``flow_model.log_prob``. ``backend`` runs the assignment.
    It waits for a GPU, to learn V.
    """
    assignment = assign(pred, targets, head, image_size=image_size, backend=backend, keypoints=keypoints)
    with profiled("flow_loss"):
        return assigned_flow_loss(
            pred, targets, head, log_density, keypoints, image_size, reduction, *assignment
        )
