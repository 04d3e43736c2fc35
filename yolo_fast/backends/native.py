"""Loads the C++ and CUDA modules, and calls into them."""

import functools
import importlib
import os
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from yolo_fast.backends import sources
from yolo_fast.backends.base import Kernels, Unavailable
from yolo_fast.torch_internals import current_device, current_stream, interception_tests

MODULES = Path(__file__).parents[1] / "_native"

_ALIGNMENT = 256  # of the arrays in an arena

# For a small call between those of another thread pool, whose cores OpenMP's threads would keep spinning on.
ONE_THREAD = ContextVar("ONE_THREAD", default=False)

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


class StaleBuild(RuntimeError):
    """A checkout's sources have changed since its modules were built. No backend stands in for them."""


def build_log(variant: str) -> str | None:
    """What setup.py left in place of a module that it did not build."""
    path = MODULES / variant / sources.BUILD_LOG
    return path.read_text(encoding="utf-8").strip() if path.exists() else None


@functools.cache  # sources that change later do not end a run
def load(variant: str) -> ModuleType:
    try:
        module = importlib.import_module(f"yolo_fast._native.{variant}.kernels")
    except ModuleNotFoundError as error:
        why = "`yolo-fast check`" if build_log(variant) else "`pip install -v`"
        raise Unavailable(f"the {variant} module was not built; {why} shows why") from error
    except ImportError as error:
        raise Unavailable(f"the {variant} module does not load: {error}") from error
    if (sources.CSRC / "platform").exists() and module.source_hash != sources.source_hash():
        raise StaleBuild(
            f"yolo_fast's kernels were built from other sources than those in {sources.CSRC}. "
            f"Rebuild them: pip install -e {sources.CSRC.parent}"
        )
    return module


def _thread_count() -> int:
    return 1 if _forked or ONE_THREAD.get() else torch.get_num_threads()


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def run(self, kernel: str, *arguments: Any) -> Any:
        return getattr(self.module, kernel)(_thread_count(), *arguments)

    def direct_calls(self) -> ModuleType | None:
        """The module's direct calls (csrc/bindings/direct.h), made ready, if this torch allows them."""
        if (tests := interception_tests()) is None:
            return None
        self.module.direct.set_hooks(*tests, _thread_count)
        return self.module.direct


class CudaKernels(Kernels):
    """A call's scratch arrays are cut from one arena, which is as large as earlier calls needed.

    An array that does not fit costs a call back into Python. All of it comes from torch's allocator and is
    freed on return, before the kernels have run. That is safe, because the allocator hands it out again only
    to later work on the same stream, and a CUDA graph keeps what it captured in a pool of its own.
    """

    name = "cuda"

    # Past this the kernels take far longer than the calls back. The variable is set to look for overruns,
    # which shows them only where each array is an allocation of its own.
    max_arena = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1" else 16 << 20

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self.module = module
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", current_device())
        self.device, self.index = device, device.index
        self.arena_sizes: dict[str, int] = {}  # by kernel
        try:
            self.run("probe")
        except RuntimeError as error:
            raise Unavailable(f"the CUDA module cannot run on {device}: {error}") from error

    def run(self, kernel: str, *arguments: Any) -> Any:
        index = self.index
        if current_device() == index:
            return self.run_on(index, current_stream(index), kernel, arguments)
        with torch.cuda.device(index):
            return self.run_on(index, current_stream(index), kernel, arguments)

    def run_on(self, index: int, stream: int, kernel: str, arguments: tuple[Any, ...]) -> Any:
        held = []

        def allocate(size: int) -> int:
            if (grown := self.arena_sizes.get(kernel, 0) + size + _ALIGNMENT) <= self.max_arena:
                self.arena_sizes[kernel] = grown
            held.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            return held[-1].data_ptr()

        address, size = 0, self.arena_sizes.get(kernel, 0)
        if size:
            arena = torch.empty(size, dtype=torch.uint8, device=self.device)
            address = arena.data_ptr()
        return getattr(self.module, kernel)((index, stream, address, size, allocate), *arguments)
