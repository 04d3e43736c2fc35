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

CAPABILITIES = (80, 90)


class Compiled(NamedTuple):
    name: str
    capability: int
    registers: int
    stack: int  # bytes; spilled registers show here
    ptx: str


def compile_launches(calls):
    """Every kernel that ``calls()`` launches, for each of ``CAPABILITIES``.

    ``calls`` is a module-level function that runs ops with ``backend="triton"`` on CPU tensors. Their results
    are uninitialised memory.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernels.json"
        command = [sys.executable, __file__, inspect.getfile(calls), calls.__name__, output]
        subprocess.run(command, env=environment, check=True)
        return [Compiled(*fields) for fields in json.loads(output.read_text())]


def _describe(kernel, capability, folder):
    import triton

    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, capability, registers, stack, kernel.asm["ptx"])


def _main(path, function, output):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from yolo_fast import backends

    launch, found = triton.JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **options):
        for capability in CAPABILITIES:
            driver = SimpleNamespace(
                get_current_device=lambda capability=capability: capability,
                get_current_stream=lambda device: 0,
                get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
            )
            triton.runtime.driver.set_active(driver)
            kernel = launch(self, *arguments, warmup=True, **options)
            if kernel.hash not in found:
                found[kernel.hash] = _describe(kernel, capability, Path(output).parent)

    on_cpu_tensors = backends.TritonKernels(torch.device("cuda", 0))
    on_cpu_tensors.index = -1
    backends.load = lambda name, device: on_cpu_tensors
    triton.JITFunction.run = compile_only
    runpy.run_path(path)[function]()
    Path(output).write_text(json.dumps(list(found.values())))


if __name__ == "__main__":
    _main(*sys.argv[1:])
