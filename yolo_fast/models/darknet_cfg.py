"""The syntax of darknet's .cfg and .tree files."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path

MAX_BYTES = 2**22
MAX_SECTIONS = 4096
MAX_NUMBER = 2**24 - 1


class Section:
    """A ``[name]`` and its options. It notes which were asked for, so that no other goes unnoticed."""

    def __init__(self, path: Path, line: int, name: str) -> None:
        self.path, self.line, self.name = path, line, name
        self._options: dict[str, tuple[int, str]] = {}
        self._asked: set[str] = set()

    def add(self, line: int, key: str, value: str) -> None:
        self._options.setdefault(key, (line, value))  # darknet takes the first of two

    def error(self, reason: str, key: str = "") -> ValueError:
        line, value = self._options.get(key, (self.line, None))
        option = f" {key}" * bool(key) if value is None else f" {key:.60}={value:.60}"
        return ValueError(f"{self.path}, line {line}: [{self.name:.60}]{option}: {reason}")

    def text(self, key: str) -> str | None:
        self._asked.add(key)
        return self._options[key][1] if key in self._options else None

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.text(key)
        if value is None:
            return default
        if value not in choices:
            raise self.error(f"not supported: expected one of {', '.join(choices)}", key)
        return value

    def numbers(self, key: str) -> list[float]:
        text = self.text(key)
        if text is None:
            raise self.error("is missing", key)
        try:
            values = [float(item) for item in text.removesuffix(",").split(",")]
        except ValueError:
            raise self.error("expected numbers, separated by commas", key) from None
        if not all(map(math.isfinite, values)):
            raise self.error("expected finite numbers", key)
        return values

    def integers(self, key: str, least: int = -MAX_NUMBER) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() and least <= value <= MAX_NUMBER for value in values):
            raise self.error(f"expected whole numbers from {least} to {MAX_NUMBER}", key)
        return [int(value) for value in values]

    def number(self, key: str, default: float, most: float = MAX_NUMBER, least: float = 0) -> float:
        values = [default] if self.text(key) is None else self.numbers(key)
        if len(values) != 1 or not least <= values[0] <= most:
            raise self.error(f"expected one number from {least} to {most}", key)
        return values[0]

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        """The option is required if there is no default."""
        if self.text(key) is None and default is not None:
            return default
        value, *others = self.integers(key, least)
        if others:
            raise self.error("expected one number", key)
        return value

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, least=0) != 0

    def refuse_others(self, ignored: Collection[str], neutral: dict[str, float]) -> None:
        """Raise for an option that was not asked for, unless it is ignored or has its neutral value."""
        for key in [key for key in self._options if key not in self._asked and key not in ignored]:
            if key not in neutral:
                raise self.error("this option is not supported, and may change the output", key)
            if self.numbers(key) != [neutral[key]]:
                raise self.error(f"only {key}={neutral[key]} is supported", key)


def read_sections(path: Path) -> list[Section]:
    sections: list[Section] = []
    for number, raw in _lines(path):
        line = "".join(raw.partition("#")[0].partition(";")[0].split())  # darknet drops all white space
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            if len(sections) == MAX_SECTIONS:
                raise ValueError(f"{path} has more than {MAX_SECTIONS} sections")
            sections.append(Section(path, number, line[1:-1]))
        elif key and equals and sections:
            sections[-1].add(number, key, value)
        elif line:
            raise ValueError(f"{path}, line {number}: expected [section] or key=value, got {raw!r:.60}")
    return sections


def read_tree(path: Path) -> list[int]:
    """Each node's parent, from lines of a name and the parent's number."""
    parents = []
    for number, line in _lines(path):
        try:
            parents.append(int(line.split()[-1]))
        except ValueError:
            raise ValueError(
                f"{path}, line {number}: expected a name and a parent, got {line!r:.60}"
            ) from None
    return parents


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:  # only comments go beyond ASCII
        text = file.read(MAX_BYTES + 1)
    if "\0" in text:
        raise ValueError(f"{path} is binary or UTF-16: expected darknet's text, in ASCII or UTF-8")
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB")
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
