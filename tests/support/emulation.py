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
# These halve the time to compile. A bad pointer still shows where it is used.
SANITIZERS += ["-Og", "--param=asan-instrumentation-with-call-threshold=0"]
SANITIZERS += ["-fno-sanitize=null,vptr,object-size,pointer-overflow"]


def _compile(name, files, flags, link=None):
    """A folder with an object for each file and, given ``link``'s, a module. Kept until a source changes."""
    flags = [*sources.CXX_FLAGS, "-fPIC", *flags]
    headers = [path.read_text() for path in sorted(EMULATOR.iterdir())]
    recipe = repr((flags, link, sources.source_hash(), headers))
    parent = sources.CSRC.parent / "build" / f"test-{name}"
    folder = parent / hashlib.sha256(recipe.encode()).hexdigest()[:16]

    def compile_one(source):
        target = folder / ("-".join(source.relative_to(sources.CSRC).parts) + ".o")
        subprocess.run([CXX, *flags, "-x", "c++", "-c", source, "-o", target], check=True)
        return target

    parent.parent.mkdir(exist_ok=True)
    with parent.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers share one build
        if not (folder / "complete").exists():
            shutil.rmtree(parent, ignore_errors=True)
            folder.mkdir(parents=True)
            with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
                objects = list(pool.map(compile_one, files))
            if link:
                objects += sorted(link.glob("*.o"))
                subprocess.run([CXX, "-shared", *flags, *objects, "-o", folder / "kernels.so"], check=True)
            (folder / "complete").touch()
    return folder


def build(device, sanitize=False):
    """The path of a module for this Python."""
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", '-DYF_SOURCE_HASH=""']
    bindings = _compile("bindings", sources.binding_sources(), [*sources.include_flags("cpu"), *python])
    flags = ["-O1", *sources.include_flags(device), f"-I{EMULATOR}"]
    if sanitize:
        flags += SANITIZERS
    if device == "cpu":
        flags += [*sources.ISA_FLAGS[native.instruction_sets()[-1]], "-include", "checked_intrinsics.h"]
    name = device + "-sanitized" * sanitize
    return _compile(name, sources.kernel_sources(device), flags, bindings) / "kernels.so"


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

    max_arena = 0  # so that AddressSanitizer knows the bounds of each scratch array

    def run(self, kernel, *arguments):
        return self.run_on(0, 0, kernel, arguments)
