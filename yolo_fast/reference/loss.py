"""The loss of every head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_fast.geometry import Prediction, Shape, as_tensors
from yolo_fast.heads import Head, YOLOv1
from yolo_fast.loss_options import is_mean, name_terms, read_seen
from yolo_fast.reference.encoding_checks import raise_first
from yolo_fast.reference.inputs import read_prediction
from yolo_fast.reference.objects import can_read, read_extras, read_rows
from yolo_fast.reference.registry import module_of
from yolo_fast.targets import as_extras, as_targets, check_targets
from yolo_fast.transfers import to_device


def yolo_loss(
    pred: Prediction,
    targets: Prediction,
    head: Head = YOLOv1(),
    *,
    image_size: Shape | None = None,
    reduction: str = "mean",
    seen: int | Tensor | None = None,
    return_terms: bool = False,
    **extras: Tensor | None,
) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
    """The twin of ``ops.yolo_loss``."""
    terms, dropped = loss_terms(
        as_tensors(pred), targets, head, image_size=image_size, reduction=reduction, seen=seen, **extras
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
    **extras: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The weighted and reduced terms, in the order of ``head.terms``, and the number of dropped boxes."""
    mean = is_mean(reduction)
    pred, geometry = read_prediction(pred, head, image_size)
    targets, device, dtype = (
        as_targets(targets, head) + as_extras(extras, head),
        pred[0].device,
        pred[0].dtype,
    )
    module, seen = module_of(head), read_seen(seen, head, device)
    keywords = {} if seen is None else {"seen": seen}

    if check_targets(targets, head, geometry, device):
        checked = all(can_read(tensor) for tensor in targets)
        if checked:
            check_encoding(targets, head)
        encoded = [to_device("targets", tensor.detach(), device).to(dtype) for tensor in targets]
        named = module.encoded_loss(pred, encoded, head, geometry, **keywords)
        dropped, any_bad = torch.zeros((), dtype=torch.int64, device=device), None
        if not checked:
            faults = module.encoding_faults(encoded, head)
            any_bad = torch.stack([cells.any() for each in faults for cells in each.broken.values()]).any()
    else:
        objects, dropped, any_bad = read_rows(targets[0], geometry.batch, head, device, dtype)
        given, any_bad = read_extras(targets, head, device, any_bad)
        named = module.loss(pred, objects, head, geometry, **keywords, **given)
        dropped = dropped + named.pop("dropped", 0)
    if sorted(named) != sorted(head.terms):
        raise RuntimeError(f"the reference of {head.kind} gives the terms {tuple(named)}, not {head.terms}")

    terms = torch.stack([named[name] for name in head.terms])
    if any_bad is not None:
        terms = terms * torch.where(any_bad, torch.nan, 1.0)
    if head.sums_over_images:
        return (terms / max(geometry.batch, 1) if mean else terms), dropped
    return (terms if mean else terms * geometry.batch), dropped


def check_encoding(encoded: Sequence[Tensor], head: Head) -> None:
    """Raise a ``ValueError`` if dense targets are not this head's encoding."""
    raise_first(module_of(head).encoding_faults([tensor.detach().float() for tensor in encoded], head), head)
