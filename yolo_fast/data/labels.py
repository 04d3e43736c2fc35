"""What a reader finds in the label files, before the images are opened."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from yolo_fast.data.dataset import DataError, clean_name

MAX_COORDINATE = 1e9

Box = tuple[float, float, float, float]  # xyxy


class Object(NamedTuple):
    """A box as a label file gives it."""

    name: str
    box: Box
    difficult: bool = False
    crowd: bool = False


class Annotation(NamedTuple):
    """What one label file says of one image."""

    source: Path
    objects: list[Object]
    normalised: bool = False  # the boxes are fractions of the image, not pixels
    stated_size: tuple[float, float] | None = None  # (height, width) according to the label file


@dataclass
class Labels:
    """All that the label files of one format say."""

    format: str
    names: list[str] = field(default_factory=list)
    annotations: dict[Path, list[Annotation]] = field(default_factory=dict)  # by image
    unreadable: dict[Path, str] = field(default_factory=dict)  # by image, or by file if none is known
    notes: dict[str, list[Path]] = field(default_factory=dict)

    def add(self, image: Path, annotation: Annotation) -> None:
        self.annotations.setdefault(image, []).append(annotation)

    def note(self, reason: str, *files: Path) -> None:
        if files:
            self.notes.setdefault(reason, []).extend(files)

    def absorb(self, other: "Labels") -> None:
        self.unreadable |= other.unreadable
        for reason, files in other.notes.items():
            self.note(reason, *files)

    @contextmanager
    def reading(self, subject: Path) -> Iterator[None]:
        """Record an error and go on, so that one pass reports every bad file."""
        try:
            yield
        except DataError as error:
            self.unreadable.setdefault(subject, str(error))


def bounds(points: Sequence[float]) -> Box:
    """The box around x1, y1, x2, y2, ..."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated(box: Box, degrees: float) -> Box:
    """The bounds of a box that is turned about its centre, as CVAT stores it."""
    if not degrees:
        return box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, w, h = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]
    return centred(x, y, w * cos + h * sin, w * sin + h * cos)


def centred(x: float, y: float, w: float, h: float) -> Box:
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2


def distinct(names: Sequence[str]) -> list[str]:
    """Classes that share a name stay apart, as ``crane`` and ``crane (2)``. A blank name is its number."""
    uses: Counter[str] = Counter()
    result = []
    for label, name in enumerate(names):
        uses[name := clean_name(name) or str(label)] += 1
        result.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    return result


def number(value: object, where: str) -> float:
    """A finite number, from a number or its text."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if abs(float(value)) <= MAX_COORDINATE:
                return float(value)
    raise DataError(f"{where}: expected a finite number, got {value!r:.40}")


def flag(value: object, where: str) -> bool:
    """A ``difficult`` or ``iscrowd`` mark."""
    text = str(value).strip().lower()
    if text in ("none", "", "false", "no", "unspecified"):
        return False
    return text in ("true", "yes") or number(text, where) != 0


def stated_size(height: object, width: object) -> tuple[float, float] | None:
    """The size that a label file gives for its image, unless it is 0, missing or no number."""
    try:
        size = number(height, "height"), number(width, "width")
    except DataError:
        return None
    return size if min(size) > 0 else None
