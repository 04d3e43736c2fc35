"""Builds the native sources for tests: CUDA against the emulator, and either device under sanitizers."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from yolo_fast.backends import native, sources

EMULATOR = Path(__file__).parent / "emulator"
CXX = os.environ.get("CXX", "g++")
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g1"]


def build(device, sanitize=False):
    """The module's path. It is kept in build/ until a source changes."""
    flags = [*sources.CXX_FLAGS, *sources.include_flags(device), f"-I{EMULATOR}", "-fPIC"]
    kernel_flags = ["-O1", *(SANITIZERS if sanitize else [])]
    kernel_flags += sources.ISA_FLAGS[native.instruction_sets()[-1]] if device == "cpu" else []
    binding_flags = [
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
        '-DYF_SOURCE_HASH=""',
    ]
    recipe = repr(
        (flags, kernel_flags, binding_flags, sources.source_hash(), (EMULATOR / "cuda_runtime.h").read_text())
    )
    folder = sources.CSRC.parent / "build" / f"test-{device}{'-sanitized' * sanitize}"
    output = folder / hashlib.sha256(recipe.encode()).hexdigest()[:16] / "kernels.so"

    def compile_one(source, extra):
        target = output.with_name(f"{source.parent.name}-{source.stem}.o")
        subprocess.run([CXX, *flags, *extra, "-x", "c++", "-c", source, "-o", target], check=True)
        return target

    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers share one build
        if not output.exists():
            shutil.rmtree(folder, ignore_errors=True)
            output.parent.mkdir(parents=True)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = [pool.submit(compile_one, path, binding_flags) for path in sources.binding_sources()]
                jobs += [
                    pool.submit(compile_one, path, kernel_flags) for path in sources.kernel_sources(device)
                ]
            subprocess.run(
                [CXX, "-shared", *kernel_flags, *(job.result() for job in jobs), "-o", output], check=True
            )
    return output


@functools.cache
def module(device, sanitize=False):
    spec = importlib.util.spec_from_file_location(
        f"test_{device}_{sanitize}.kernels", build(device, sanitize)
    )
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


class EmulatedCuda(native.CudaKernels):
    """The CUDA backend on CPU tensors."""

    def run(self, kernel, *arguments):
        return self.run_on(0, 0, kernel, arguments)
