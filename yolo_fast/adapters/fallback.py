"""When a library's own code is the better choice, and how an adapter says so."""

import functools
import logging

import torch

from yolo_fast import backends

log = logging.getLogger("yolo_fast")


@functools.cache
def missing_kernel(device: torch.device, in_triton: bool = True) -> str | None:
    """Why only our reference could run on ``device``, if so. It is slower than the libraries' own code."""
    found = backends.find(device, in_triton)
    return f"no kernel runs on {device} ({found})" if isinstance(found, str) else None
