"""Finds the CUDA compilers of this machine, and the GPUs that each can build for."""

import contextlib
import ctypes
import importlib.util
import os
import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from object_cache import BuildError, Recipe, run

WHEELS = [f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")]
DEFAULT_TOOLKIT = "/usr/local/cuda"
GLIBC_PATCH = Path(__file__).resolve().parent / "glibc"

# Machine code runs on later GPUs of the same major version: T4; A100 and RTX 30 and 40; H100; B200; RTX 50.
TARGETS = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]
JETSON_TARGETS = ["sm_87", "sm_110"]  # Orin and Thor, which run no other GPU's machine code
PTX = "compute_75"  # every target is assembled from it, and the driver compiles it for any later GPU


def find() -> list[list[str]]:
    """The command of each installed nvcc, in the order to try them.

    One that is newer than the driver comes last, because what it builds does not run on this machine.
    """
    commands: dict[str, list[str]] = {}
    for folder, flags in _places():
        if program := shutil.which("nvcc", path=folder):
            commands.setdefault(os.path.realpath(program), [program, *flags])
    driver = driver_version()
    return sorted(commands.values(), key=lambda command: 0 < driver < _major_version(command))


def _places() -> Iterator[tuple[str, list[str]]]:
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(name):
            yield f"{os.environ[name]}/bin", []
    for folder in [*os.get_exec_path(), f"{DEFAULT_TOOLKIT}/bin"]:
        yield folder, []
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        yield f"{folder}/cu13/bin", [f"-L{folder}/cu13/lib"]


def driver_version() -> int:
    """The latest major version of CUDA that the driver runs, or 0 without a driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _major_version(command: Sequence[str]) -> int:
    with contextlib.suppress(BuildError):
        if release := re.search(r"release (\d+)", run([*command, "--version"])):
            return int(release[1])
    return 0


def targets(command: Sequence[str]) -> list[str]:
    """The GPUs that get machine code: those in YOLO_FAST_GPUS, or all of ours that this nvcc knows."""
    if named := os.environ.get("YOLO_FAST_GPUS", "").replace(",", " ").split():
        return named
    known = run([*command, "--list-gpu-code"]).split()
    wanted = TARGETS + JETSON_TARGETS * (platform.machine() == "aarch64")
    return [target for target in wanted if target in known]


def recipe(command: Sequence[str], flags: Sequence[str]) -> Recipe:
    """Raises ``BuildError`` if this nvcc does not start."""
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NVCC_")]
    versions = [
        run([*command, "--version"]),
        run([os.environ.get("NVCC_CCBIN", "gcc"), "--version"]),
        *settings,
    ]
    code = f"-gencode=arch={PTX},code=[{','.join([PTX, *targets(command)])}]"
    host = "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"
    return Recipe("cuda", command, " ".join(versions), [*flags, code, host, f"-I{GLIBC_PATCH}", "-x", "cu"])
