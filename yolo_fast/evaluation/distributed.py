"""Where a run happens: its device and precision, and the other processes under ``torchrun``."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from yolo_fast.inference.devices import choose_device
from yolo_fast.progress import progress_bar
from yolo_fast.terminal import printable

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, and its place among the processes of a run. Most runs have one."""

    device: torch.device
    workers: int  # processes that make batches
    quiet: bool = False
    rank: int = 0
    processes: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.leads and not self.quiet:
            with tqdm.external_write_mode():
                print(printable(text), flush=True)

    def remark(self, *lines: str) -> None:
        """Tell what is not progress, and so is told even if ``quiet``."""
        for line in lines if self.leads else ():
            print(printable(line), file=sys.stderr)

    def bar(self, label: str, total: float, **style: Any) -> "tqdm[Any]":
        """A progress bar, which shows on a terminal only."""
        return progress_bar(label, total, self.quiet or not self.leads, **style)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.processes
        if self.processes > 1:
            distributed.all_gather_object(values, value)
        return values

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the processes, on the CPU."""
        total = values.to("cpu", copy=True)
        if self.processes > 1:
            distributed.all_reduce(total)
        return total / self.processes

    def on_leader(self, job: Callable[[], T]) -> T:
        """Run ``job`` in the leading process. All get its result or its error, so none is left waiting."""
        if self.processes == 1:
            return job()
        outcome: Any = None
        try:
            outcome = job() if self.leads else None
        except (OSError, ValueError) as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def dtype(self, precision: str) -> torch.dtype:
        """The type to autocast to. Emulated bfloat16 is slower than float32, so ``"auto"`` avoids it."""
        if precision != "auto":
            return getattr(torch, precision)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # torch answers for the current GPU
                is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if is_supported else torch.float16
        is_native = self.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        return torch.bfloat16 if is_native else torch.float32

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)


def local(
    device: str | torch.device | None = None, workers: int | None = None, quiet: bool = False
) -> DistributedContext:
    """This process alone. ``device`` defaults to a GPU if there is one."""
    chosen = choose_device(device)
    if workers is None:
        # On a CPU, workers would take their cores from the network.
        share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = 0 if chosen.type == "cpu" else min(8, share)
    if workers < 0:
        raise ValueError(f"workers must be 0 or more, got {workers}")
    return DistributedContext(chosen, workers, quiet)


@contextmanager
def joined(
    device: str | torch.device | None, workers: int | None, quiet: bool
) -> Iterator[DistributedContext]:
    """This process among those that ``torchrun`` started, if it did."""
    alone = local(device, workers, quiet)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield alone
        return
    if alone.device.type == "cuda":
        torch.cuda.set_device(alone.device)
    is_ours = not distributed.is_initialized()
    if is_ours:
        # Gloo's threads end when nothing refers to their group, and one that outlives the interpreter can
        # abort the process. Imported later, by an optimiser, this would keep the group as a default argument.
        importlib.import_module("torch.distributed.nn")
        distributed.init_process_group("cpu:gloo,cuda:nccl" if alone.device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(
            alone.device, alone.workers, quiet, distributed.get_rank(), distributed.get_world_size()
        )
    finally:
        if is_ours:
            gc.collect()  # DDP refers to the group too
            distributed.destroy_process_group()
