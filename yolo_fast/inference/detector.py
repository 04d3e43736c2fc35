"""A trained network with its class names, run on images of any size."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolo_fast import ops
from yolo_fast.data import files, read_image
from yolo_fast.data.dataset import clean_name
from yolo_fast.data.fitting import InputTransform, stack
from yolo_fast.data.images import upright
from yolo_fast.heads import Head
from yolo_fast.inference.devices import choose_device
from yolo_fast.models import Network, sources


class ImageDetections(NamedTuple):
    """An image's detections."""

    boxes: np.ndarray  # [n, 4] xyxy, in the image's own pixels
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n] int64


def as_input(images: Tensor, device: torch.device) -> Tensor:
    """uint8 images as a network takes them."""
    return images.to(device, non_blocking=True).float().div_(255)


@dataclass(frozen=True)
class Detector:
    """A trained network with its class names. Call it on an image; ``load_detector`` makes one."""

    network: Network
    names: list[str]
    backend: str | None = None
    trained_on: Sequence[int] = ()  # some of that data's marks

    @property
    def head(self) -> Head:
        assert self.network.head is not None
        return self.network.head

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def transform(self, size: tuple[int, int]) -> InputTransform:
        """How an image of this ``(height, width)`` is fitted to the network's input."""
        return InputTransform(size, self.network.image_size, self.network.letterbox)

    def __call__(self, image: str | Path | Image.Image, **nms_options: Any) -> ImageDetections:
        """The objects in an image, in its own upright pixels. The options are those of ``ops.detect``."""
        image = upright(image) if isinstance(image, Image.Image) else read_image(image)
        transform = self.transform((image.height, image.width))
        return self.on_batch(stack([transform.apply(image)]), [transform], **nms_options)[0]

    @torch.no_grad()
    def on_batch(
        self, images: Tensor, transforms: Sequence[InputTransform], **nms_options: Any
    ) -> list[ImageDetections]:
        """As a call, for uint8 ``[N, 3, H, W]`` that these transforms made."""
        if self.network.training:
            self.network.eval()
        pred = self.network(as_input(images, self.device))
        found = ops.detect(pred, self.head, image_size=images.shape[2:], backend=self.backend, **nms_options)
        boxes, scores, labels, _, counts = (tensor.cpu().numpy() for tensor in found)
        results = []
        for i, (transform, count) in enumerate(zip(transforms, counts, strict=True)):
            inside = transform.to_image(boxes[i, :count].astype(np.float64))
            shows = (inside[:, 2:] > inside[:, :2]).all(axis=1)  # not so for a box in the letterbox's margin
            results.append(ImageDetections(inside[shows], scores[i, :count][shows], labels[i, :count][shows]))
        return results


def load_detector(
    model: str | Path,
    weights: str | Path | None = None,
    names: str | Path | Sequence[str] | None = None,
    *,
    size: int | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
) -> Detector:
    """From a checkpoint, or from a darknet .cfg or a network's name with darknet ``weights``.

    ``names`` is a list, or a file with one class per line. It defaults to the checkpoint's, or to the
    .names file beside the .cfg; without any, classes are named by their numbers.
    ``size`` makes the input a square of that side.
    """
    given = files.read_names(names) if isinstance(names, str | Path) else [clean_name(n) for n in names or []]
    stored = sources.load_weighted(model, weights, num_classes=len(given) or None)
    network = stored.network
    if network.head is None:
        raise ValueError(f"{weights or model} is a classifier: give it to train as --weights")
    sources.check_channels(network)
    count = network.head.num_classes
    if given and len(given) != count:
        raise ValueError(f"the model has {count} classes, but {len(given)} names were given")
    if not given and not stored.names and not sources.is_name(model):
        given = _names_beside(Path(model).with_suffix(".cfg"), count)
    if size is not None:
        network.image_size = check_size(network, (size, size))
    network.to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Detector(
        network, given or stored.names or [str(label) for label in range(count)], backend, stored.trained_on
    )


def _names_beside(cfg: Path, count: int) -> list[str]:
    """From the .names file that is named like ``cfg``, or is the only one in its folder."""
    found = sorted(
        file for file in cfg.parent.iterdir() if file.suffix.lower() == ".names" and file.is_file()
    )
    found = [file for file in found if not file.name.startswith(".")]
    found = [file for file in found if file.stem == cfg.stem] or found
    if not found:
        return []
    problem = f"{cfg.parent} has several .names files"
    if len(found) == 1:
        names = files.read_names(found[0])
        if len(names) == count:
            return names
        problem = f"{found[0]} has {len(names)} names for {count} classes"
    warnings.warn(f"{problem}, so the classes are numbered: name them with --names", stacklevel=3)
    return []


def check_size(network: Network, size: tuple[int, int]) -> tuple[int, int]:
    multiple = network.size_multiple
    if multiple is None and size != network.image_size:
        raise ValueError(
            f"this network's input is fixed at {network.image_size[1]} x {network.image_size[0]}"
        )
    if multiple is not None and (min(size) < 1 or size[0] % multiple or size[1] % multiple):
        raise ValueError(f"size must be a positive multiple of {multiple} for this network, got {max(size)}")
    return size
