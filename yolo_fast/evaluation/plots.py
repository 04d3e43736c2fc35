"""Plots, which need matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolo_fast import output_files
from yolo_fast.evaluation.curves import Curves
from yolo_fast.extras import require

MARK = "drawn by yolo-fast"
_NAMED_CLASSES = 10  # as many as matplotlib has colours
# How each format stores the mark, by which a plot is known to be ours.
_METADATA: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": MARK}},
    **{suffix: {"metadata": {"Creator": MARK}} for suffix in (".svg", ".pdf", ".eps", ".ps")},
    **{suffix: {"pil_kwargs": {"comment": MARK}} for suffix in (".jpg", ".jpeg")},
    **{suffix: {"pil_kwargs": {"software": MARK}} for suffix in (".tif", ".tiff")},
    ".webp": {"pil_kwargs": {"xmp": MARK.encode()}},
}


def check_replaceable(path: Path, option: str) -> None:
    """Raise unless a plot can be saved here without replacing anything but an earlier plot."""
    if not output_files.is_replaceable(_with_format(path), MARK.encode()):
        raise output_files.not_ours(_with_format(path), option)


def check_plottable(path: Path, option: str) -> None:
    """Raise for whatever would keep a plot from being saved here, before the work that it shows is done."""
    check_replaceable(path, option)
    _figure(1, 1)
    if _with_format(path).suffix.lower() not in _METADATA:
        raise ValueError(f"{option} must end in one of {', '.join(_METADATA)}, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"{option} {path}: there is no folder {path.parent}")


def plot_score_curves(curves: Curves, names: Sequence[str], path: Path) -> None:
    """Precision by recall, and F1, precision and recall by score threshold. A dot marks the best."""
    figure, best = _figure(11, 8), curves.best
    figure.set_layout_engine("constrained")
    thresholds = np.broadcast_to(curves.thresholds, curves.f1.shape)
    panels = [
        ("recall", curves.recall, "precision", curves.precision),
        ("score threshold", thresholds, "F1", curves.f1),
        ("score threshold", thresholds, "precision", curves.precision),
        ("score threshold", thresholds, "recall", curves.recall),
    ]
    legend = [names[label] for label in curves.labels] if len(curves.labels) <= _NAMED_CLASSES else []
    style = {"linewidth": 1.2} if legend else {"linewidth": 0.4, "color": "0.75"}
    for number, (x_name, x, y_name, y) in enumerate(panels, 1):
        axes = figure.add_subplot(2, 2, number, xlabel=x_name, ylabel=y_name, xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        if not len(curves.labels):
            continue
        # A class's precision ends with its last hit, and does not drop to the 0 that stands in after it.
        lines = axes.plot(x.T, np.where((curves.recall > 0) | (y_name != "precision"), y, np.nan).T, **style)
        marks = {} if best is None else {"marker": "o", "markevery": [best]}
        mean = axes.plot(x.mean(axis=0), y.mean(axis=0), color="black", linewidth=2, **marks)
        if number == 1:
            box = figure.legend([*lines[: len(legend)], *mean], [*legend, "mean"], loc="outside right upper")
            for text in box.get_texts():
                text.set_parse_math(False)  # a class's name may hold $
    if best is not None:
        figure.suptitle(
            f"Best mean F1 {curves.f1[:, best].mean():.3f}, above a score of {curves.thresholds[best]:g}"
        )
    _save(figure, path)


def plot_curves(history: Sequence[dict[str, float]], path: Path) -> None:
    """A panel for each of a run's figures, by epoch."""
    names = [name for name in history[-1] if name not in ("epoch", "progress", "seconds")]
    rows = math.ceil(len(names) / 4)
    figure = _figure(13, 2.8 * rows)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 4, number, title=name, xlabel="epoch")
        values = [row.get(name, math.nan) for row in history]
        axes.plot([row["epoch"] for row in history], values, marker=".", markersize=3)
        axes.grid(alpha=0.3)
    figure.subplots_adjust(0.05, 0.2 / rows, 0.98, 1 - 0.12 / rows, wspace=0.28, hspace=0.45)
    _save(figure, path)


def plot_anchors(
    sizes: np.ndarray, clusters: np.ndarray, anchors: np.ndarray, title: str, path: Path
) -> None:
    """Box sizes ``[n, 2]``, coloured by their anchor."""
    figure = _figure(6.5, 6)
    axes = figure.add_subplot(title=title, xlabel="width (input pixels)", ylabel="height (input pixels)")
    shown = slice(None, None, 1 + len(sizes) // 50_000)
    axes.scatter(*sizes[shown].T, c=clusters[shown] % 10, s=5, alpha=0.5, cmap="tab10", vmin=0, vmax=10)
    axes.scatter(*anchors.T, c="black", marker="x", s=70, label="anchors")
    axes.legend(loc="upper left")
    _save(figure, path)


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plotting").Figure(figsize=(width, height), dpi=100)


def _with_format(path: Path) -> Path:
    return path if path.suffix or path.is_dir() else path.with_suffix(".png")


def _save(figure: Any, path: Path) -> None:
    path = _with_format(path)
    with output_files.replacing(path) as partial:
        figure.savefig(partial, **_METADATA.get(path.suffix.lower(), {}))
