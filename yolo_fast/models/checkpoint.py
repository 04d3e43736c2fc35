"""Checkpoints: plain data and tensors, which ``torch.load(weights_only=True)`` opens.

A checkpoint is a dict of ``format_version``, ``model`` (its name), ``network`` (``Network.describe()``, with
the head), ``names``, ``weights``, ``image_hashes``, ``trained_on``, and ``training``, which is None but in a
run's last.pt.
Every release must read every earlier version: ``_from_version_1`` says how version 1 differs.
"""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from yolo_fast.models import Network
from yolo_fast.output_files import write_atomically

FORMAT_VERSION = 2
MARKS = (b"format_version", b"network", b"layers")  # what the file of every version begins with
_ZIP = b"PK\x03\x04"


class Checkpoint(NamedTuple):
    """A network with its name and classes, and in a run's last.pt the state to resume from."""

    model: str
    network: Network
    names: list[str]
    trained_on: Sequence[int] = ()  # marks of some training images, from an ancestor of format version 1
    training: dict[str, Any] | None = None
    image_hashes: bytes = b""  # of the images that it and its ancestors were trained on: see data/hashes.py


def save(path: Path, checkpoint: Checkpoint) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.model,
        "network": checkpoint.network.describe(),
        "names": checkpoint.names,
        "weights": {name: tensor.cpu() for name, tensor in checkpoint.network.state_dict().items()},
        "trained_on": list(checkpoint.trained_on),
        "training": checkpoint.training,
        "image_hashes": torch.from_numpy(np.frombuffer(checkpoint.image_hashes, np.uint8).copy()),
    }
    buffer = io.BytesIO()  # torch.save would report a full disk as an error about zip positions
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)  # load checks them
    try:
        torch.save(content, buffer)
    finally:
        torch.serialization.set_crc32_options(before)
    write_atomically(path, buffer.getbuffer())


def load(path: str | Path) -> Checkpoint:
    """The checkpoint, with its network on the CPU in eval mode."""
    content = _read(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a yolo_fast checkpoint")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}: upgrade yolo_fast to open it")
    with reading(path):
        if version == 1:
            content = _from_version_1(content)
        # By their storage, since a tensor's shape costs nothing in the file.
        held = {x.untyped_storage().data_ptr(): x for x in content["weights"].values()}
        count = sum(x.untyped_storage().nbytes() // x.element_size() for x in held.values())
        network = Network.from_description(content["network"], weights=count)
        network.load_state_dict(content["weights"])
        return Checkpoint(
            expect(content, "model", str),
            network.eval(),
            _checked_names(content["names"], network),
            [int(mark) for mark in expect(content, "trained_on", list | tuple)],
            content["training"],
            content["image_hashes"].numpy().tobytes(),
        )


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns whatever a rewritten file's content raises into one ``ValueError`` that names the file."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = "it lacks " if isinstance(error, KeyError) else ""
        cause = "a part has the wrong type: " if isinstance(error, AttributeError | TypeError) else cause
        raise ValueError(f"{path} is damaged: {cause}{error!s:.200}") from error


def expect(content: dict[str, Any], key: str, kind: Any) -> Any:
    """``content[key]``, which must be of this type."""
    if not isinstance(content[key], kind):
        raise ValueError(f"its {key} cannot be {content[key]!r:.80}")
    return content[key]


def _checked_names(names: Any, network: Network) -> list[str]:
    """People rename a model's classes by rewriting its file. A model from darknet weights has no names."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("its names must be a list of strings")
    if names and network.head is not None and len(names) != network.head.num_classes:
        raise ValueError(f"it has {len(names)} names for {network.head.num_classes} classes")
    return list(names)


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always letterboxed, used plain NMS, and did not record the files that a run started from.

    It had no options for reading data and no image hashes: evaluation/version_1.py has how it knew its data.
    """
    training = content["training"] and content["training"] | {"started_from": None, "data_options": None}
    content = content | {"image_hashes": torch.zeros(0, dtype=torch.uint8)}
    return content | {
        "network": content["network"] | {"letterbox": True, "diou_beta": None},
        "training": training,
    }


def _read(path: str | Path) -> Any:
    with open(path, "rb") as file:
        if file.read(len(_ZIP)) != _ZIP:
            raise ValueError(f"{path} is damaged, or not a yolo_fast checkpoint")
        try:  # torch.load ignores the zip's checksums
            with zipfile.ZipFile(file) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > 100 * os.path.getsize(path):
                    raise zipfile.BadZipFile("it would unpack to over 100 times its size")
                if broken := archive.testzip():
                    raise zipfile.BadZipFile(f"{broken} fails its checksum")
                pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                pickled = archive.read(pickles[0]) if pickles else b""
        except Exception as error:  # damage to the zip's headers raises many kinds
            raise ValueError(f"{path} is damaged: {error}") from error
        if not all(mark in pickled for mark in MARKS) and (
            b"ultralytics." in pickled or b"models.yolo" in pickled
        ):
            raise ValueError(
                f"{path} is an Ultralytics or YOLOv5 model, not a yolo_fast checkpoint. Train and run it "
                "in its own library, which yolo_fast.adapters speeds up: see docs/adapters.md"
            )
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # so does the unpickler
            raise ValueError(f"{path} is not a yolo_fast checkpoint") from error


def is_version_1(path: Path) -> bool:
    try:
        return torch.load(path, map_location="meta", weights_only=True)["format_version"] == 1
    except Exception:  # absent, damaged or no checkpoint
        return False


def is_checkpoint(path: str | Path) -> bool:
    """Whether a file's name or first bytes say so. Darknet's have many endings, such as ``.conv.74``."""
    if Path(path).suffix.lower() in (".pt", ".pth"):
        return True
    with open(path, "rb") as file:
        return file.read(4) == _ZIP
