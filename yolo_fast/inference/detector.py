"""A trained network with its class names, run on images of any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolo_fast import ops
from yolo_fast.data import Letterbox, files
from yolo_fast.data.dataset import clean_name
from yolo_fast.data.images import read_fitted, stack, upright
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

    def __call__(self, image: str | Path | Image.Image, **nms_options: Any) -> ImageDetections:
        """The objects in an image, in its own upright pixels. The options are those of ``ops.detect``."""
        if isinstance(image, Image.Image):
            image = upright(image)
            letterbox = Letterbox((image.height, image.width), self.network.image_size)
        else:
            image, letterbox = read_fitted(image, self.network.image_size)
        return self.on_batch(stack([letterbox.apply(image)]), [letterbox], **nms_options)[0]

    @torch.no_grad()
    def on_batch(
        self, images: Tensor, letterboxes: Sequence[Letterbox], **nms_options: Any
    ) -> list[ImageDetections]:
        """As a call, for uint8 ``[N, 3, H, W]`` that these letterboxes made."""
        if self.network.training:
            self.network.eval()
        pred = self.network(as_input(images, self.device))
        found = ops.detect(pred, self.head, image_size=images.shape[2:], backend=self.backend, **nms_options)
        boxes, scores, labels, _, counts = (tensor.cpu().numpy() for tensor in found)
        results = []
        for i, (letterbox, count) in enumerate(zip(letterboxes, counts, strict=True)):
            inside = letterbox.to_image(boxes[i, :count].astype(np.float64))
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

    ``names`` is a list or a file with a class a line; without any, classes are named by their numbers.
    ``size`` makes the input a square of that side.
    """
    given = files.read_names(names) if isinstance(names, str | Path) else [clean_name(n) for n in names or []]
    stored = sources.load_weighted(model, weights, num_classes=len(given) or None)
    network = stored.network
    if network.head is None:
        raise ValueError(f"{weights or model} is a classifier: give it to train as --weights")
    count = network.head.num_classes
    if given and len(given) != count:
        raise ValueError(f"the model has {count} classes, but {len(given)} names were given")
    if size is not None:
        network.image_size = check_size(network, (size, size))
    network.to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Detector(
        network, given or stored.names or [str(label) for label in range(count)], backend, stored.trained_on
    )


def check_size(network: Network, size: tuple[int, int]) -> tuple[int, int]:
    multiple = network.size_multiple
    if multiple is None and size != network.image_size:
        raise ValueError(
            f"this network's input is fixed at {network.image_size[1]} x {network.image_size[0]}"
        )
    if multiple is not None and (min(size) < 1 or size[0] % multiple or size[1] % multiple):
        raise ValueError(f"size must be a positive multiple of {multiple} for this network, got {max(size)}")
    return size
