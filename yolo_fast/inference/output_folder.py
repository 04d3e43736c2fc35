"""The folder that ``detect`` writes into, which knows its own files from a user's."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from yolo_fast import output_files

MANIFEST = ".detect.manifest"


class OutputFolder:
    """Replaces only the files that it wrote, and only while they are unchanged.

    Its manifest has a line of JSON, ``[name, SHA-256]``, for each file. The line is added before the file
    gets its name, so a killed process leaves no file that the next one would take for a user's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digests: dict[str, set[str]] = {}  # of earlier calls; this one writes each file once
        with contextlib.suppress(FileNotFoundError), open(path / MANIFEST, "rb") as manifest:
            for line in manifest:
                with contextlib.suppress(ValueError, TypeError):  # a line that a full disk cut short
                    name, digest = json.loads(line)
                    self._digests.setdefault(name, set()).add(digest)

    def wrote(self, file: Path) -> bool:
        """Whether this is one of the folder's own files, as it was written."""
        if not self._digests:
            return False
        name = Path(os.path.relpath(file.parent.resolve() / file.name, self.path.resolve())).as_posix()
        is_listed = name in self._digests and file.is_file() and not file.is_symlink()
        return is_listed and output_files.digest(file) in self._digests[name]

    def check(self, names: Iterable[str]) -> None:
        """Raise if writing one of these files would destroy something."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.wrote(self.path / name):
                raise output_files.not_ours(self.path / name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Gives a file to write, which then gets this name in the folder."""
        (self.path / name).parent.mkdir(exist_ok=True)
        with output_files.replacing(self.path / name) as partial:
            yield partial
            self.check([name])
            digest = output_files.digest(partial)
            if digest not in self._digests.get(name, ()):
                with open(self.path / MANIFEST, "a", encoding="ascii") as manifest:
                    manifest.write(f"\n{json.dumps([name, digest])}")
