"""Decoding followed by NMS, in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.detections import Detections, Options, as_classes
from yolo_fast.geometry import Prediction, Shape
from yolo_fast.heads import Head, YOLOv1, YOLOv2
from yolo_fast.reference.constants import constant
from yolo_fast.reference.decode import decode_parts
from yolo_fast.reference.nms import first_max, select
from yolo_fast.reference.tree import groups, paths


def detect(
    pred: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    multi_label: bool = False,
    class_agnostic: bool = False,
    classes: Sequence[int] | Tensor | None = None,
) -> Detections:
    """The twin of ``ops.detect``."""
    options = Options(
        score_threshold, iou_threshold, max_detections, multi_label, class_agnostic, as_classes(classes)
    )
    boxes, scores = candidates(pred, head, image_size, multi_label)
    options.check(*scores.shape[1:])
    return select(boxes, scores, None if multi_label else first_max(scores), options)


@torch.no_grad()
def candidates(
    pred: Prediction, head: Head, image_size: Shape | None, multi_label: bool
) -> tuple[Tensor, Tensor]:
    """What ``detect`` gives to NMS: ``decode``, with NaN for scores that the head's own rule leaves out."""
    boxes, objectness, classes = decode_parts(pred, head, image_size)
    if objectness is None:
        return boxes, classes
    if isinstance(head, YOLOv1) and not multi_label:
        by_cell = objectness.unflatten(1, (head.boxes_per_cell, math.prod(head.grid))).transpose(1, 2)
        objectness = _only(by_cell, first_max(by_cell)).transpose(1, 2).flatten(1)
        classes = _only(classes, first_max(classes))
    elif isinstance(head, YOLOv2) and head.tree is not None and not multi_label:
        classes = _only(torch.ones_like(classes), _descend(classes, head.tree, head.tree_threshold))
    return boxes, objectness[..., None] * classes


def _only(values: Tensor, chosen: Tensor) -> Tensor:
    return values.where(chosen[..., None] == torch.arange(values.shape[-1], device=values.device), math.nan)


def _descend(probabilities: Tensor, tree: Sequence[int], threshold: float) -> Tensor:
    """Darknet's choice of a class from ``P(class)``: down the likeliest path while it is certain enough."""
    device = probabilities.device
    group = groups(tree, device)
    # Of several groups under one parent, darknet knows the last. A leaf gets -1.
    last_child = {parent: node for node, parent in enumerate(tree)}
    children = constant([last_child.get(node, -1) for node in range(len(tree))], torch.int64, device)
    below = torch.cat([group, group.new_full((1,), -1)])[children]

    label = group.new_zeros(probabilities.shape[:-1])
    current = torch.zeros_like(label)
    certainty = probabilities.new_ones(label.shape)
    for depth in range(paths(tree, device).shape[1]):
        inside = group == current[..., None]
        node = first_max(probabilities.nan_to_num(-1).where(inside, -2))
        certainty = certainty * probabilities.gather(-1, node[..., None])[..., 0]
        goes_on = (current >= 0) & (certainty > threshold)
        label = node if depth == 0 else node.where(goes_on, label)
        current = below[node].where(goes_on, -1)
    return label
