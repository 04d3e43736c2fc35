"""The loss of every head."""

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry, Prediction, Shape, as_tensors, is_encoded
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8
from yolo_fast.loss_options import TERMS, is_mean, name_terms, read_seen
from yolo_fast.reference import anchored, v1, v2, v3, v5, v8, yolox
from yolo_fast.reference.inputs import check_types, read_prediction
from yolo_fast.reference.objects import Objects, read_rows

Parts = list[dict[str, Tensor]]  # terms by name, one dict a level


def yolo_loss(
    pred: Prediction,
    targets: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    reduction: str = "mean",
    seen: int | Tensor | None = None,
    return_terms: bool = False,
) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
    """The twin of ``ops.yolo_loss``."""
    terms, dropped = loss_terms(
        as_tensors(pred), targets, head, image_size=image_size, reduction=reduction, seen=seen
    )
    if not return_terms:
        return terms.sum()
    return terms.sum(), name_terms(head, terms, dropped)


def loss_terms(
    pred: list[Tensor],
    targets: Prediction,
    head: Head,
    *,
    image_size: Shape | None,
    reduction: str,
    seen: int | Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The weighted and reduced terms ``[4]`` in the order of ``TERMS``, and the number of dropped boxes."""
    mean = is_mean(reduction)
    pred, geometry = read_prediction(pred, head, image_size)
    targets, device, dtype = as_tensors(targets, "targets"), pred[0].device, pred[0].dtype
    for tensor in targets:
        if tensor.device not in (device, torch.device("cpu")):
            raise ValueError(f"targets must be on {device}, like pred, or on the CPU, got {tensor.device}")
    seen = read_seen(seen, device)

    if is_encoded(head, geometry, [tensor.shape for tensor in targets]):
        check_types("encoded targets", targets)
        encoded = [tensor.detach().to(device, dtype, non_blocking=True) for tensor in targets]
        parts = _from_encoded(pred, encoded, head, geometry, seen)
        dropped, any_bad = torch.zeros((), dtype=torch.int64, device=device), None
    else:
        objects, dropped, any_bad = read_rows(targets[0], geometry.batch, head.num_classes, device, dtype)
        parts, losers = _from_objects(pred, objects, head, geometry, seen)
        dropped = sum(losers, dropped)

    zero = pred[0].new_zeros(())
    terms = torch.stack([sum((part[name] for part in parts if name in part), zero) for name in TERMS])
    if any_bad is not None:
        terms = terms * torch.where(any_bad, torch.nan, 1.0)
    if isinstance(head, YOLOv1 | YOLOv2 | YOLOv3):  # darknet sums over images; the later heads take means
        return (terms / max(geometry.batch, 1) if mean else terms), dropped
    return (terms if mean else terms * geometry.batch), dropped


def _from_objects(
    pred: list[Tensor], objects: Objects, head: Head, geometry: Geometry, seen: int | Tensor | None
) -> tuple[Parts, list[Tensor]]:
    """The terms, and the counts of objects that lost their slot."""
    if isinstance(head, YOLOv1):
        encoded, lost = v1.encode(objects, head, geometry)
        return [v1.loss(pred[0], encoded, head)], [lost]
    if isinstance(head, YOLOv5):
        return [v5.loss(tensor, objects, head, level) for level, tensor in enumerate(pred)], []
    if isinstance(head, YOLOv8):
        return [v8.loss(pred, objects, head, geometry)], []
    if isinstance(head, YOLOX):
        return [yolox.loss(pred, objects, head, geometry)], []

    assert isinstance(head, YOLOv2 | YOLOv3)
    parts, losers = [], []
    for tensor, layer in zip(pred, anchored.layers(head, geometry), strict=True):
        owners, slot = anchored.claims(objects, layer)
        losers.append(anchored.count_losers(owners, slot, layer))
        if isinstance(head, YOLOv3) and head.truth_threshold < 1:
            earlier, their_slot = v3.truth_claims(tensor, objects, layer, head.truth_threshold)
            owners, slot = _join([earlier, owners]), torch.cat([their_slot, slot])
        parts.append(_anchored_loss(tensor, anchored.settle(owners, slot, layer), objects, layer, seen))
    return parts, losers


def _from_encoded(
    pred: list[Tensor], encoded: list[Tensor], head: Head, geometry: Geometry, seen: int | Tensor | None
) -> Parts:
    if isinstance(head, YOLOv1):
        return [v1.loss(pred[0], encoded[0], head)]
    assert isinstance(head, YOLOv2 | YOLOv3)
    layers = anchored.layers(head, geometry)
    positives = [anchored.read_encoded(encoded[layer.level], layer) for layer in layers]
    objects = _join([found.objects for found in positives])
    return [
        _anchored_loss(pred[layer.level], positives[layer.level], objects, layer, seen) for layer in layers
    ]


def _anchored_loss(
    pred: Tensor,
    positives: anchored.Positives,
    objects: Objects,
    layer: anchored.Layer,
    seen: int | Tensor | None,
) -> dict[str, Tensor]:
    if isinstance(layer.head, YOLOv2):
        return v2.loss(pred, positives, objects, layer, seen)
    return v3.loss(pred, positives, objects, layer)


def _join(lists: list[Objects]) -> Objects:
    return Objects(*(torch.cat(fields, -1) for fields in zip(*lists, strict=True)))
