"""The C++ under the compilers that an install here does not use. Nothing is linked or run."""

import os
import platform
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pybind11
import pytest
from object_cache import ObjectCache, Recipe, run

from yolo_fast.backends import sources

WIDEST = sources.ISA_FLAGS["avx512"] if platform.machine() == "x86_64" else []


@pytest.mark.parametrize(
    ("compiler", "flags", "files"),
    [
        ("clang++", WIDEST, [*sources.kernel_sources("cpu"), *sources.binding_sources()]),
        ("aarch64-linux-gnu-g++", ["-fopenmp"], sources.kernel_sources("cpu")),
    ],
    ids=["clang", "aarch64"],
)
def test_the_cpu_sources_compile(compiler, flags, files):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", '-DYF_SOURCE_HASH=""']
    flags = [*sources.CXX_FLAGS, "-O0", *flags, *sources.include_flags("cpu"), *python]
    recipe, cache = (
        Recipe(f"test-{compiler}", [compiler], run([compiler, "--version"]), flags),
        ObjectCache(sources.CSRC.parent),
    )
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
        assert all(path.stat().st_size for path in pool.map(lambda file: cache.compile(recipe, file), files))
