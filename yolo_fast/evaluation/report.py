"""A detector's mAP on a data set."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from yolo_fast.data import Dataset, load_dataset
from yolo_fast.data.dataset import table
from yolo_fast.evaluation import distributed, metrics
from yolo_fast.evaluation.evaluator import Evaluator
from yolo_fast.extras import MissingExtra
from yolo_fast.inference.detector import Detector

_COLUMNS = {
    "map50": "VOC AP50",
    "map50_11point": "11-point",
    "map": "COCO AP",
    "coco_map50": "AP50",
    "coco_map75": "AP75",
}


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
    with distributed.joined(detector.device, workers, quiet) as context:
        evaluator = Evaluator(samples, dataset.names, detector, context, batch_size)
        found = evaluator.find(**nms_options)
    voc = metrics.voc_ap(samples, found, count)
    columns: dict[str, np.ndarray | None] = dict.fromkeys(_COLUMNS)
    columns |= {"map50": voc.all_point, "map50_11point": voc.eleven_point}
    try:
        coco = metrics.coco_ap(samples, found, count)
        columns |= {"map": coco.mean(axis=0), "coco_map50": coco[0], "coco_map75": coco[5]}
    except MissingExtra as error:
        warnings.warn(str(error), stacklevel=2)
    objects, known = metrics.count_objects(samples, count), set(evaluator.to_data)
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
