"""A run's folder: starting one, and taking one up again."""

import contextlib
import csv
import hashlib
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from yolo_fast import output_files
from yolo_fast.data.dataset import SPLITS
from yolo_fast.evaluation import plots
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.models import Network, checkpoint, sources
from yolo_fast.models.checkpoint import Checkpoint, expect
from yolo_fast.training.options import Options

LAST, BEST, METRICS, CURVES, SAMPLES = FILES = (
    "last.pt",
    "best.pt",
    "metrics.csv",
    "curves.png",
    "samples.jpg",
)

_HEADER = b"epoch,progress,seconds,learning_rate"  # how metrics.csv begins
_DATA_OPTIONS: dict[str, Any] = {**dict.fromkeys(SPLITS, str), "labels": str | None, "fractions": bool}

Origin = dict[str, str | Path | Network | None]  # the "model" and the "weights" that a command was given
Row = dict[str, float]  # an epoch's figures
Data = TypeVar("Data")
Chosen = TypeVar("Chosen", bound=Options)


@dataclass(frozen=True)
class Start(Generic[Data, Chosen]):
    """How a run starts: afresh, or from ``last``."""

    data: Data | str
    options: Chosen
    out: Path
    started_from: dict[str, str | None] | None  # digests of the run's model and weights, if they are known
    last: Checkpoint | None = None


def new_folder(job: str) -> Path:
    """Make the first of runs/JOB, runs/JOB2, ... that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    folders = (Path("runs", f"{job}{number if number > 1 else ''}") for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next(folders)).mkdir()
            return folder


@contextlib.contextmanager
def begin(
    job: str,
    kind: type[Chosen],
    data: Data | None,
    origin: Origin,
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    options: dict[str, Any],
    context: DistributedContext,
) -> Iterator[Start[Data, Chosen]]:
    """Lock the run's folder, and check a command's arguments against it without changing anything there."""
    chosen = kind(**options)
    if resume and overwrite:
        raise ValueError("give --resume or --overwrite, not both")
    if data is None and not resume:
        raise ValueError(f"{job} needs DATA, unless it resumes a run")
    with contextlib.ExitStack() as held:
        folder = context.on_leader(lambda: _lock(job, out, resume, held))
        if data is not None and not resume:
            context.on_leader(lambda: check_free(folder, overwrite))
            yield Start(data, chosen, folder, {name: _digest(value) for name, value in origin.items()})
            return
        last = context.on_leader(lambda: _reopen(folder, job, kind))
        assert last.training is not None
        stored = kind(**last.training["options"])
        for name, value in options.items():
            if value not in (None, getattr(stored, name)):
                raise _would_ignore(folder, f"was started with {name}={getattr(stored, name)}, not {value}")
        _check_origin(folder, last, origin)
        stored_data = last.training["data"]
        yield Start(
            stored_data if data is None else data, stored, folder, last.training["started_from"], last
        )


def check_free(out: Path, overwrite: bool) -> None:
    """Raise unless a new run may write here. ``overwrite`` lets it replace a run, but no other files."""
    _check_ours(out)
    if not overwrite and (found := [name for name in FILES if (out / name).exists()]):
        raise ValueError(
            f"{out} holds a run already ({found[0]}): pass --resume to go on with it, "
            "--overwrite to replace it, or another --out"
        )


def clear_results(out: Path) -> None:
    """Remove what an earlier run left beside last.pt."""
    for name in (BEST, CURVES, SAMPLES, METRICS):
        (out / name).unlink(missing_ok=True)


def _lock(job: str, out: str | Path | None, resume: bool, held: contextlib.ExitStack) -> Path:
    """The folder: ``out``, or else a new one under runs/, or to resume the latest there."""
    if out is not None:
        folder = Path(out)
    elif resume:
        latest = max(Path("runs").glob(f"{job}*/{LAST}"), key=lambda path: path.stat().st_mtime, default=None)
        folder = Path("runs", job) if latest is None else latest.parent
    else:
        folder = new_folder(job)
        held.callback(_remove_if_empty, folder)
    if resume and not (folder / LAST).is_file():
        raise ValueError(f"there is no {folder / LAST} to resume")
    held.enter_context(output_files.locked(folder, "run"))
    return folder


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _check_ours(out: Path) -> None:
    """Raise if a file has the name of one of a run's, but other content."""
    marks: dict[str, Sequence[bytes]] = {LAST: checkpoint.MARKS, BEST: checkpoint.MARKS, METRICS: [_HEADER]}
    if not checkpoint.is_version_1(out / LAST):  # whose runs left their pictures unmarked
        marks |= dict.fromkeys([CURVES, SAMPLES], (plots.MARK.encode(),))
    for name in marks:
        if not output_files.is_replaceable(out / name, *marks[name]):
            raise output_files.not_ours(out / name)


def _reopen(out: Path, job: str, kind: type[Options]) -> Checkpoint:
    last = checkpoint.load(out / LAST)
    if not isinstance(last.training, dict) or last.training.get("job") != job:
        raise ValueError(f"{out / LAST} is not the last checkpoint of a {job} run")
    try:
        with checkpoint.reading(out / LAST):
            _check_state(last.training, kind)
    except ValueError as error:
        error.add_note(f"Its weights can start a new run: --weights {out / LAST}")
        raise
    if (out / BEST).exists():
        try:
            checkpoint.load(out / BEST)
        except ValueError as error:
            error.add_note("Move it away to resume: the best of the epochs to come will take its place.")
            raise
    _check_ours(out)
    return last


def _check_state(state: dict[str, Any], kind: type[Options]) -> None:
    """Raise unless a run could have saved this. The optimiser checks its own part."""
    options = kind(**expect(state, "options", dict))
    for key in ("data", "fingerprint"):
        expect(state, key, str)
    for key in (digests := expect(state, "started_from", dict | None)) or ():
        expect(digests, key, str | None)
    for key, value in (expect(state, "data_options", dict | None) or {}).items():
        parts = value if key in SPLITS and isinstance(value, list) else [value]
        if key not in _DATA_OPTIONS or not all(isinstance(part, _DATA_OPTIONS[key]) for part in parts):
            raise ValueError(f"its data_options cannot hold {key!r:.40}: {value!r:.80}")
    for epoch, row in enumerate(expect(state, "history", list), 1):
        holds = all(isinstance(name, str) and type(row[name]) in (int, float) for name in row)
        if not (holds and row["epoch"] == epoch and 0 <= row["seconds"] < math.inf and "loss" in row):
            raise ValueError(f"row {epoch} of its history is not that epoch's figures")
        expected = row["progress"] if options.minutes else options.progress(epoch, 0, 0)
        if not (0 < row["progress"] <= 1 and math.isclose(row["progress"], expected)):
            raise ValueError("its history is that of a run of another length, which cannot be changed")


def _check_origin(out: Path, last: Checkpoint, origin: Origin) -> None:
    """To resume, ``model`` and ``weights`` are left out, what the run started from, or its last.pt."""
    assert last.training is not None
    stored = last.training["started_from"] or {}
    for name, value in origin.items():
        if value is None or (name == "model" and value == last.model and sources.is_name(value)):
            continue
        allowed = {stored.get(name), _digest(out / LAST)} - {None}
        if _digest(value) not in allowed:
            given = "this network" if isinstance(value, Network) else value
            verb = "was not started" if stored else "does not record whether it was started"
            raise _would_ignore(out, f"{verb} with {name}={given}")


def _digest(source: str | Path | Network | None) -> str | None:
    """Of a file's content, or of a network's description. None for a name or a missing file."""
    if isinstance(source, Network):
        return hashlib.sha256(ascii(source.describe()).encode()).hexdigest()
    if source is None or sources.is_name(source) or not Path(source).is_file():
        return None
    return output_files.digest(Path(source))


def _would_ignore(out: Path, reason: str) -> ValueError:
    return ValueError(
        f"{out} {reason}. Leave that out to resume, or start a new run with --weights {out / LAST}"
    )


def write_metrics(out: Path, history: Sequence[Row]) -> None:
    text = io.StringIO()
    columns = dict.fromkeys([*_HEADER.decode().split(","), *(name for row in history for name in row)])
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
    output_files.write_atomically(out / METRICS, text.getvalue().encode())
