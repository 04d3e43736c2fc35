"""The words in the names of folders and files that tell a split, or what a folder holds."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from yolo_fast.data.files import fold

UNSURE = "unsure"  # held out, but the name does not say for what

_SPLITS = {
    "train": "train|training|trainval",
    "val": "val|valid|validation",
    "test": "test|testing",
    UNSURE: "eval|evaluation|holdout|heldout",
}
_IMAGES = "(?:jpeg|png)?images?|imgs?"
_LABELS = "labels?|annotations?|annots?|anns?|xmls?"
_ROLE = re.compile(rf"(?<![^\W_])(?:{_IMAGES}|{_LABELS}|data)(?![^\W_])")
_FILLER = f"{_IMAGES}|{_LABELS}|data|set|dataset|split|list|dev|obj|instances|coco"
_SPLIT = re.compile(f"(?:{'|'.join(f'(?P<{key}>{words})' for key, words in _SPLITS.items())})(?:{_FILLER})?")


def parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The one split that a name mentions, and its other words, less fillers: none in ``val2017_images``."""
    words = _words(name)
    splits = {match.lastgroup for word in words if (match := _SPLIT.fullmatch(word))}
    others = tuple(word for word in words if not _SPLIT.fullmatch(word) and not re.fullmatch(_FILLER, word))
    if splits == {"val", "test"} or (not splits and "dev" in words):  # in test-dev it is a filler
        return UNSURE, others
    return splits.pop() if len(splits) == 1 else None, others


def _words(name: str) -> list[str]:
    """In lower case. ``carsTest`` has two, and ``train_val`` and ``hold-out`` have one."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(?<=train)[ _-](?=val(?![a-z]))|(?<=h[eo]ld)[ _-](?=out)", "", name)
    return re.findall(r"[^\W\d_]+", name)


def folder_splits(names: Iterable[str]) -> dict[str, str]:
    """The splits of sibling folders. Other words need a twin: ``cars_val`` counts beside ``cars_train``."""
    parsed, twins = {name: parse(name) for name in names}, defaultdict(set)
    for split, others in parsed.values():
        twins[others].add(split)
    return {
        name: split for name, (split, rest) in parsed.items() if split and (not rest or len(twins[rest]) > 1)
    }


def file_splits(files: Iterable[Path]) -> dict[Path, str]:
    """The splits of lists or COCO files. Other words are allowed where two splits are mentioned."""
    parsed = {file: parse(file.stem) for file in files}
    several = len({split for split, _ in parsed.values()} - {None}) > 1
    return {file: split for file, (split, rest) in parsed.items() if split and (several or not rest)}


def is_just_a_split(file: Path) -> bool:
    """Whether a file is named like train.txt, and not like train_01.txt, which may be an image's labels."""
    return file.stem.isalpha() and bool(file_splits([file]))


def is_trainval(name: str) -> bool:
    return any(word.startswith("trainval") for word in _words(name))


def holds_images(name: str) -> bool:
    return re.fullmatch(_IMAGES, name.lower()) is not None


def holds_labels(name: str) -> bool:
    return re.fullmatch(_LABELS, name.lower()) is not None


@lru_cache(4096)
def place(folder: Path) -> tuple[str, ...]:
    """What a folder of images and the folder of their labels have in common: the path less those words."""
    return tuple(filter(None, (_ROLE.sub("", fold(part)).strip("_- ") for part in folder.parts)))
