"""Darknet's .weights files: a short header, then each layer's float32 arrays with no names or shapes."""

import itertools
import os
import struct

import numpy as np
import torch
from torch import Tensor, nn

from yolo_fast.models.layers import BatchNorm, Linear
from yolo_fast.models.network import Network

_VERSION = struct.Struct("<3i")


def load_darknet_weights(
    network: Network, weights: str | os.PathLike[str], *, backbone_only: bool = False
) -> None:
    """Fill ``network`` from a .weights file, which with ``backbone_only`` may end after any layer.

    A file that does not fit raises a ``ValueError``, and leaves the network as it was.
    """
    start, transposed = _check_file(network, weights, backbone_only)
    values = torch.from_numpy(np.fromfile(weights, "<f4", offset=start).astype(np.float32, copy=False))
    copies = []
    for position, layer in enumerate(network.layers):
        for name, tensor in _arrays(network, position).items() if len(values) else ():
            stored, values = values[: tensor.numel()], values[tensor.numel() :]
            if not stored.isfinite().all() or (name == "variance" and stored.min() < 0):
                raise ValueError(
                    f"{weights} is damaged or for another network: {_name(network, position)} gets an "
                    f"impossible {name}"
                )
            if transposed and name == "weight" and isinstance(layer, Linear):
                tensor = tensor.T
            copies.append((tensor, stored.view(tensor.shape)))
    with torch.no_grad():
        for tensor, stored in copies:
            tensor.copy_(stored)


def stored_classes(network: Network, weights: str | os.PathLike[str]) -> int | None:
    """The number of classes for which ``network`` would fill this file exactly, if that is not its own.

    Darknet users edit the classes of a .cfg and start from the weights of the original.
    """
    start, size, _ = _read_header(weights)
    ends = _ends(network, start)
    if network.head is None or size in ends:
        return None
    count = network.head.num_classes
    try:
        with torch.device("meta"):
            head = network.head.with_fields(num_classes=count + 1)
            larger = Network(network.layers, head, network.image_size, network.channels)
    except ValueError:  # its output layers do not follow the head
        return None
    more, rest = divmod(size - ends[-1], _ends(larger, start)[-1] - ends[-1])
    return count + more if rest == 0 and count + more > 0 else None


def _read_header(weights: str | os.PathLike[str]) -> tuple[int, int, bool]:
    """Where the file's arrays start, its length, and whether linear weights are transposed."""
    with open(weights, "rb") as file:
        header, size = file.read(_VERSION.size), os.fstat(file.fileno()).st_size
    if size < _VERSION.size + 8:
        raise ValueError(f"{weights} is truncated: it has only {size} bytes")
    major, minor, _ = _VERSION.unpack(header)
    if not (0 <= major < 2**16 and 0 <= minor < 2**16):
        raise ValueError(f"{weights} is not a darknet .weights file: it begins with {header!r}")
    start = _VERSION.size + (8 if 10 * major + minor >= 2 and max(major, minor) < 1000 else 4)
    return start, size, max(major, minor) > 1000


def _ends(network: Network, start: int) -> list[int]:
    """Where in the file each layer's arrays end."""
    sizes = [4 * sum(map(Tensor.numel, _arrays(network, i).values())) for i in range(len(network.layers))]
    return [start + end for end in itertools.accumulate(sizes)]


def _check_file(network: Network, weights: str | os.PathLike[str], backbone_only: bool) -> tuple[int, bool]:
    """Check the file's length. Gives where its arrays start, and whether linear weights are transposed."""
    start, size, transposed = _read_header(weights)
    ends = _ends(network, start)
    counts = f"it has {size:,} bytes, and the network needs {ends[-1]:,}"
    if classes := stored_classes(network, weights):
        counts += f", as if the weights were for {classes} classes"
    if size > ends[-1]:
        raise ValueError(f"{weights} is for another network: {counts}")
    at_boundary = size > start and size in ends
    if size < ends[-1] and not (backbone_only and at_boundary):
        where = _name(network, next(position for position, end in enumerate(ends) if end > size))
        hint = ". If it holds only a backbone, pass backbone_only=True" if at_boundary else ""
        raise ValueError(f"{weights} is truncated or for another network: {counts}; {where} is cut off{hint}")
    return start, transposed


def _name(network: Network, position: int) -> str:
    return f"layer {position} ({type(network.layers[position]).__name__})"


def _arrays(network: Network, position: int) -> dict[str, Tensor]:
    """A layer's tensors, in the order of the file."""
    layer, arrays, statistics = network.layers[position], {}, {}
    for module in network.blocks[position].modules():
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            buffers = dict(module.named_buffers())
            statistics = {"scale": own.pop("weight"), "mean": buffers["running_mean"]}
            statistics["variance"] = buffers["running_var"]
        arrays.update(own)
    if isinstance(layer, BatchNorm) or not arrays:
        return statistics
    bias, weight = {"bias": arrays["bias"]}, {"weight": arrays["weight"]}
    return bias | weight | statistics if isinstance(layer, Linear) else bias | statistics | weight
