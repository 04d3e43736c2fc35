"""Compiles a source only if it, a header that it includes, its flags or the compiler have changed."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class BuildError(Exception):
    """Holds what the compiler said."""


class Recipe(NamedTuple):
    """How a set of objects is made.

    An isolated pip build puts nvcc and pybind11 in a new temporary folder each time. So ``command`` is not
    compared: it holds whatever has such a path, and ``versions`` stands in for it.
    """

    name: str  # of the objects' folder
    command: Sequence[str]
    versions: str
    flags: Sequence[str]


def run(command: Sequence[str | Path], folder: Path | None = None) -> str:
    """What the command printed."""
    try:
        result = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(str(error)) from error
    if result.returncode:
        raise BuildError(f"{result.stdout.strip()}\n({command[0]} ended with status {result.returncode})")
    return result.stdout


class ObjectCache:
    """The objects of the project at ``root``, in ``build/objects``, each beside a record of its inputs."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def precompiling(self, recipe: Recipe, header: Path) -> Recipe:
        """A recipe that puts ``header`` ahead of each source. A compiler that cannot use it precompiled
        parses it."""
        as_header = recipe._replace(flags=[*recipe.flags, "-x", "c++-header"])
        folders = self.compile(as_header, header, ".gch").parent, header.parent
        return recipe._replace(flags=[*(f"-I{f}" for f in folders), "-include", header.name, *recipe.flags])

    def compile(self, recipe: Recipe, source: Path, suffix: str = ".o") -> Path:
        source = source.relative_to(self.root)
        output = self.root / "build/objects" / recipe.name / f"{source}{suffix}"
        record, dependencies = output.with_suffix(".json"), output.with_suffix(".d")
        # With relative paths, the compiler's list of headers tells the project's from all others.
        flags = [flag.replace(f"{self.root}/", "") for flag in recipe.flags]
        made_by = [recipe.versions, *flags]
        if output.exists() and record.exists():
            before = json.loads(record.read_text())
            if before == {"made_by": made_by, "files": self._digests(before["files"])}:
                return output

        output.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        dependencies.write_text("")
        started = dependencies.stat().st_mtime_ns
        print(f"compiling {source} ({recipe.name})", flush=True)
        command = [*recipe.command, *flags, "-MMD", "-MF", str(dependencies)]
        sys.stderr.write(run([*command, "-c", source, "-o", output], self.root))
        names = dependencies.read_text().partition(":")[2].replace("\\ ", "_").split()
        files = self._digests([name for name in names if not Path(name).is_absolute()])
        # A file that was saved meanwhile may not be the one that the compiler read.
        if all((self.root / name).stat().st_mtime_ns <= started for name in files):
            partial = record.with_suffix(".partial")
            partial.write_text(json.dumps({"made_by": made_by, "files": files}))
            partial.replace(record)
        return output

    def _digests(self, names: Sequence[str]) -> dict[str, str]:
        paths = {name: self.root / name for name in names}
        return {
            name: hashlib.sha256(path.read_bytes()).hexdigest()
            for name, path in paths.items()
            if path.is_file()
        }
