"""Precision, recall and F1 as the score threshold rises, and the threshold of the best F1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo_fast.data import Sample
from yolo_fast.evaluation import metrics
from yolo_fast.inference import ImageDetections

_THRESHOLDS = np.arange(1000) / 1000  # so that the one that is printed is exact, and can be typed in


class Curves(NamedTuple):
    """The figures are ``[labels, thresholds]``. A detection counts if its score is strictly above."""

    labels: np.ndarray  # the classes that have objects
    thresholds: np.ndarray
    precision: np.ndarray  # 0 where no detection is left
    recall: np.ndarray
    f1: np.ndarray

    @property
    def best(self) -> int | None:
        """The index of the threshold of the highest mean F1, the middle one of equals; None without a hit."""
        total = self.f1.sum(axis=0)
        equals = np.flatnonzero(total >= total.max() - 1e-12)
        return int(equals[len(equals) // 2]) if total.any() else None

    def at_best(self, num_classes: int) -> dict[str, np.ndarray]:
        """``precision``, ``recall`` and ``f1``, each ``[classes]`` with NaN for a class without objects."""
        figures = {name: np.full(num_classes, np.nan) for name in ("precision", "recall", "f1")}
        for name, values in figures.items():
            values[self.labels] = getattr(self, name)[:, self.best or 0]
        return figures


def score_curves(
    samples: Sequence[Sample], found: Sequence[ImageDetections], num_classes: int, lowest: float = 0.0
) -> Curves:
    """By VOC's matching at IoU 0.5. ``lowest`` is the score threshold that gave ``found``."""
    thresholds = np.append(lowest, _THRESHOLDS[lowest < _THRESHOLDS])
    objects = metrics.count_objects(samples, num_classes)
    labels = np.flatnonzero(objects)
    judged = metrics.judge_by_class(samples, found, num_classes, 0.5)
    kept, hits = np.zeros((2, len(labels), len(thresholds)), dtype=np.int64)
    for row, label in enumerate(labels):
        scores, is_hit = judged[label]
        kept[row] = np.searchsorted(-scores, -thresholds.astype(np.float32))  # NMS compares in float32
        hits[row] = np.append(0, is_hit.cumsum())[kept[row]]
    wanted = objects[labels, None]
    return Curves(labels, thresholds, hits / np.maximum(kept, 1), hits / wanted, 2 * hits / (kept + wanted))
