"""Detections drawn on images."""

import colorsys
import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolo_fast.data import Sample
from yolo_fast.data.fitting import InputTransform
from yolo_fast.inference.detector import ImageDetections

_TILE = 400
_font = functools.lru_cache(maxsize=8)(ImageFont.load_default)


def draw(image: Image.Image, found: ImageDetections, names: Sequence[str]) -> Image.Image:
    """A copy with the boxes. Pillow's font has only ASCII, so other names show as their number."""
    image = image.copy()
    pen, line = ImageDraw.Draw(image), max(2, round(max(image.size) / 400))
    font = _font(6 * line)
    for box, score, label in reversed(list(zip(*(array.tolist() for array in found), strict=True))):
        colour = tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.382 % 1, 0.65, 1))
        text = f"{names[label] if names[label].isascii() else label} {score:.2f}"
        width, height = font.getlength(text) + 2 * line, 7 * line
        x, y = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle(box, outline=colour, width=line)
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + line, y), text, "black", font)
    return image


def sheet(samples: Sequence[Sample], found: Sequence[ImageDetections], names: Sequence[str]) -> Image.Image:
    """These images side by side, with their detections."""
    tiles = []
    for sample, detections in zip(samples, found, strict=True):
        size = InputTransform(sample.size, (_TILE, _TILE), letterbox=True).inner
        transform = InputTransform(sample.size, size, letterbox=False)
        image, boxes = transform.read(sample.path), transform.to_canvas(detections.boxes)
        tiles.append(draw(image, detections._replace(boxes=boxes), names))
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = (np.max([tile.size for tile in tiles], axis=0) + 4).tolist()
    page = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for number, tile in enumerate(tiles):
        page.paste(tile, (number % columns * width + 2, number // columns * height + 2))
    return page
