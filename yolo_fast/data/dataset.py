"""A data set in memory, whatever its format on disk."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolo_fast.terminal import printable

SPLITS = ("train", "val", "test")


class DataError(ValueError):
    """A data set, label file or image that cannot be used. The message names the file."""


class Sample(NamedTuple):
    """An image and its objects."""

    path: Path
    size: tuple[int, int]  # (height, width), upright
    boxes: np.ndarray  # [n, 4] float64, pixel xyxy
    labels: np.ndarray  # [n] int64
    difficult: np.ndarray  # [n] bool: trained on, but neither a hit nor a miss
    crowd: np.ndarray  # [n] bool: a region of many objects, neither trained on nor scored
    thumbnail: bytes = b""  # by which copies of the image are known
    checksum: int = 0  # of the image's file
    written: np.ndarray | None = None  # if the label file repeats boxes: which box each of its entries is


@dataclass(frozen=True)
class Dataset:
    """The checked samples of each split. ``load_dataset`` makes one."""

    path: Path
    format: str
    names: list[str]  # of the classes, by label
    splits: dict[str, list[Sample]]  # those of SPLITS that have images, in that order
    notes: dict[str, list[str]]  # what was dropped or mended, and the file of each case
    made_validation: bool  # "val" was drawn from the training images
    options: dict[str, Any] | None  # those with which ``load_dataset`` reads it again

    def split(self, name: str) -> list[Sample]:
        """The samples of ``"train"``, ``"val"``, ``"test"`` or ``"all"``."""
        if name == "all":
            return list({sample.path: sample for part in self.splits.values() for sample in part}.values())
        if name not in self.splits:
            raise DataError(f"{self.path} has no {name} split, only {', '.join(self.splits)}")
        return self.splits[name]

    @property
    def held_out(self) -> str:
        """The split on which a result is reported: test if there is one, else validation."""
        return list(self.splits)[-1]

    def fingerprint(self) -> str:
        """A hash of the names, images and boxes that training sees, wherever the data set lies."""
        digest = hashlib.sha256(ascii(self.names).encode())
        for split in ("train", "val"):
            for sample in self.splits.get(split, []):
                digest.update(ascii((split, sample.checksum)).encode())
                digest.update(sample.boxes.tobytes() + sample.labels.tobytes() + sample.crowd.tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        """Images, boxes per class, and everything dropped or mended with its reason."""
        parts = self.splits.values()
        counts = [
            np.bincount(np.concatenate([sample.labels for sample in part]), minlength=len(self.names))
            for part in parts
        ]
        rows = [["", *self.splits], ["images", *(str(len(part)) for part in parts)]]
        rows += [[name, *(str(count[i]) for count in counts)] for i, name in enumerate(self.names)]
        lines = [printable(f"{self.path}: {self.format}"), table(rows)]
        if self.made_validation:
            lines.append(
                f"No validation split: {len(self.splits['val'])} images were set aside, by their names."
            )
        return "\n".join([*lines, *self.remarks()])

    def remarks(self) -> list[str]:
        """A line for each note, with its first files."""
        lines = []
        for reason, cases in self.notes.items():
            files = list(dict.fromkeys(cases))
            lines.append(f"{len(cases)} {reason}: {', '.join(files[:5])}{', ...' if files[5:] else ''}")
        return [printable(line).replace("\n", "\\n") for line in lines]


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text in columns, the first aligned left and the others right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def clean_name(name: str) -> str:
    """A class name without padding, control characters or differences of Unicode form."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return "".join(letter for letter in name if unicodedata.category(letter) not in ("Cc", "Cs"))


def name_key(name: str) -> str:
    """What two spellings of a class share. A single letter keeps its case: "A" and "a" may be two."""
    return name if len(name) == 1 else name.casefold()


def match_names(names: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """For each name, its position in ``others``, or -1. The same spelling beats another letter case."""
    exact = {clean_name(name): at for at, name in reversed(list(enumerate(others)))}
    alike = {name_key(name): at for name, at in exact.items()}
    return np.array(
        [exact.get(name, alike.get(name_key(name), -1)) for name in map(clean_name, names)], np.int64
    )
