"""The options of ``yolo_loss`` and the names of its terms, for the op and the reference alike."""

import torch
from torch import Tensor

from yolo_fast.heads import Head
from yolo_fast.transfers import to_device


def name_terms(head: Head, terms: Tensor, dropped: Tensor) -> dict[str, Tensor]:
    """What ``return_terms`` gives for ``terms``, which are in the order of ``head.terms``."""
    return dict(zip(head.terms, terms.detach().unbind(), strict=True)) | {"dropped": dropped}


def is_mean(reduction: str) -> bool:
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}')
    return reduction == "mean"


def read_seen(seen: int | Tensor | None, head: Head, device: torch.device) -> Tensor | None:
    """``seen`` as an int64 scalar, or None where it is known to be past the head's prior phase."""
    if seen is None:
        return None
    if isinstance(seen, int):
        return torch.zeros((), dtype=torch.int64, device=device) if max(seen, 0) < head.prior_phase else None
    if not isinstance(seen, Tensor) or seen.numel() != 1:
        raise TypeError(f"seen must be None, an int or a tensor of one element, got {seen!r:.100}")
    if not head.prior_phase:
        return None
    # A copy, since its owner may count on before the backward pass.
    return to_device("seen", seen.detach().reshape(()).to(torch.int64, copy=True), device)
