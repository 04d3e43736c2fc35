"""What a reader finds in the label files, before the images are opened."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from yolo_fast.data.dataset import DataError

MAX_COORDINATE = 1e9


class Object(NamedTuple):
    name: str
    box: Sequence[float]  # xyxy
    difficult: bool = False
    crowd: bool = False


class Entry(NamedTuple):
    image: Path
    split: str
    objects: list[Object]
    normalised: bool = False  # the boxes are fractions of the image, not pixels
    stated_size: tuple[float, float] | None = None  # (height, width) according to the label file


@dataclass
class Labels:
    format: str
    names: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unreadable: list[str] = field(default_factory=list)

    def note(self, reason: str, file: Path | str) -> None:
        self.notes[reason].append(file.name if isinstance(file, Path) else file)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Record a file's error and go on, so that one pass reports every bad file."""
        try:
            yield
        except DataError as error:
            self.unreadable.append(str(error))


def number(value: object, where: str) -> float:
    """A finite number, from a number or its text."""
    result = math.nan
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        try:
            result = float(value)
        except (ValueError, OverflowError):
            result = math.nan
    if not abs(result) <= MAX_COORDINATE:
        raise DataError(f"{where}: expected a finite number, got {value!r:.40}")
    return result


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
