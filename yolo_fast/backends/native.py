"""Loads the C++ and CUDA modules, and calls into them."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import torch

from yolo_fast.backends import sources
from yolo_fast.backends.base import Kernels, Unavailable

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True  # OpenMP's threads do not survive a fork, and a child that waits for them hangs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def instruction_sets() -> list[str]:
    """The CPU modules that can run here, the best last. ``ATEN_CPU_CAPABILITY`` lowers it, as for torch."""
    names = list(sources.ISA_FLAGS)
    best = torch.backends.cpu.get_cpu_capability().lower()
    return names[: names.index(best) + 1 if best in names else 1]


@functools.cache  # sources that change later do not end a run
def load(variant: str) -> ModuleType:
    try:
        module = importlib.import_module(f"yolo_fast._native.{variant}.kernels")
    except ModuleNotFoundError as error:
        raise Unavailable(f"the {variant} module was not built; `pip install -v` shows why") from error
    except ImportError as error:
        raise Unavailable(f"the {variant} module does not load: {error}") from error
    if (sources.CSRC / "platform").exists() and module.source_hash != sources.source_hash():
        raise RuntimeError(
            f"yolo_fast's kernels were built from other sources than those in {sources.CSRC}. "
            f"Rebuild them: pip install -e {sources.CSRC.parent}"
        )
    return module


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def run(self, kernel: str, *arguments: Any) -> Any:
        return getattr(self.module, kernel)(1 if _forked else torch.get_num_threads(), *arguments)


class CudaKernels(Kernels):
    name = "cuda"

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self.module = module
        self.device = device
        try:
            self.run("probe")
        except RuntimeError as error:
            raise Unavailable(f"the CUDA module cannot run on {device}: {error}") from error

    def run(self, kernel: str, *arguments: Any) -> Any:
        with torch.cuda.device(self.device):
            return self.run_on(self.device.index, torch.cuda.current_stream().cuda_stream, kernel, arguments)

    def run_on(self, index: int, stream: int, kernel: str, arguments: tuple[Any, ...]) -> Any:
        # Scratch is freed on return, before the kernels have run. That is safe, because torch's allocator
        # hands it out again only to later work on the same stream.
        held = []

        def allocate(size: int) -> int:
            held.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            return held[-1].data_ptr()

        return getattr(self.module, kernel)((index, stream, allocate), *arguments)
