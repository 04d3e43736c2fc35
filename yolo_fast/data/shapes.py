"""A generated data set of circles, squares and triangles, for the demo."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NAMES = ("circle", "square", "triangle")


def write_shapes(
    folder: str | Path, *, train: int = 800, val: int = 64, test: int = 200, size: int = 128
) -> Path:
    """Write so many images a split into ``folder``, in YOLO form, the same each time, and return it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(NAMES))
    for seed, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        random = np.random.default_rng(seed)
        (folder / split).mkdir(exist_ok=True)
        for number in range(count):
            image, lines = _scene(random, size)
            image.save(folder / split / f"{number:04}.png", compress_level=1)
            (folder / split / f"{number:04}.txt").write_text("".join(lines))
    return folder


def _scene(random: np.random.Generator, size: int) -> tuple[Image.Image, list[str]]:
    patches = random.integers(0, 110, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(patches).resize((size, size), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    placed: list[tuple[float, float, int]] = []
    lines = []
    for _ in range(random.integers(2, 7)):
        side = int(random.uniform(0.15, 0.4) * size)
        x, y = random.integers(0, size - side, 2).tolist()
        cx, cy = x + side / 2, y + side / 2
        if any(max(abs(cx - px), abs(cy - py)) < 0.4 * (side + other) for px, py, other in placed):
            continue
        placed.append((cx, cy, side))
        label = int(random.integers(len(NAMES)))
        colour = tuple(random.permutation([random.integers(200, 256), *random.integers(40, 256, 2)]).tolist())
        right, bottom = x + side - 1, y + side - 1
        if NAMES[label] == "triangle":
            draw.polygon([(x, bottom), (right, bottom), (cx, y)], colour)
        else:
            (draw.ellipse if NAMES[label] == "circle" else draw.rectangle)((x, y, right, bottom), colour)
        lines.append(f"{label} {cx / size} {cy / size} {side / size} {side / size}\n")
    return image, lines
