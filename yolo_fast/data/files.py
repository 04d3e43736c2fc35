"""Finding a data set's files, pairing images with labels, and telling which split each is in."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from yolo_fast.data.dataset import DataError, clean_name
from yolo_fast.data.images import SUFFIXES

MAX_TEXT_BYTES = 64 * 2**20

_ROLE = re.compile(r"(jpeg|png)?images?|imgs?|labels?|annotations?|annots?|anns?|xmls?")
_SPLIT = re.compile(r"(?<![a-z])(train(?:val|ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])")


def fold(text: str) -> str:
    """A file's name without differences of case or Unicode form."""
    return unicodedata.normalize("NFC", text).casefold()


def walk(root: Path) -> list[Path]:
    """The files under ``root``, sorted, without hidden ones. Links are followed, but not in circles."""

    def visit(folder: Path, parents: frozenset[Path]) -> Iterable[Path]:
        real = folder.resolve()
        if real not in parents:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if not entry.name.startswith(".") and entry.name != "__MACOSX":
                    path = folder / entry.name
                    yield from visit(path, parents | {real}) if entry.is_dir() else [path]

    return list(visit(root, frozenset()))


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def images_among(files: Iterable[Path]) -> list[Path]:
    return with_suffix(files, *SUFFIXES)


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise DataError(f"{path}: larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error


def decode(path: Path, data: bytes, encoding: str | None = None) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{path}: save it as UTF-8 ({error})") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbers and stripped text of a file's lines that are not blank."""
    lines = enumerate(decode(path, read_bytes(path)).splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_names(path: str | Path) -> list[str]:
    """A file of class names, one a line."""
    lines = read_lines(Path(path))
    if not lines:
        raise DataError(f"{path}: no class names")
    return [clean_name(line) for _, line in lines]


def is_role(folder: str) -> bool:
    """Whether a folder's name only says what it holds, as ``images``, ``labels`` and ``Annotations`` do."""
    return _ROLE.fullmatch(folder.lower()) is not None


def place(folder: Path) -> tuple[str, ...]:
    """What a folder of images and the folder of their labels have in common."""
    return tuple(fold(part) for part in folder.parts if not is_role(part))


class Index:
    """Files by place and stem, so that ``images/a/B.JPG`` and ``labels/a/b.txt`` find each other."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for file in files:
            self._files[(*place(file.parent), fold(file.stem))].append(file)

    def partner(self, file: Path) -> Path | None:
        """The indexed file that goes with ``file``: of several, the one spelled alike, then the nearest."""
        found = self._files.get((*place(file.parent), fold(file.stem)), [])
        if len(found) == 1:
            return found[0]
        return max(
            found,
            key=lambda other: (other.stem == file.stem, len(os.path.commonpath([other, file]))),
            default=None,
        )


def split_named(*names: str) -> str | None:
    """The split that the first telling one of these file or folder names stands for, as ``val2017`` does."""
    for name in names:
        found = _SPLIT.findall(name.lower())
        splits = {
            next(split for split in ("train", "val", "test") if word.startswith(split)) for word in found
        }
        if len(splits) == 1:
            return splits.pop()
    return None


def split_of(file: Path, root: Path) -> str | None:
    """The split that the folders between ``root`` and ``file`` name.

    The outermost that is named just so decides, as val/train may hold pictures of trains; else the innermost.
    """
    folders = file.relative_to(root).parts[:-1]
    return split_named(*(name for name in folders if _SPLIT.fullmatch(name.lower())), *reversed(folders))


def as_path(entry: str) -> PurePosixPath:
    """A path as a label file gives it, perhaps from Windows."""
    return PurePosixPath(entry.strip().replace("\\", "/"))


def split_lists(files: Iterable[Path]) -> dict[str, list[str]]:
    """Each image's splits, by its folded stem, from those of ``files`` named like ``train.txt``."""
    lists = {
        file.stem.lower(): file for file in with_suffix(files, ".txt") if _SPLIT.fullmatch(file.stem.lower())
    }
    if "train" in lists:
        lists.pop("trainval", None)
    splits: dict[str, list[str]] = defaultdict(list)
    for name, file in sorted(lists.items(), key=lambda item: item[0] == "trainval"):
        split = str(split_named(name))
        for _, line in read_lines(file):
            path = as_path(line)
            stem = fold(path.stem if path.suffix.lower() in (*SUFFIXES, ".xml") else path.name)
            # trainval.txt stands in for train.txt, less what val.txt takes.
            if split not in splits[stem] and not (name == "trainval" and splits[stem]):
                splits[stem].append(split)
    return dict(splits)
