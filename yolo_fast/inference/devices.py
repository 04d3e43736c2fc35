"""From a ``--device`` to a torch device that works."""

import os

import torch


def choose_device(device: str | int | torch.device | None) -> torch.device:
    """``device``, or by default a GPU if there is one.

    A bare number is that GPU. Under ``torchrun``, "cuda" is this process's GPU.
    """
    name = str(device if device not in (None, "") else "cuda" if torch.cuda.is_available() else "cpu")
    if "," in name:
        raise ValueError(
            f"cannot use the device {name}: for several GPUs, start with torchrun --nproc-per-node N"
        )
    try:
        chosen = torch.device(f"cuda:{name}" if name.isdecimal() else name)
        if chosen.type == "meta":
            raise RuntimeError("it holds no data")
        if chosen.type == "cuda":
            if chosen.index is None:
                chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if not 0 <= chosen.index < (count := torch.cuda.device_count()):
                raise RuntimeError(
                    f"it means GPU {chosen.index} ({chosen}), and torch finds "
                    + (
                        f"only GPUs 0 to {count - 1}"
                        if count
                        else "no GPU here. For the CPU, pass --device cpu"
                    )
                )
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from error
    return chosen
