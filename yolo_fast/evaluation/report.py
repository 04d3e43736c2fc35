"""A detector's mAP on a data set."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from yolo_fast.data import DataError, Dataset, Sample
from yolo_fast.data.dataset import table
from yolo_fast.data.load import Paths, as_dataset
from yolo_fast.evaluation import distributed, held_out, metrics, plots
from yolo_fast.evaluation.curves import score_curves
from yolo_fast.evaluation.evaluator import NMS_OPTIONS, Evaluator
from yolo_fast.extras import MissingExtra
from yolo_fast.inference.detector import Detector

_COLUMNS = {
    "map50": "VOC AP50",
    "map50_11point": "11-point",
    "map": "COCO AP",
    "coco_map50": "AP50",
    "coco_map75": "AP75",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


def evaluate(
    detector: Detector,
    data: str | Path | Dataset,
    split: str | None = None,
    *,
    train: Paths = None,
    val: Paths = None,
    test: Paths = None,
    labels: str | Path | None = None,
    fractions: bool = False,
    skip_unreadable: bool = False,
    plot: str | Path | None = None,
    batch_size: int = 16,
    workers: int | None = None,
    quiet: bool = False,
    **nms_options: Any,
) -> dict[str, Any]:
    """VOC and COCO AP as plain data, overall and for each class. Classes are matched by name.

    Precision, recall and F1 are those at ``best_threshold``, the score threshold of the highest mean F1.
    ``plot`` is a file for their curves.

    ``split`` defaults to test, else validation. Data without splits of its own is taken whole. Unless a split
    is named, the images that the detector was trained on are left out. A class that the model lacks scores 0.
    Without the ``train`` extra, the COCO figures are None. ``load_dataset`` explains the options for reading.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be 1 or more, got {batch_size}")
    if plot is not None:
        plots.check_plottable(Path(plot), "--plot")
    dataset = as_dataset(
        data, quiet, skip_unreadable, train=train, val=val, test=test, labels=labels, fractions=fractions
    )
    split, samples, left_out = (
        (split, dataset.split(split), 0) if split else _default_split(detector, dataset)
    )
    count = len(dataset.names)
    with distributed.joined(detector.device, workers, quiet) as context:
        context.remark(*([] if dataset is data else dataset.remarks()))
        evaluator = Evaluator(samples, dataset.names, detector, context, batch_size)
        found = evaluator.find(**nms_options)
    curves = score_curves(samples, found, count, (NMS_OPTIONS | nms_options)["score_threshold"])
    if plot is not None and context.leads:
        plots.plot_score_curves(curves, dataset.names, Path(plot))
    voc = metrics.voc_ap(samples, found, count)
    columns: dict[str, np.ndarray | None] = dict.fromkeys(_COLUMNS)
    columns |= {"map50": voc.all_point, "map50_11point": voc.eleven_point} | curves.at_best(count)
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
        "left_out": left_out,
        "objects": int(objects.sum()),
        **means,
        "best_threshold": None if curves.best is None else float(curves.thresholds[curves.best]),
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
    lines = [table(rows), *([held_out.left_out(report["left_out"])] if report["left_out"] else [])]
    if (threshold := report["best_threshold"]) is not None:
        lines.append(
            f"Precision and recall are at IoU 0.5 and --score-threshold {threshold:g}, the best for F1."
        )
    return "\n".join([*lines, headline(report["map50"], report["split"], report["images"])])


def headline(map50: float, split: str, images: int) -> str:
    return f"On {images} images ({split}):\nmAP50 {map50:.4f}"


def _default_split(detector: Detector, dataset: Dataset) -> tuple[str, list[Sample], int]:
    """The split's name, its images that the detector was not trained on, and the number of the others."""
    split = "all" if dataset.held_out == "val" and dataset.made_validation else dataset.held_out
    samples = held_out.unseen(detector, dataset, split)
    if not held_out.has_objects(samples):
        raise DataError(
            f"the model was trained on the images of {dataset.path} ({split}), or on copies of them. "
            f"To score them anyway, pass --split {split}"
        )
    left_out = len(dataset.split(split)) - len(samples)
    if split == "all" and {sample.path for sample in samples} <= {s.path for s in dataset.split("val")}:
        split = "val"
    return split, samples, left_out
