"""What a data.yaml or a darknet .data file states: the class names, and where each split is."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from yolo_fast.data import files as disk
from yolo_fast.data import words
from yolo_fast.data.dataset import SPLITS, DataError
from yolo_fast.data.labels import distinct, number
from yolo_fast.data.survey import best

SUFFIXES = (".yaml", ".yml", ".data")
MAX_CLASSES = 100_000
MAX_BYTES = 2 * 2**20
_OTHER_KEYS = ("path", "names", "nc", "classes", "kpt_shape", "flip_idx", "download", "roboflow", "backup")
_ROBOFLOW_VALID = ("../valid/images", "valid/images")  # it writes this even without a validation split


class Config(NamedTuple):
    """What the file states."""

    names: list[str] | None
    num_classes: int  # or 0
    sources: dict[str, list[Path]]  # each split's folders, lists and images
    missing: dict[str, str]  # the splits that an export names without having them, and what it says
    has_keypoints: bool  # they follow the box, and would pass for a polygon
    unknown: dict[str, list[Path]]  # the folders and files that other keys name, by "FILE: KEY"


NOTHING = Config(None, 0, {}, {}, False, {})


def find(root: Path, files: list[Path]) -> Path | None:
    """The file that describes the folder ``root``: one in it, or in a subfolder that has all the labels."""
    found = [
        file
        for file in disk.with_suffix(files, *SUFFIXES)
        if file.parent == root or re.search(r"^data(set)?\.|\.data$", file.name.lower())
        if file.name.lower() in ("data.yaml", "data.yml") or _has_names(file)
    ]
    found = best({file: (-len(file.parts), file.suffix != ".data", file.stem == "data") for file in found})
    if found[1:]:
        raise DataError(f"{root} has both {found[0]} and {found[1]}: give the path of one")
    texts = [text for text in disk.with_suffix(files, ".txt") if text.parent != root]
    return next((file for file in found if all(text.is_relative_to(file.parent) for text in texts)), None)


def _has_names(file: Path) -> bool:
    text = disk.read_bytes(file) if file.is_file() and file.stat().st_size <= MAX_BYTES else b""
    return re.search(rb"(?i)\bnames[\"']?\s*[:=]", text.replace(b"\0", b"")) is not None  # in UTF-16 too


def read(path: Path, root: Path, replaced: set[str]) -> Config:
    """``replaced`` are the splits that options give, whatever the file says of them."""
    settings, is_darknet = _settings(path), path.suffix.lower() == ".data"
    base = settings.get("path", ".")
    if not isinstance(base, str):
        raise DataError(f"{path}: path must be a folder")
    bases = [path.parent / os.path.expanduser(disk.as_path(base)), path.parent, root]
    count = settings.get("classes" if is_darknet else "nc")
    count = int(count) if isinstance(count, str) and re.fullmatch(r"[0-9]{1,5}", count) else 0
    config = Config(_names(path, settings, bases), count, {}, {}, "kpt_shape" in settings, {})
    for key, value in settings.items():
        split = words.folder_splits([key]).get(key, "") if key.isalpha() else ""
        if split not in SPLITS and key not in _OTHER_KEYS:
            for name, some in value.items() if isinstance(value, dict) else [(key, value)]:
                found = (_locate(entry, bases) for entry in _entries(some) if isinstance(entry, str))
                config.unknown.setdefault(f"{path}: {name:.200}", []).extend(filter(None, found))
        for entry in _entries(value) if split in SPLITS and split not in replaced else ():
            if not isinstance(entry, str):
                raise DataError(f"{path}: {key} must be a folder, a list file, or a list of them")
            if source := _locate(entry, bases):
                config.sources.setdefault(split, []).append(source)
            elif is_darknet or split == "test" or entry in _ROBOFLOW_VALID:
                config.missing[split] = entry
            else:
                raise DataError(
                    f"{path}: {key} is {entry!r:.200}, which is not in {bases[0]}: give --{split}"
                )
    return config


def _entries(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _settings(path: Path) -> dict[str, object]:
    text = disk.decode(path, disk.read_bytes(path, MAX_BYTES))
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in reversed(text.splitlines()))  # the first of a key wins
        return {
            key.strip().lower(): value.strip()
            for key, _, value in pairs
            if key.strip().isalpha() and value.strip()
        }
    try:
        # BaseLoader builds only strings, lists and dicts, so classes named "no" or "007" stay as written.
        settings = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise DataError(f"{path}: not valid YAML ({error})") from error
    if not isinstance(settings, dict):
        raise DataError(f"{path}: expected the keys names, train and val")
    return {key.lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}


def _names(path: Path, settings: dict[str, object], bases: list[Path]) -> list[str] | None:
    names = settings.get("names")
    if isinstance(names, str):
        file = _locate(names, bases)
        if file is None and path.suffix.lower() == ".data":
            return None
        names = disk.read_names(file or path.parent / names)
    if names is None:
        return None
    if isinstance(names, dict):
        numbered = {number(key, f"{path}, names"): name for key, name in names.items()}
        if not all(key.is_integer() and 0 <= key < MAX_CLASSES for key in numbered):
            raise DataError(f"{path}: the keys of names must be classes from 0 to {MAX_CLASSES - 1}")
        names = [numbered.get(label, "") for label in range(int(max(numbered, default=-1)) + 1)]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise DataError(f"{path}: names must be a list of class names, or a mapping from numbers to them")
    return distinct(names)


def _locate(entry: str, bases: list[Path]) -> Path | None:
    """Where a path or its tail points: exports often keep a stray ``../`` or their author's folders."""
    parts = list(disk.as_path(os.path.expanduser(entry)).parts)
    inside = [part for part in parts if part not in ("..", "/")]
    # "../train/images" means this data set's own folder, even if a neighbour has one of that name.
    tails = [inside, parts] if parts[:1] == [".."] else [parts]
    tails += [inside[start:] for start in range(max(0, len(inside) - 32), len(inside))]
    if len(inside) > 1 and not words.place(Path(inside[-1])):  # of valid/images, "images" alone is a namesake
        tails.pop()
    paths = (Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases)
    return next((path for path in paths if os.path.exists(path)), None)
