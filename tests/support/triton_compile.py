"""Compiles Triton kernels for real GPUs, on a machine that has none.

The interpreter and the compiler cannot share a process, so the calls run in a child. There a launch compiles
its kernel, specialised for its arguments as on a GPU, and runs nothing.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

CAPABILITIES = (80, 90)
AMD_GPUS = ("gfx942",)  # MI300


class Compiled(NamedTuple):
    name: str
    capability: int | str
    registers: int
    stack: int  # bytes; spilled registers show here
    ptx: str  # or AMD's assembly


def compile_launches(calls, gpus=CAPABILITIES):
    """Every kernel that ``calls()`` launches, for each of ``gpus``, which are all NVIDIA's or all AMD's.

    ``calls`` is a module-level function that runs ops with ``backend="triton"`` on CPU tensors. Their results
    are uninitialised memory.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernels.json"
        command = [sys.executable, __file__, inspect.getfile(calls), calls.__name__, output, json.dumps(gpus)]
        subprocess.run(command, env=environment, check=True)
        return [Compiled(*fields) for fields in json.loads(output.read_text())]


def _describe(kernel, capability, folder):
    import triton

    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers, stack = (
            int(re.search(rf"; {name}: (\d+)", code)[1]) for name in ("NumVgprs", "ScratchSize")
        )
        return Compiled(kernel.name, capability, registers, stack, code)
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, capability, registers, stack, kernel.asm["ptx"])


def _main(path, function, output, gpus):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from yolo_fast import backends

    launch, found, gpus = triton.JITFunction.run, {}, json.loads(gpus)

    def target(gpu):
        if isinstance(gpu, int):
            return GPUTarget("cuda", gpu, 32)
        return GPUTarget("hip", gpu, 64 if gpu.startswith("gfx9") else 32)

    def compile_only(self, *arguments, warmup, **options):
        for capability in gpus:
            driver = SimpleNamespace(
                get_current_device=lambda capability=capability: capability,
                get_current_stream=lambda device: 0,
                get_current_target=lambda capability=capability: target(capability),
            )
            triton.runtime.driver.set_active(driver)
            kernel = launch(self, *arguments, warmup=True, **options)
            if kernel.hash not in found:
                found[kernel.hash] = _describe(kernel, capability, Path(output).parent)

    with mock.patch("torch.version.hip", "7.0" if isinstance(gpus[0], str) else None):
        on_cpu_tensors = backends.TritonKernels(torch.device("cuda", 0))
    on_cpu_tensors.index = -1
    backends.load = lambda name, device: on_cpu_tensors
    triton.JITFunction.run = compile_only
    runpy.run_path(path)[function]()
    Path(output).write_text(json.dumps(list(found.values())))


if __name__ == "__main__":
    _main(*sys.argv[1:])
