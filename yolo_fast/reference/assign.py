"""The assignment of the heads that match points to objects."""

import torch
from torch import Tensor

from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import Head
from yolo_fast.reference.inputs import read_prediction
from yolo_fast.reference.objects import read_extras, read_rows
from yolo_fast.reference.registry import module_of
from yolo_fast.targets import as_extras, check_layout, check_targets


def assign(
    pred: Prediction, targets: Tensor, head: Head, *, image_size: Shape | None = None, **extras: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The twin of ``ops.assign``."""
    pred, geometry = read_prediction(as_tensors(pred), head, image_size)
    check_assignable(head)
    check_layout(targets, head)
    given = [targets, *as_extras(extras, head, head.assigns_by_extras)]
    check_targets(given, head, geometry, pred[0].device, head.assigns_by_extras)
    objects, _, any_bad = read_rows(targets, geometry.batch, head, pred[0].device, pred[0].dtype)
    keywords, any_bad = read_extras(given, head, pred[0].device, any_bad)
    matches, weights = module_of(head).assign(
        [tensor.detach() for tensor in pred], objects, head, geometry, **keywords
    )
    rows = torch.nn.functional.pad(objects.row, (0, 1), value=-1)  # where a match of -1 looks
    return rows[matches], weights if any_bad is None else weights.masked_fill(any_bad, torch.nan)


def check_assignable(head: Head) -> None:
    if not head.has_assignment:
        raise ValueError(
            f"{head.kind} does not match points to objects: assign is for YOLOv8's family and YOLOX"
        )
