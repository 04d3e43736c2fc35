"""A trained network with its class names, run on images of any size."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolo_fast import ops
from yolo_fast.data import DataError, Letterbox, files, read_image
from yolo_fast.data.dataset import clean_name
from yolo_fast.data.images import read_fitted, stack, upright
from yolo_fast.heads import Head
from yolo_fast.models import Network
from yolo_fast.training import checkpoint, machine, pictures, sources
from yolo_fast.training.metrics import Found

RESULTS = "detections.json"


def as_input(images: Tensor, device: torch.device) -> Tensor:
    """uint8 images as a network takes them."""
    return images.to(device, non_blocking=True).float().div_(255)


@dataclass(frozen=True)
class Detector:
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

    def __call__(self, image: str | Path | Image.Image, **nms_options: Any) -> Found:
        """The objects in an image, in its own upright pixels. The options are those of ``ops.detect``."""
        if isinstance(image, Image.Image):
            image = upright(image)
            letterbox = Letterbox((image.height, image.width), self.network.image_size)
        else:
            image, letterbox = read_fitted(image, self.network.image_size)
        return self.on_batch(stack([letterbox.apply(image)]), [letterbox], **nms_options)[0]

    @torch.no_grad()
    def on_batch(self, images: Tensor, letterboxes: Sequence[Letterbox], **nms_options: Any) -> list[Found]:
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
            results.append(Found(inside[shows], scores[i, :count][shows], labels[i, :count][shows]))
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
    network.to(machine.local(device).device, memory_format=torch.channels_last)  # type: ignore[call-overload]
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


def detect_files(
    detector: Detector,
    images: Iterable[str | Path],
    out: str | Path,
    *,
    quiet: bool = False,
    **nms_options: Any,
) -> list[dict[str, Any]]:
    """Write a picture for each image, or a folder's, and detections.json into ``out``. Gives its records.

    An unreadable image gets a record with an ``error``, and stops no other.
    """
    out = Path(out)
    targets = _plan_pictures(_list_images(images, out), out)
    out.mkdir(parents=True, exist_ok=True)
    records: list[dict[str, Any]] = []
    try:
        with machine.local(detector.device, quiet=quiet).bar("Detecting", len(targets)) as bar:
            for path, target in targets.items():
                try:
                    records.append({"image": str(path), **_detect_file(detector, path, target, nms_options)})
                except DataError as error:
                    records.append({"image": str(path), "error": str(error), "detections": []})
                bar.update()
    finally:
        if records:
            checkpoint.write_atomically(out / RESULTS, json.dumps(records, indent=1).encode())
    return records


def _detect_file(detector: Detector, path: Path, target: Path, nms_options: dict[str, Any]) -> dict[str, Any]:
    image, found = read_image(path), detector(path, **nms_options)
    pictures.draw(image, found, detector.names).save(target, quality=90)
    detections = [
        {"name": detector.names[label], "label": label, "score": round(score, 4), "box": box}
        for box, score, label in zip(
            found.boxes.round(2).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
    ]
    return {"picture": target.name, "width": image.width, "height": image.height, "detections": detections}


def _list_images(images: Iterable[str | Path], out: Path) -> list[Path]:
    paths: list[Path] = []
    for entry in map(Path, [images] if isinstance(images, str | Path) else images):
        if not entry.exists():
            raise DataError(f"{entry}: no such file or folder")
        found = [entry]
        if entry.is_dir():
            found = files.images_among(files.walk(entry))
            if (out / RESULTS).exists() and not entry.samefile(
                out
            ):  # an earlier call's pictures are no input
                found = [path for path in found if not path.parent.samefile(out)]
            if not found:
                raise DataError(f"{entry}: no images in this folder")
        paths += found
    return list(dict.fromkeys(paths))


def _plan_pictures(paths: list[Path], out: Path) -> dict[Path, Path]:
    """A file for each image's picture. It replaces nothing but an earlier call's picture."""
    targets: dict[Path, Path] = {}
    uses: dict[str, int] = {}
    inputs = {os.path.realpath(path) for path in paths}
    for path in paths:
        stem, suffix = path.stem, path.suffix if path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
        while (key := files.fold(stem + suffix)) in uses:
            uses[key] += 1
            stem = f"{stem}-{uses[key]}"
        uses[key], target = 1, out / (stem + suffix)
        if target.exists() and (os.path.realpath(target) in inputs or not (out / RESULTS).exists()):
            raise ValueError(f"{target} would be overwritten: choose another --out")
        targets[path] = target
    return targets
