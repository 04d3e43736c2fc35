"""The one training loop, for detectors and classifiers, in one process or several."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yolo_fast.data import Dataset
from yolo_fast.data.batches import Batch, BatchSpec, Loader, Source, shuffled
from yolo_fast.evaluation import plots
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.extras import MissingExtra
from yolo_fast.inference.runtimes import as_input
from yolo_fast.models import checkpoint
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.training import run_folder
from yolo_fast.training.optimiser import Optimiser
from yolo_fast.training.options import Options
from yolo_fast.training.run_folder import BEST, CURVES, LAST, Row

LATE = 0.85  # epochs that end after this share of the run are its last stretch
_CHECK_STEPS = 20  # reading the loss waits for a GPU, so it is not done at every step
_REPORT_SECONDS = 5


class Diverged(ArithmeticError):
    """The loss or the weights are no longer finite."""


class Result(NamedTuple):
    """What a run gives."""

    out: Path
    history: list[Row]  # the rows of metrics.csv
    score: float  # best.pt's mAP50, or a classifier's accuracy ...
    split: str  # ... on this split


class Task(ABC):
    """What the loop trains, on what."""

    job: str  # the command's name
    model: Checkpoint
    options: Options
    dataset: Dataset
    source: Source
    count: int  # of training images
    validation_count: int

    @abstractmethod
    def size(self, step: int, late: bool) -> tuple[int, int]:
        """The input's ``(height, width)`` at this step of the run."""

    @abstractmethod
    def loss(self, output: Any, batch: Batch, seen: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The batch's mean loss, and the terms to record beside it."""

    @abstractmethod
    def validate(self, late: bool) -> Row:
        """Figures on the validation split. Every process calls it, and gets the same."""

    @abstractmethod
    def fitness(self, row: Row) -> tuple[float, ...]:
        """What best.pt has the most of."""


class Trainer:
    """Trains ``task.model``, from its training state if it has one."""

    def __init__(self, task: Task, context: DistributedContext) -> None:
        self.task, self.context, self.options = task, context, task.options
        if self.options.batch_size % context.processes:
            raise ValueError(f"batch_size must be a multiple of the {context.processes} processes")
        self.network = task.model.network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dtype = context.dtype(self.options.precision)
        self.optimiser = Optimiser(self.network, self.options, self.dtype)
        self.history: list[Row] = []
        self._fingerprint = task.dataset.fingerprint()
        self._steps = math.ceil(task.count / self.options.batch_size)
        if state := task.model.training:
            if state["fingerprint"] != self._fingerprint:
                raise ValueError(
                    f"{task.dataset.path} is not the data that this run began with: start anew with --weights"
                )
            self.history = state["history"]
            with checkpoint.reading(LAST):
                if sorted(task.model.names) != sorted(task.dataset.names):
                    raise ValueError("its class names are not the data's")
                if not _is_finite(self.network):
                    raise ValueError("its weights are not finite")
                self.optimiser.load_state_dict(state["optimiser"], len(self.history) * self._steps)
                for row in self.history:
                    task.fitness(row)  # raises if a figure is missing
        self._module: nn.Module = self.network
        if context.processes > 1:
            self._module = DistributedDataParallel(self.network)
        self._loader = Loader(task.source, context.workers, pin_memory=context.device.type == "cuda")
        self._origin = 0.0
        self._validation_seconds = 0.0  # a run by minutes keeps this much for its last validation
        self._best: tuple[float, ...] | None = None  # the fitness of best.pt

    def run(self, out: Path, started_from: dict[str, str | None] | None) -> list[Row]:
        """Train to the end, saving into ``out`` after every epoch. last.pt records ``started_from``."""
        context, history = self.context, self.history
        weights = sum(parameter.numel() for parameter in self.network.parameters())
        context.say(
            f"Training {self.task.model.model} ({weights / 1e6:.1f} M weights) at "
            f"{' x '.join(map(str, self.task.size(0, False)[::-1]))} on {context.device} in "
            f"{str(self.dtype).removeprefix('torch.')}, into {out}"
            + (f", after epoch {len(history)}" if history else "")
        )
        context.on_leader(lambda: self._start(out, started_from))
        if self.options.minutes:
            self._validation_seconds = self._estimate_validation()
        reported, progress = -math.inf, history[-1]["progress"] if history else 0.0
        self._origin = monotonic() - (history[-1]["seconds"] if history else 0.0)
        try:
            with context.bar("Training", 1, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}") as bar:
                while progress < 1:
                    row = self._epoch(progress, bar)
                    history.append(row)
                    context.on_leader(lambda: self._save(out, started_from))
                    progress = row["progress"]
                    if progress >= 1 or row["seconds"] - reported >= _REPORT_SECONDS:
                        reported = row["seconds"]
                        context.say(_describe(row))
        except Diverged as error:
            raise Diverged(
                f"{error} in epoch {len(history) + 1}. {out / LAST} holds the weights before it: "
                "start again with a lower --learning-rate, or with --precision float32"
            ) from None
        except (KeyboardInterrupt, OSError) as error:
            error.add_note(
                f"To go on from the last saved epoch: yolo-fast {self.task.job} --resume --out {out}"
            )
            raise
        finally:
            self._module = self.network  # lets the process group go
        context.on_leader(lambda: self._plot(out))
        return history

    def steps(self, epoch: int, late: bool = False) -> Iterator[tuple[float, dict[str, Tensor]]]:
        """Train for an epoch. Each step gives the share of the run done before it, and its loss and terms."""
        options, context, first = self.options, self.context, epoch * self._steps
        specs = []
        for step, pairs in enumerate(
            shuffled(self.task.count, options.batch_size, options.seed, epoch), first
        ):
            images, positions = pairs[context.rank :: context.processes].T.tolist()
            seeds = [(options.seed, epoch, position) for position in positions]
            specs.append(BatchSpec(images, self.task.size(step, late), seeds, late))
        torch.manual_seed(np.random.default_rng([options.seed, epoch, context.rank]).integers(2**32))
        self._module.train()
        for step, batch in enumerate(self._loader(specs), first):
            progress = self._progress(step / self._steps)
            if progress >= 1 and step > first:
                return
            with context.autocast(self.dtype):
                output = self._module(as_input(batch.images, context.device))
                loss, terms = self.task.loss(output, batch, step * options.batch_size)
            self.optimiser.step(loss, min(progress, 1.0))
            yield progress, {"loss": loss.detach(), **terms}

    def _progress(self, epochs: float) -> float:
        times = [monotonic() - self._origin, self._validation_seconds]
        if self.options.minutes:  # the processes must agree on the rate, and on when to stop
            times = self.context.mean(torch.tensor(times, dtype=torch.float64)).tolist()
        return self.options.progress(epochs, *times)

    @torch.no_grad()
    def _estimate_validation(self) -> float:
        """The seconds that validation will take, from one batch. The time may end within the first epoch."""
        context, count = self.context, math.ceil(self.task.validation_count / self.context.processes)
        size = min(count, self.options.batch_size // context.processes)
        images = torch.zeros(size, *self.task.size(0, True), 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        self.network.eval()
        for _ in range(2):  # the first call is slow
            before = monotonic()
            with context.autocast(self.dtype):
                self.network(as_input(images, context.device))
            if context.device.type != "cpu":
                torch.accelerator.synchronize(context.device)
        return (monotonic() - before) * count / size

    def _epoch(self, start: float, bar: Any) -> Row:
        epoch, context = len(self.history), self.context
        late = epoch > 0 and start * (epoch + 1) / epoch > LATE
        total = torch.zeros(())
        for count, (progress, terms) in enumerate(self.steps(epoch, late), 1):
            total = total + torch.stack([term.float() for term in terms.values()])
            bar.update(min(progress, 1) - bar.n)
            if count % _CHECK_STEPS == 0:
                bar.set_postfix(epoch=epoch + 1, loss=self._means(total, count)[0], refresh=False)
        losses = dict(zip(terms, self._means(total, count), strict=True))
        if context.processes > 1:
            # Each process has batch norm statistics of its own, and the leader's are saved.
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)
        if not _is_finite(self.network):
            raise Diverged("the weights stopped being finite")
        self.network.eval()
        before = monotonic()
        with context.autocast(self.dtype):
            figures = self.task.validate(late)
        self._validation_seconds = monotonic() - before
        clock = {"progress": min(self._progress(epoch + 1), 1.0), "seconds": monotonic() - self._origin}
        return {"epoch": epoch + 1, **clock, "learning_rate": self.optimiser.rate, **losses, **figures}

    def _means(self, total: Tensor, count: int) -> list[float]:
        means = self.context.mean(total / count)
        if not means.isfinite().all():
            raise Diverged("the loss stopped being finite")
        return means.tolist()

    def _start(self, out: Path, started_from: dict[str, str | None] | None) -> None:
        """A resumed run changes no checkpoint before it has trained an epoch, unless best.pt is gone."""
        if self.history and (out / BEST).exists():
            self._best = max(map(self.task.fitness, self.history))
        else:
            self._save(out, started_from)

    def _save(self, out: Path, started_from: dict[str, str | None] | None) -> None:
        """last.pt goes last: a run that is cut off before it repeats the epoch, and the other files."""
        task, history = self.task, self.history
        if history:
            if self._best is None or task.fitness(history[-1]) >= self._best:
                checkpoint.save(out / BEST, task.model._replace(training=None))
                self._best = task.fitness(history[-1])
            run_folder.write_metrics(out, history)
        state = {
            "job": task.job,
            "options": asdict(self.options),
            "data": str(task.dataset.path),
            "data_options": task.dataset.options,
            "fingerprint": self._fingerprint,
            "started_from": started_from,
            "optimiser": self.optimiser.state_dict(),
            "history": history,
        }
        checkpoint.save(out / LAST, task.model._replace(training=state))
        if not history:
            run_folder.clear_results(out)

    def _plot(self, out: Path) -> None:
        try:
            plots.plot_curves(self.history, out / CURVES)
        except MissingExtra as error:
            self.context.say(f"No {CURVES}: {error}")


def _is_finite(network: nn.Module) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in network.state_dict().values()]).all())


def _describe(row: Row) -> str:
    names = [name for name in row if name == "loss" or name.startswith("val_")]
    figures = "  ".join(f"{name} {row[name]:.3f}" for name in names)
    return f"epoch {row['epoch']:>4}  {row['progress']:4.0%}  {row['seconds']:6.0f} s  {figures}"
