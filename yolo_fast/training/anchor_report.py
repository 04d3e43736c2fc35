"""Anchors for a data set on disk."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from yolo_fast import anchors
from yolo_fast.data import Dataset, Sample
from yolo_fast.data.batches import as_rows
from yolo_fast.data.fitting import InputTransform
from yolo_fast.data.load import Paths, as_dataset
from yolo_fast.evaluation import plots
from yolo_fast.extras import MissingExtra
from yolo_fast.heads import YOLOv2


def box_rows(samples: Sequence[Sample], size: tuple[int, int], letterbox: bool = True) -> Tensor:
    """The target rows of these images, letterboxed or stretched to ``size``."""
    boxes = [
        InputTransform(sample.size, size, letterbox).to_canvas(sample.boxes[~sample.crowd])
        for sample in samples
    ]
    return as_rows(boxes, [sample.labels[~sample.crowd] for sample in samples], size)


def report_anchors(
    data: str | Path | Dataset,
    k: int = 5,
    *,
    size: int = 416,
    stride: int = 32,
    seed: int = 0,
    plot: str | Path | None = None,
    train: Paths = None,
    val: Paths = None,
    test: Paths = None,
    labels: str | Path | None = None,
    fractions: bool = False,
    skip_unreadable: bool = False,
) -> dict[str, Any]:
    """Fit ``k`` anchors to the training boxes, in the pixels of a square input, and plot the clusters.

    ``collisions`` is the share of boxes that lose their cell and anchor to another, on a grid of this stride.
    """
    if not 1 <= stride <= size or size % stride:
        raise ValueError(f"size must be a positive multiple of the stride, got {size} and {stride}")
    if plot is not None:
        plots.check_replaceable(Path(plot), "--plot")
    dataset = as_dataset(
        data, False, skip_unreadable, train=train, val=val, test=test, labels=labels, fractions=fractions
    )
    rows = box_rows(dataset.split("train"), (size, size))
    sizes = rows[:, 4:] * size
    fitted = anchors.fit_anchors(sizes, k, seed)
    report = {
        "anchors": fitted.double().round(decimals=2).tolist(),
        "boxes": len(rows),
        "mean_best_iou": anchors.mean_best_iou(sizes, fitted),
        "collisions": anchors.collision_share(
            rows, YOLOv2(anchors=fitted.tolist(), stride=stride), (size, size)
        ),
        "plot": None,
    }
    if plot is not None:
        title = f"{k} anchors, mean best IoU {report['mean_best_iou']:.3f}"
        try:
            clusters = anchors.best_anchors(sizes, fitted)[1]
            plots.plot_anchors(sizes.numpy(), clusters.numpy(), fitted.numpy(), title, Path(plot))
            report["plot"] = str(plot)
        except MissingExtra as error:
            warnings.warn(str(error), stacklevel=2)
    return report
