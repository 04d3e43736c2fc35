"""Checkpoints: plain data and tensors, which ``torch.load(weights_only=True)`` opens.

Version 1 is a dict of ``format_version``, ``model`` (its name), ``network`` (``Network.describe()``, with the
head), ``names``, ``weights``, ``trained_on``, and ``training``, which is None but in a run's last.pt.
Every later release must read it.
"""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from yolo_fast.models import Network

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    model: str
    network: Network
    names: list[str]
    trained_on: Sequence[int] = ()  # some of that data's marks
    training: dict[str, Any] | None = None


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Afterwards ``path`` holds ``data``, or after any failure what it held before."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, checkpoint: Checkpoint) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.model,
        "network": checkpoint.network.describe(),
        "names": checkpoint.names,
        "weights": {name: tensor.cpu() for name, tensor in checkpoint.network.state_dict().items()},
        "trained_on": list(checkpoint.trained_on),
        "training": checkpoint.training,
    }
    buffer = io.BytesIO()  # torch.save would report a full disk as an error about zip positions
    torch.save(content, buffer)
    write_atomically(path, buffer.getbuffer())


def load(path: str | Path) -> Checkpoint:
    """The checkpoint, with its network on the CPU in eval mode."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises many kinds
            raise ValueError(f"{path} is damaged, or not a yolo_fast checkpoint") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a yolo_fast checkpoint")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}: upgrade yolo_fast to open it")
    try:
        network = Network.from_description(content["network"])
        network.load_state_dict(content["weights"])
        return Checkpoint(
            content["model"],
            network.eval(),
            list(content["names"]),
            content["trained_on"],
            content["training"],
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r:.200}") from error


def is_checkpoint(path: str | Path) -> bool:
    """Whether a file's name or first bytes say so. Darknet's have many endings, such as ``.conv.74``."""
    if Path(path).suffix.lower() in (".pt", ".pth"):
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"
