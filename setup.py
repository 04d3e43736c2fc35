"""Builds the native modules: one for each CPU instruction set, and one for CUDA. None links torch.

YOLO_FAST_CUDA=0 leaves the CUDA module out and YOLO_FAST_CUDA=1 insists on it; by default it is built if it
can be. MAX_JOBS limits how many compilers run at once.
"""

import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sources = runpy.run_path(str(Path(__file__).resolve().parent / "yolo_fast/backends/sources.py"))

CUDA_SETTING = os.environ.get("YOLO_FAST_CUDA")
WANTS_CUDA = sys.platform == "linux" and CUDA_SETTING != "0"
NVCC_WHEELS = [
    "nvidia-cuda-nvcc",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-nvvm",
]
# Machine code for A100 (which also serves RTX 30 and 40) and H100; the driver compiles the PTX for the rest.
CUDA_TARGETS = "-gencode=arch=compute_75,code=[compute_75,sm_80,sm_90]"
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
X86 = platform.machine() == "x86_64"


def variants() -> list[str]:
    if sys.platform == "win32":  # the kernels use GCC's vector extensions, which MSVC lacks
        return []
    return (list(sources["ISA_FLAGS"]) if X86 else ["baseline"]) + ["cuda"] * WANTS_CUDA


def find_nvcc() -> list[str]:
    """The nvcc on PATH, or else the one in NVIDIA's wheels with the folder of its libraries."""
    if found := shutil.which("nvcc"):
        return [found]
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia.submodule_search_locations or []) if nvidia else []:
        if found := shutil.which("nvcc", path=f"{folder}/cu13/bin"):
            return [found, f"-L{folder}/cu13/lib"]
    raise FileNotFoundError("nvcc is neither on PATH nor installed from NVIDIA's wheels")


class BuildKernels(build_ext):
    """Compiles every file of every module in one pool, and the bindings once for all modules."""

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
            bindings = [pool.submit(self.compile, path, "bindings") for path in sources["binding_sources"]()]
            jobs: dict[str, list[Future[str]]] = {}
            for extension in self.extensions:
                variant = extension.name.split(".")[-2]
                files = sources["kernel_sources"]("cuda" if variant == "cuda" else "cpu")
                jobs[extension.name] = bindings + [pool.submit(self.compile, path, variant) for path in files]
            for extension in self.extensions:
                try:
                    self.link(extension.name, [job.result() for job in jobs[extension.name]])
                except (OSError, subprocess.CalledProcessError) as error:
                    if not extension.optional:
                        raise
                    self.warn(f"{extension.name} was not built, so GPUs will run the Triton kernels: {error}")

    def compile(self, source: Path, variant: str) -> str:
        import pybind11

        output = Path(self.build_temp, variant, source.relative_to(sources["CSRC"])).with_suffix(".o")
        output.parent.mkdir(parents=True, exist_ok=True)
        if variant == "cuda":
            host = "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"
            command = [*find_nvcc(), *sources["NVCC_FLAGS"], CUDA_TARGETS, host, "-x", "cu"]
        else:
            command = [*self.compiler.compiler_cxx, *sources["CXX_FLAGS"], "-fPIC", "-Wall", "-g0"]
            if variant == "bindings":
                command += [
                    "-O2",
                    *(f"-I{folder}" for folder in [pybind11.get_include(), *self.include_dirs]),
                ]
                command += [f'-DYF_SOURCE_HASH="{sources["source_hash"]()}"'] * (source.stem == "stamp")
            else:
                command += ["-O3", *OPENMP, *sources["ISA_FLAGS"][variant]]
        includes = sources["include_flags"]("cuda" if variant == "cuda" else "cpu")
        subprocess.run([*command, *includes, "-c", str(source), "-o", str(output)], check=True)
        return str(output)

    def link(self, name: str, objects: list[str]) -> None:
        output = Path(self.get_ext_fullpath(name))
        output.parent.mkdir(parents=True, exist_ok=True)
        if ".cuda." in name:  # nvcc links cudart statically
            subprocess.run([*find_nvcc(), "-shared", *objects, "-o", str(output)], check=True)
        else:
            self.compiler.link_shared_object(objects, str(output), extra_postargs=OPENMP, target_lang="c++")

    def copy_extensions_to_source(self) -> None:
        # A module that is no longer built would be stale.
        for module in Path("yolo_fast/_native").glob(f"*/{self.get_ext_filename('kernels')}"):
            module.unlink()
        for extension in self.extensions:
            Path(*extension.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
        super().copy_extensions_to_source()


setup(
    packages=sorted({*find_packages(include=["yolo_fast", "yolo_fast.*"]), "yolo_fast.kernels"}),
    package_dir={"yolo_fast": "yolo_fast", "yolo_fast.kernels": "kernels"},
    package_data={"yolo_fast": ["py.typed"]},
    ext_modules=[
        Extension(f"yolo_fast._native.{name}.kernels", [], optional=name == "cuda" and CUDA_SETTING != "1")
        for name in variants()
    ],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[f"{wheel}==13.0.*" for wheel in NVCC_WHEELS if WANTS_CUDA and not shutil.which("nvcc")],
)
