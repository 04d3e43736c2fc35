"""From a ``--device`` to a torch device that works."""

import os

import torch


def choose_device(device: str | torch.device | None) -> torch.device:
    """``device``, or by default a GPU if there is one. Under ``torchrun``, "cuda" is this process's GPU."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen.type == "cuda" and chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error
    return chosen
