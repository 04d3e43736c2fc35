"""A detector's mAP on a data set."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolo_fast.data import Dataset, Letterbox, Sample, load_dataset
from yolo_fast.data.batches import Loader, Scenes, in_order
from yolo_fast.data.dataset import match_names, table
from yolo_fast.extras import MissingExtra
from yolo_fast.training import machine as machines
from yolo_fast.training import metrics
from yolo_fast.training.detector import Detector
from yolo_fast.training.machine import Machine
from yolo_fast.training.metrics import Found

# Average precision gains from every weak guess, so far more is kept than a picture would show.
NMS_OPTIONS = {"score_threshold": 0.001, "iou_threshold": 0.55, "max_detections": 300, "multi_label": True}

_COLUMNS = {
    "map50": "VOC AP50",
    "map50_11point": "11-point",
    "map": "COCO AP",
    "coco_map50": "AP50",
    "coco_map75": "AP75",
}


class Examiner:
    """Runs detectors over a split. Each process takes its share of the images, and all get every result."""

    def __init__(
        self,
        samples: Sequence[Sample],
        names: Sequence[str],
        size: tuple[int, int],
        machine: Machine,
        batch_size: int,
    ) -> None:
        self.samples, self._names, self._size, self._machine = samples, names, size, machine
        self._scenes = Scenes(samples[machine.rank :: machine.processes], size)
        self._orders = in_order(range(len(self._scenes.samples)), batch_size, size)
        self._loader = Loader(self._scenes, machine.workers)

    def preload(self) -> "Examiner":
        self._scenes.preload()
        return self

    def find(self, detector: Detector, **nms_options: Any) -> list[Found]:
        """Each image's detections, labelled with the data's classes."""
        to_data, machine = match_names(detector.names, self._names), self._machine
        if (to_data < 0).all():
            raise ValueError(
                f"no class name is shared: the model has {', '.join(detector.names):.100}; "
                f"the data has {', '.join(self._names):.100}. Give the model's with --names"
            )
        classes = np.flatnonzero(to_data >= 0).tolist() if (to_data < 0).any() else None
        mine = []
        with machine.bar("Evaluating", len(self._orders), delay=1) as bar:
            for order, batch in zip(self._orders, self._loader(self._orders), strict=True):
                letterboxes = [Letterbox(self._scenes.samples[i].size, self._size) for i in order.indices]
                found = detector.on_batch(
                    batch.images, letterboxes, classes=classes, **NMS_OPTIONS | nms_options
                )
                mine += [image._replace(labels=to_data[image.labels]) for image in found]
                bar.update()
        shares = machine.gather(mine)
        return [shares[i % machine.processes][i // machine.processes] for i in range(len(self.samples))]


def evaluate(
    detector: Detector,
    data: str | Path | Dataset,
    split: str | None = None,
    *,
    batch_size: int = 16,
    workers: int | None = None,
    quiet: bool = False,
    **nms_options: Any,
) -> dict[str, Any]:
    """VOC and COCO AP as plain data, overall and for each class. Classes are matched by name.

    ``split`` defaults to test, else validation. Data without splits of its own is taken whole, unless the
    detector was trained on it. A class that the model lacks scores 0.
    Without the ``train`` extra, the COCO figures are None.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be 1 or more, got {batch_size}")
    dataset = data if isinstance(data, Dataset) else load_dataset(data)
    split = split or _default_split(detector, dataset)
    samples, count = dataset.split(split), len(dataset.names)
    with machines.joined(detector.device, workers, quiet) as machine:
        examiner = Examiner(samples, dataset.names, detector.network.image_size, machine, batch_size)
        found = examiner.find(detector, **nms_options)
    voc = metrics.voc_ap(samples, found, count)
    columns: dict[str, np.ndarray | None] = dict.fromkeys(_COLUMNS)
    columns |= {"map50": voc.all_point, "map50_11point": voc.eleven_point}
    try:
        coco = metrics.coco_ap(samples, found, count)
        columns |= {"map": coco.mean(axis=0), "coco_map50": coco[0], "coco_map75": coco[5]}
    except MissingExtra as error:
        warnings.warn(str(error), stacklevel=2)
    objects, known = metrics.count_objects(samples, count), set(match_names(detector.names, dataset.names))
    classes = {
        name: {"objects": int(objects[label]), "in_model": label in known}
        | {
            key: None if ap is None or math.isnan(ap[label]) else float(ap[label])
            for key, ap in columns.items()
        }
        for label, name in enumerate(dataset.names)
    }
    means = {key: None if ap is None else metrics.mean(ap) for key, ap in columns.items()}
    return {
        "split": split,
        "images": len(samples),
        "objects": int(objects.sum()),
        **means,
        "classes": classes,
    }


def describe(report: dict[str, Any]) -> str:
    """What ``evaluate`` gave, as a table."""
    rows = [["", "objects", *_COLUMNS.values()]]
    for name, row in [*report["classes"].items(), ("mean", report)]:
        figures = ["-" if row[key] is None else f"{row[key]:.3f}" for key in _COLUMNS]
        rows.append(
            [
                name if row.get("in_model", True) else f"{name} (not in the model)",
                str(row["objects"]),
                *figures,
            ]
        )
    return f"{table(rows)}\n{headline(report['map50'], report['split'], report['images'])}"


def headline(map50: float, split: str, images: int) -> str:
    return f"On {images} images ({split}):\nmAP50 {map50:.4f}"


def _default_split(detector: Detector, dataset: Dataset) -> str:
    is_unsplit = dataset.held_out == "val" and dataset.made_validation
    return "all" if is_unsplit and set(detector.trained_on).isdisjoint(dataset.marks()) else dataset.held_out
