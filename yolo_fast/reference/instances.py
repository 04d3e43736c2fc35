"""The masks and keypoints of kept detections, and the keypoint term that has parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.detections import Detections
from yolo_fast.geometry import Geometry, Prediction, Shape, as_tensors, show
from yolo_fast.heads import Head
from yolo_fast.loss_options import is_mean
from yolo_fast.reference.assign import assign
from yolo_fast.reference.inputs import check_prediction, read_prediction
from yolo_fast.reference.objects import can_read, read_rows
from yolo_fast.reference.points import foreground
from yolo_fast.reference.registry import function_of
from yolo_fast.transfers import to_device


@torch.no_grad()
def masks(
    pred: Prediction, detections: Detections, head: Head, *, image_size: Shape, upsample: bool = True
) -> Tensor:
    """The twin of ``ops.masks``."""
    tensors, geometry = read_prediction(as_tensors(pred), head, image_size)
    assemble, indices = function_of(head, "masks"), _indices(detections, tensors, geometry)
    return assemble(tensors, detections.boxes, indices, geometry, upsample)


def keypoints(pred: Prediction, detections: Detections, head: Head, *, image_size: Shape) -> Tensor:
    """The twin of ``ops.keypoints``."""
    tensors = as_tensors(pred)
    geometry, dtype = check_prediction(tensors, head, image_size)
    gather, indices = function_of(head, "keypoints"), _indices(detections, tensors, geometry)
    return gather(tensors, indices.clamp(min=0), head, geometry, dtype).where(
        indices[..., None, None] >= 0, 0
    )


def _indices(detections: Detections, pred: Sequence[Tensor], geometry: Geometry) -> Tensor:
    """The detections' points. One that ``pred`` does not have is an error, or on a GPU padding."""
    require_detections(detections)
    check_detections(detections.boxes, detections.indices, geometry, pred[0].device)
    check_indices(detections.indices, geometry)
    return detections.indices.where(detections.indices < geometry.boxes, -1)


def require_detections(detections: Detections) -> None:
    if not isinstance(detections, Detections):
        raise TypeError(f"detections must be what detect gives, got {type(detections).__name__}")


def check_detections(boxes: Tensor, indices: Tensor, geometry: Geometry, device: torch.device) -> None:
    if indices.dim() != 2 or indices.shape[0] != geometry.batch or boxes.shape != (*indices.shape, 4):
        raise ValueError(
            f"detections must have boxes [{geometry.batch}, K, 4] and indices [{geometry.batch}, K], "
            f"got {show([boxes.shape, indices.shape])}"
        )
    if boxes.device != device or indices.device != device:
        raise ValueError(f"detections must be on {device}, like pred, got {indices.device}")


def check_indices(indices: Tensor, geometry: Geometry) -> None:
    if can_read(indices) and (indices >= geometry.boxes).any():
        raise ValueError(
            f"detections must come from this pred, of {geometry.boxes} points, got {indices.max()}"
        )


def flow_loss(
    pred: Prediction,
    targets: Tensor,
    head: Head,
    log_density: Callable[[Tensor], Tensor],
    *,
    keypoints: Tensor,
    image_size: Shape,
    reduction: str = "mean",
) -> Tensor:
    """The twin of ``ops.flow_loss``."""
    assignment = assign(pred, targets, head, image_size=image_size, keypoints=keypoints)
    return assigned_flow_loss(pred, targets, head, log_density, keypoints, image_size, reduction, *assignment)


def assigned_flow_loss(
    pred: Prediction,
    targets: Tensor,
    head: Any,
    log_density: Callable[[Tensor], Tensor],
    keypoints: Tensor,
    image_size: Shape,
    reduction: str,
    matches: Tensor,
    weights: Tensor,
) -> Tensor:
    given = as_tensors(pred)
    tensors, geometry = read_prediction(given, head, image_size)
    term, device = function_of(head, "flow_term"), tensors[0].device
    if len(tensors) < 4:
        raise ValueError("flow_loss needs pred to end with the sigmas [N, 2K, A]")
    objects, _, any_bad = read_rows(targets, geometry.batch, head, device, tensors[0].dtype)
    numbers = torch.searchsorted(objects.row, matches).where(matches >= 0, -1)
    matched = foreground(numbers, weights.to(tensors[0].dtype), objects, head.strides, geometry)
    keypoints, least_scale = (
        to_device("keypoints", keypoints.detach(), device),
        torch.finfo(given[3].dtype).tiny,
    )
    loss = term(tensors, keypoints, matched, head, geometry, log_density, least_scale)
    loss = loss if any_bad is None else loss * torch.where(any_bad, torch.nan, 1.0)
    return loss if is_mean(reduction) else loss * geometry.batch
