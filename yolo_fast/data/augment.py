"""Random flips, scales, shifts, colours and mosaics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from yolo_fast.data.fitting import GREY

MIN_VISIBLE = 0.25  # an object with less of its area in view is left unlabelled

_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_YIQ)


class Scene(NamedTuple):
    """A decoded image with its objects."""

    image: Image.Image
    boxes: np.ndarray  # [n, 4] pixel xyxy
    labels: np.ndarray  # [n]


@dataclass(frozen=True)
class Augmentation:
    """Each field is 0 to turn it off. A factor f draws from 1 / (1 + f) to 1 + f."""

    flip: float = 0.5  # the chance of a mirror image
    scale: float = 0.3  # factor
    stretch: float = 0.1  # factor of the aspect ratio
    shift: float = 0.1  # a fraction of the input's side
    hue: float = 0.02  # a fraction of the colour wheel
    saturation: float = 0.5  # factor
    exposure: float = 0.3  # factor
    mosaic: float = 0.5  # the chance that four images share the input

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, got {value!r}")

    def __call__(
        self, scene: Scene, another: Callable[[], Scene], size: tuple[int, int], random: np.random.Generator
    ) -> Scene:
        """``scene`` on a canvas of ``(height, width)``. A mosaic calls ``another`` for its other three."""
        height, width = size
        canvas = Image.new("RGB", (width, height), GREY)
        tiles = [(scene, (0, 0, width, height))]
        if random.random() < self.mosaic:
            x, y = (random.uniform(0.25, 0.75, 2) * (width, height)).astype(int).tolist()
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            tiles = list(zip([scene, another(), another(), another()], regions, strict=True))
        placed = [self._paste(tile, canvas, np.array(region), random) for tile, region in tiles]
        return Scene(canvas, *(np.concatenate(arrays) for arrays in zip(*placed, strict=True)))

    def _paste(
        self, scene: Scene, canvas: Image.Image, region: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw ``scene`` into ``region`` (xyxy), and give the boxes and labels that show there."""
        source, room = np.array(scene.image.size), region[2:] - region[:2]
        stretch = math.sqrt(_factor(self.stretch, random))
        zoom = (canvas.size / source).min() * _factor(self.scale, random) * np.array([stretch, 1 / stretch])
        size = np.maximum(1, (source * zoom).round())
        zoom = size / source
        # In a mosaic any part of the image may fill the tile. Alone, it is shifted from the centre.
        is_tile = tuple(room) != canvas.size
        reach = np.abs(room - size) / 2 if is_tile else self.shift * room
        corner = np.floor(region[:2] + (room - size) / 2 + random.uniform(-1, 1, 2) * reach)
        low, high = np.maximum(corner, region[:2]), np.minimum(corner + size, region[2:])
        if (high <= low).any():
            return scene.boxes[:0], scene.labels[:0]
        crop = np.minimum(np.array([low - corner, high - corner]) / zoom, source).ravel().tolist()
        part = scene.image.resize((high - low).astype(int).tolist(), Image.Resampling.BILINEAR, tuple(crop))
        whole = scene.boxes * np.tile(zoom, 2) + np.tile(corner, 2)
        boxes = whole.clip(np.tile(low, 2), np.tile(high, 2))
        keep = _area(boxes) > MIN_VISIBLE * _area(whole)
        if random.random() < self.flip:
            part = part.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes[:, [0, 2]] = low[0] + high[0] - boxes[:, [2, 0]]
        canvas.paste(part.convert("RGB", self._colours(random)), tuple(low.astype(int).tolist()))
        return boxes[keep], scene.labels[keep]

    def _colours(self, random: np.random.Generator) -> tuple[float, ...]:
        """Hue, saturation and exposure as one 3 x 4 matrix on RGB: a single pass over the pixels."""
        angle = 2 * math.pi * random.uniform(-self.hue, self.hue)
        cos, sin = _factor(self.saturation, random) * np.array([math.cos(angle), math.sin(angle)])
        matrix = (
            _FROM_YIQ @ [[1, 0, 0], [0, cos, -sin], [0, sin, cos]] @ _YIQ * _factor(self.exposure, random)
        )
        return tuple(np.hstack([matrix, np.zeros((3, 1))]).ravel().tolist())


def _factor(amount: float, random: np.random.Generator) -> float:
    return (1 + amount) ** random.uniform(-1, 1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
