"""Builds the native modules: one for each CPU instruction set, and one for CUDA. None links torch.

docs/architecture.md lists the environment variables that change the build.
"""

import os
import platform
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "buildtools"))

import nvcc  # noqa: E402
from object_cache import BuildError, ObjectCache, Recipe, run  # noqa: E402

sources = runpy.run_path(str(ROOT / "yolo_fast/backends/sources.py"))
cache = ObjectCache(ROOT)

CUDA_SETTING = os.environ.get("YOLO_FAST_CUDA")
WANTS_CUDA = sys.platform == "linux" and CUDA_SETTING != "0"
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
X86 = platform.machine() == "x86_64"
MODULES = Path("yolo_fast/_native")

Objects = list[Future[Path]]


def variants() -> list[str]:
    if sys.platform == "win32":  # the kernels use GCC's vector extensions, which MSVC lacks
        return []
    return (list(sources["ISA_FLAGS"]) if X86 else ["baseline"]) + ["cuda"] * WANTS_CUDA


def usable_nvccs(errors: list[str]) -> Iterator[Recipe]:
    """Each nvcc that compiles the smallest CUDA source. What the others said is added to ``errors``."""
    for command in nvcc.find():
        try:
            recipe = nvcc.recipe(command, [*sources["NVCC_FLAGS"], *sources["include_flags"]("cuda")])
            cache.compile(recipe, sources["CSRC"] / "platform/cuda/device.cu")
        except BuildError as error:
            errors.append(str(error))
        else:
            yield recipe


class BuildKernels(build_ext):
    """Compiles every file of every module in one pool, and the bindings once for all modules."""

    def build_extensions(self) -> None:
        shutil.rmtree(self.build_lib / MODULES, ignore_errors=True)  # an earlier build's would be stale
        self.pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1))
        try:
            self.build_modules()
        finally:
            self.pool.shutdown(cancel_futures=True)

    def build_modules(self) -> None:
        bindings = self.compile_bindings()
        on_cpu = {}
        for variant in variants():
            if variant != "cuda":
                recipe = self.cxx_recipe(variant, ["-O3", *OPENMP, *sources["ISA_FLAGS"][variant]])
                recipe = cache.precompiling(recipe, sources["STANDARD_HEADERS"])
                on_cpu[variant] = self.compile(recipe, sources["kernel_sources"]("cpu"))
        if WANTS_CUDA:
            self.build_cuda(bindings)
        elif CUDA_SETTING == "0":
            self.output("cuda").with_name(sources["BUILD_LOG"]).write_text("YOLO_FAST_CUDA=0 was set.")
        for variant, objects in on_cpu.items():
            paths = [str(job.result()) for job in bindings + objects]
            self.compiler.link_shared_object(
                paths, str(self.output(variant)), extra_postargs=OPENMP, target_lang="c++"
            )

    def build_cuda(self, bindings: Objects) -> None:
        """Try each nvcc in turn. If all fail, their errors take the module's place, for `yolo-fast check`."""
        errors: list[str] = []
        for recipe in usable_nvccs(errors):
            objects = self.compile(recipe, sources["kernel_sources"]("cuda"))
            try:
                paths = [job.result() for job in bindings + objects]
                run([*recipe.command, "-shared", *paths, "-o", self.output("cuda")])  # with a static cudart
                return
            except BuildError as error:
                errors.append(str(error))
                wait([job for job in objects if not job.cancel()])
        log = "\n\n".join(errors) or "There is no nvcc in CUDA_HOME, on PATH, in /usr/local/cuda or from pip."
        if CUDA_SETTING == "1":
            raise BuildError(log)
        self.warn(f"the CUDA module was not built, so GPUs will run the Triton kernels:\n{log}")
        self.output("cuda").with_name(sources["BUILD_LOG"]).write_text(log, encoding="utf-8")

    def compile_bindings(self) -> Objects:
        import pybind11

        recipe = self.cxx_recipe("bindings", ["-O2"])
        recipe = recipe._replace(
            command=[
                *recipe.command,
                *(f"-I{path}" for path in [pybind11.get_include(), *self.include_dirs]),
            ],
            versions=f"{recipe.versions} {pybind11.__version__} {sysconfig.get_config_var('EXT_SUFFIX')}",
        )
        stamp = recipe._replace(flags=[*recipe.flags, f'-DYF_SOURCE_HASH="{sources["source_hash"]()}"'])
        return [
            self.pool.submit(cache.compile, stamp if path.stem == "stamp" else recipe, path)
            for path in sources["binding_sources"]()
        ]

    def cxx_recipe(self, name: str, flags: list[str]) -> Recipe:
        command = self.compiler.compiler_cxx
        flags = [*sources["CXX_FLAGS"], "-fPIC", "-Wall", "-g0", *flags, *sources["include_flags"]("cpu")]
        return Recipe(name, command, f"{command} {run([*command, '--version'])}", flags)

    def compile(self, recipe: Recipe, files: list[Path]) -> Objects:
        return [self.pool.submit(cache.compile, recipe, path) for path in files]

    def output(self, variant: str) -> Path:
        path = Path(self.get_ext_fullpath(f"yolo_fast._native.{variant}.kernels"))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def copy_extensions_to_source(self) -> None:
        # A module that is no longer built would be stale. Those for other Pythons stay.
        for name in (self.get_ext_filename("kernels"), sources["BUILD_LOG"]):
            for stale in MODULES.glob(f"*/{name}"):
                stale.unlink()
        if variants():
            shutil.copytree(self.build_lib / MODULES, MODULES, dirs_exist_ok=True)


setup(
    packages=sorted({*find_packages(include=["yolo_fast", "yolo_fast.*"]), "yolo_fast.kernels"}),
    package_dir={"yolo_fast": "yolo_fast", "yolo_fast.kernels": "kernels"},
    package_data={"yolo_fast": ["py.typed"]},
    ext_modules=[
        Extension(f"yolo_fast._native.{name}.kernels", [], optional=name == "cuda") for name in variants()
    ],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=nvcc.WHEELS if WANTS_CUDA and not next(usable_nvccs([]), None) else [],
)
