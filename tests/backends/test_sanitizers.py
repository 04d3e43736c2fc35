"""The fuzzers, on CPU and emulated CUDA kernels that are built with AddressSanitizer and UBSan.

For a longer campaign:
``PYTHONPATH=tests/support:buildtools python tests/backends/test_sanitizers.py DEVICE SEED ROUNDS``.
"""

import importlib
import os
import subprocess
import sys

import emulation
import pytest
import torch

from yolo_fast import YOLOv1, backends
from yolo_fast.backends import native
from yolo_fast.ops.plan import Plan

FUZZERS = ["fuzz_loss", "fuzz_masks", "fuzz_nms"]
SURVIVED = "The fuzzers found nothing. An overflow on purpose follows, to show that one is reported."


def fuzz_in_child(device, seed, rounds):
    """The sanitizer's library has to be loaded before Python is, and the C++ library for its exceptions."""
    emulation.build(device, sanitize=True)
    libraries = [
        subprocess.check_output([emulation.CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    program = f"import test_sanitizers; test_sanitizers.fuzz({device!r}, {seed}, {rounds})"
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def fuzz(device, seed, rounds):
    cpu, module = torch.device("cpu"), emulation.module(device, sanitize=True)
    kernels = native.CpuKernels(module) if device == "cpu" else emulation.EmulatedCuda(module, cpu)
    backends.load = lambda name, device: kernels
    torch.set_num_threads(3)
    for name in FUZZERS:
        importlib.import_module(name).run(device, seed, rounds)
    print(SURVIVED, flush=True)

    head = YOLOv1(1, 1, 1)
    plan, too_short = Plan(head, head.geometry(1, None), cpu), torch.zeros(1, 5)
    kernels.run("encode", plan, torch.tensor([[0, 0, 0.5, 0.5, 0.5, 0.5]]), [too_short])


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer library")
@pytest.mark.parametrize(("device", "rounds"), [("cpu", 300), ("cuda", 60)])
def test_random_calls_touch_only_their_own_memory(device, rounds):
    child = fuzz_in_child(device, 0, rounds)
    assert SURVIVED in child.stdout, child.stderr
    assert "heap-buffer-overflow" in child.stderr


if __name__ == "__main__":
    child = fuzz_in_child(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    sys.exit(0 if SURVIVED in child.stdout else child.stderr)
