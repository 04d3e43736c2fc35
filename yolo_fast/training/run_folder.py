"""A run's folder: starting one, and taking one up again."""

import contextlib
import csv
import io
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.models import Network, checkpoint, sources
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.training.options import Options

LAST, BEST, METRICS, CURVES, SAMPLES = FILES = (
    "last.pt",
    "best.pt",
    "metrics.csv",
    "curves.png",
    "samples.jpg",
)

Row = dict[str, float]  # an epoch's figures
Data = TypeVar("Data")
Chosen = TypeVar("Chosen", bound=Options)


@dataclass(frozen=True)
class Start(Generic[Data, Chosen]):
    """How a run starts: afresh, or from ``last``."""

    job: str
    data: Data | str
    options: Chosen
    out: Path | None
    last: Checkpoint | None = None

    def open(self) -> Path:
        """The folder. A new run clears it of an earlier one's files."""
        out = self.out or new_folder(self.job)
        out.mkdir(parents=True, exist_ok=True)
        for name in FILES if self.last is None else ():
            (out / name).unlink(missing_ok=True)
        return out


def new_folder(job: str) -> Path:
    """Make the first of runs/JOB, runs/JOB2, ... that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    folders = (Path("runs", f"{job}{number if number > 1 else ''}") for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next(folders)).mkdir()
            return folder


def begin(
    job: str,
    kind: type[Chosen],
    data: Data | None,
    model: str | Path | Network | None,
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    options: dict[str, Any],
    context: DistributedContext,
) -> Start[Data, Chosen]:
    """Check a command's arguments against its folder, without changing anything there."""
    folder, chosen = None if out is None else Path(out), kind(**options)
    if resume and overwrite:
        raise ValueError("give --resume or --overwrite, not both")
    if not resume:
        if data is None:
            raise ValueError(f"{job} needs DATA, unless it resumes a run")
        if folder is not None and not overwrite:
            context.on_leader(lambda: _check_free(folder))
        return Start(job, data, chosen, folder)
    found, last = context.on_leader(lambda: _reopen(folder, job))
    assert last.training is not None
    stored = kind(**last.training["options"])
    given = options | {"model": model if sources.is_name(model) else None}
    for name, value in (asdict(stored) | {"model": last.model}).items():
        if given.get(name) not in (None, value):
            raise ValueError(
                f"{found} was started with {name}={value}, not {given[name]}. Leave that out to resume, "
                f"or start a new run with --weights {found / LAST}"
            )
    return Start(job, last.training["data"] if data is None else data, stored, found, last)


def _check_free(out: Path) -> None:
    if found := [name for name in FILES if (out / name).exists()]:
        raise ValueError(
            f"{out} holds a run already ({found[0]}): pass --resume to go on with it, "
            "--overwrite to replace it, or another --out"
        )


def _reopen(out: Path | None, job: str) -> tuple[Path, Checkpoint]:
    """The run in ``out``, or the latest under runs/."""
    if out is None:
        latest = max(Path("runs").glob(f"{job}*/{LAST}"), key=lambda path: path.stat().st_mtime, default=None)
        out = Path("runs", job) if latest is None else latest.parent
    if not (out / LAST).is_file():
        raise ValueError(f"there is no {out / LAST} to resume")
    last = checkpoint.load(out / LAST)
    if last.training is None or last.training["job"] != job:
        raise ValueError(f"{out / LAST} is not the last checkpoint of a {job} run")
    return out, last


def write_metrics(out: Path, history: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(history[0])
    writer.writerows([f"{value:.6g}" for value in row.values()] for row in history)
    checkpoint.write_atomically(out / METRICS, text.getvalue().encode())
