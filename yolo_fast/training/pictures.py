"""Detections drawn with Pillow, and plots, which need matplotlib."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolo_fast.data.images import Letterbox, read_fitted
from yolo_fast.extras import require
from yolo_fast.training.metrics import Found

_TILE = 400


def draw(image: Image.Image, found: Found, names: Sequence[str]) -> Image.Image:
    """A copy with the boxes. Pillow's font has only ASCII, so other names show as their number."""
    image = image.copy()
    pen, line = ImageDraw.Draw(image), max(2, round(max(image.size) / 400))
    font = ImageFont.load_default(6 * line)
    for box, score, label in reversed(list(zip(*(array.tolist() for array in found), strict=True))):
        colour = tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.382 % 1, 0.65, 1))
        text = f"{names[label] if names[label].isascii() else label} {score:.2f}"
        width, height = font.getlength(text) + 2 * line, 7 * line
        x, y = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle(box, outline=colour, width=line)
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + line, y), text, "black", font)
    return image


def sheet(paths: Sequence[Path], found: Sequence[Found], names: Sequence[str]) -> Image.Image:
    """These images side by side, with their detections."""
    tiles = []
    for path, detections in zip(paths, found, strict=True):
        image, letterbox = read_fitted(path, (_TILE, _TILE))
        boxes = Letterbox(letterbox.size, letterbox.inner).to_canvas(detections.boxes)
        tiles.append(draw(image, detections._replace(boxes=boxes), names))
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = (np.max([tile.size for tile in tiles], axis=0) + 4).tolist()
    page = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for number, tile in enumerate(tiles):
        page.paste(tile, (number % columns * width + 2, number // columns * height + 2))
    return page


def plot_curves(history: Sequence[dict[str, float]], path: Path) -> None:
    """A panel for each of a run's figures, by epoch."""
    names = [name for name in history[0] if name not in ("epoch", "progress", "seconds")]
    rows = math.ceil(len(names) / 4)
    figure = _figure(13, 2.8 * rows)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 4, number, title=name, xlabel="epoch")
        axes.plot([row["epoch"] for row in history], [row[name] for row in history], marker=".", markersize=3)
        axes.grid(alpha=0.3)
    figure.subplots_adjust(0.05, 0.2 / rows, 0.98, 1 - 0.12 / rows, wspace=0.28, hspace=0.45)
    figure.savefig(path)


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
    figure.savefig(path)


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plotting").Figure(figsize=(width, height), dpi=100)
