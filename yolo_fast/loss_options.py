"""The options of ``yolo_loss`` and the names of its terms, for the op and the reference alike."""

import torch
from torch import Tensor

from yolo_fast.heads import Head

TERMS = ("box", "objectness", "class", "distance")


def name_terms(head: Head, terms: Tensor, dropped: Tensor) -> dict[str, Tensor]:
    """What ``return_terms`` gives for ``terms [4]``, which are in the order of ``TERMS``."""
    values = terms.detach().unbind()
    return {name: values[TERMS.index(name)] for name in head.terms} | {"dropped": dropped}


def is_mean(reduction: str) -> bool:
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}')
    return reduction == "mean"


def read_seen(seen: int | Tensor | None, device: torch.device) -> int | Tensor | None:
    """A tensor is copied, since its owner may count on before the backward pass."""
    if isinstance(seen, Tensor) and seen.numel() == 1:
        return seen.reshape(()).to(device, torch.int64, non_blocking=device.type != "cpu", copy=True)
    if seen is None or isinstance(seen, int):
        return seen
    raise TypeError(f"seen must be None, an int or a tensor of one element, got {seen!r:.100}")
