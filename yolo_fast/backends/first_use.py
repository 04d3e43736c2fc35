"""Before a GPU backend is chosen by default, a small call on it must agree with the CPU's answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from yolo_fast import backends, sample_calls
from yolo_fast.backends.base import Job, Unavailable

_faults: dict[tuple[Any, ...], str | None] = {}  # None where the backend agreed
_lock = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    """Whether this thread is recording a CUDA graph, which a comparison would spoil."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with torch.cuda.device(device):
        on_device = torch.cuda.is_current_stream_capturing()
    return on_device or torch.cuda.is_current_stream_capturing()


def confirm(name: str, device: torch.device, job: Job) -> bool:
    """Raise ``Unavailable`` if the backend fails or differs. False means that a capture put the test off."""
    if device.type == "cuda" and not torch.cuda.is_available():  # fake tensors, exported for another machine
        return True
    key = (name, device, str(job))
    with _lock:
        if key not in _faults:
            if is_capturing(device):
                return False
            # A new thread has none of the caller's state: inference mode, autocast, fake tensors, a tracer,
            # a profiler or the hooks of activation checkpointing.
            with ThreadPoolExecutor(1) as pool:
                _faults[key] = pool.submit(_compare, name, device, job).result()
    if fault := _faults[key]:
        raise Unavailable(f"the {name} backend fails a small call of {job} ({fault:.300})")
    return True


def _compare(name: str, device: torch.device, job: Job) -> str | None:
    cpu = torch.device("cpu")
    # Backward stays on this thread. The caller may be autograd's own thread for this GPU, and is waiting.
    with torch.autograd.set_multithreading_enabled(False):
        try:
            backends.load("cpu", cpu)
            oracle = "cpu"
        except Unavailable:
            oracle = "reference"
        expected = sample_calls.run(job, oracle, cpu)
        if device.type != "cuda":
            return sample_calls.fault(job, name, device, expected)

        torch.cuda.set_device(device)  # or this thread would open GPU 0
        debug_mode = torch.cuda.get_sync_debug_mode()  # shared by all threads; reading the results must wait
        try:
            if debug_mode:
                torch.cuda.set_sync_debug_mode(0)
            return sample_calls.fault(job, name, device, expected)
        finally:
            if debug_mode:
                torch.cuda.set_sync_debug_mode(debug_mode)
