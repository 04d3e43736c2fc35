"""A head's numbers as tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """``torch.tensor(values)``, which neither waits for a GPU nor keeps a CUDA graph from capturing it."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _pinned(tuple(values), dtype).to(device, non_blocking=True)


# Never freed, since a graph copies from the same address at every replay.
@functools.cache
def _pinned(values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True)
