"""When a library's own code is the better choice, and how an adapter says so."""

import logging

import torch

from yolo_fast import backends

log = logging.getLogger("yolo_fast")


def missing_kernel(
    device: torch.device, op: str, spec: str | None = None, options: tuple[str, ...] = ()
) -> str | None:
    """Why only our reference could run on ``device``, if so. It is slower than the libraries' own code."""
    found = backends.find(device, op, spec, options)
    return f"no kernel runs on {device} ({found})" if isinstance(found, str) else None
