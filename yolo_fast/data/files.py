"""Listing folders, and reading text files."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from yolo_fast.data.dataset import DataError, clean_name
from yolo_fast.data.images import image_suffixes

MAX_TEXT_BYTES = 64 * 2**20


def fold(text: str) -> str:
    """A file's name without differences of case or Unicode form."""
    return unicodedata.normalize("NFC", text).casefold()


def walk(root: Path) -> list[Path]:
    """The files under ``root``, sorted, without hidden ones. Each link is followed once, and none upwards."""
    files, folders, followed = [], [root], set()
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            if not os.path.isdir(entry):
                files.append(path)
            elif not entry.is_symlink():
                folders.append(path)
            elif (link := folder.resolve() / entry.name) not in followed:
                followed.add(link)
                folders += [] if link.is_relative_to(link.resolve()) else [path]
    return sorted(files, key=lambda file: file.parts)


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def images_among(files: Iterable[Path]) -> list[Path]:
    return with_suffix(files, *image_suffixes())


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
    lines = enumerate(re.split(r"\r\r\n|\r\n|\r|\n", decode(path, read_bytes(path))), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_names(path: str | Path) -> list[str]:
    """A file of class names, one per line."""
    lines = read_lines(Path(path))
    if not lines:
        raise DataError(f"{path}: no class names")
    for expected, (number, _) in enumerate(lines, 1):
        if number != expected:
            raise DataError(f"{path}, line {expected}: blank. Remove it, or name class {expected - 1} there")
    return [clean_name(line) for _, line in lines]


def as_path(entry: str) -> PurePosixPath:
    """A path as a label file gives it, perhaps from Windows."""
    return PurePosixPath(entry.strip().replace("\\", "/"))
