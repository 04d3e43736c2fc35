"""Builds the native sources for tests: CUDA against the emulator, and either device under sanitizers."""

import contextlib
import fcntl
import functools
import importlib.util
import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from object_cache import ObjectCache, Recipe, run

from yolo_fast.backends import native, sources

ROOT = sources.CSRC.parent
EMULATOR = Path(__file__).parent / "emulator"
CXX = os.environ.get("CXX", "g++")
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g1"]
# These halve the time to compile. A bad pointer still shows where it is used.
SANITIZERS += ["-Og", "--param=asan-instrumentation-with-call-threshold=0"]
SANITIZERS += ["-fno-sanitize=null,vptr,object-size,pointer-overflow"]


def _compile(name, files, flags, ahead=()):
    recipe = Recipe(
        f"test-{name}", [CXX], run([CXX, "--version"]), [*sources.CXX_FLAGS, "-fPIC", *flags, "-x", "c++"]
    )
    cache = ObjectCache(ROOT)
    if name != "bindings":
        recipe = cache.precompiling(recipe, sources.STANDARD_HEADERS)
    recipe = recipe._replace(flags=[*recipe.flags, *ahead])
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
        return list(pool.map(functools.partial(cache.compile, recipe), files))


def build(device, sanitize=False):
    """The path of a module for this Python."""
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", '-DYF_SOURCE_HASH=""']
    flags = ["-O1", *sources.include_flags(device), f"-I{EMULATOR}"]
    if sanitize:
        flags += SANITIZERS
    if device == "cpu":
        flags += sources.ISA_FLAGS[native.instruction_sets()[-1]]
    ahead = ["-include", "checked_intrinsics.h"] if device == "cpu" else []
    name = device + "-sanitized" * sanitize
    with _one_worker_at_a_time("bindings"):
        objects = _compile("bindings", sources.binding_sources(), [*sources.include_flags("cpu"), *python])
    with _one_worker_at_a_time(name):
        objects += _compile(name, sources.kernel_sources(device), flags, ahead)
        output = ROOT / "build" / f"test-{name}.so"
        if not output.exists() or any(path.stat().st_mtime > output.stat().st_mtime for path in objects):
            run([CXX, "-shared", *flags, *objects, "-o", output])
    return output


@contextlib.contextmanager
def _one_worker_at_a_time(name):
    (ROOT / "build").mkdir(exist_ok=True)
    with (ROOT / "build" / f"test-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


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
