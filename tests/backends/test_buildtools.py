"""What an install compiles again, which nvcc it takes, and nvcc against a new glibc."""

import os
import shutil
import sys

import nvcc
import pytest
from object_cache import BuildError, ObjectCache, Recipe

from yolo_fast.backends import sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GCC and shell scripts")


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "a project"
    (root / "include").mkdir(parents=True)
    (root / "include/inner.h").write_text("constexpr int kAnswer = 1;\n")
    (root / "include/outer.h").write_text('#include "inner.h"\n')
    (root / "user.cpp").write_text('#include "outer.h"\nint answer() { return kAnswer; }\n')
    (root / "other.cpp").write_text("int other() { return 2; }\n")
    return root


@pytest.fixture
def build(project, capsys):
    """Gives the names of the sources that it compiled."""

    def build(**changes):
        recipe = Recipe("test", ["g++"], "version 1", [f"-I{project}/include"])._replace(**changes)
        capsys.readouterr()
        for name in ("user.cpp", "other.cpp"):
            assert ObjectCache(project).compile(recipe, project / name).exists()
        return [line.split()[1] for line in capsys.readouterr().out.splitlines()]

    assert build() == ["user.cpp", "other.cpp"]
    return build


def test_only_what_changed_is_compiled_again(project, build):
    (project / "other.cpp").touch()
    assert build() == []
    (project / "include/inner.h").write_text("constexpr int kAnswer = 2;\n")
    assert build() == ["user.cpp"]
    (project / "build/objects/test/other.cpp.o").unlink()
    assert build() == ["other.cpp"]


def test_flags_and_versions_count_but_not_temporary_paths(project, build):
    assert build(command=["g++", "-I/tmp/pip-build-env-1"]) == []
    assert len(build(versions="version 2")) == 2
    assert len(build(versions="version 2", flags=[f"-I{project}/include", "-O1"])) == 2


def test_a_failure_holds_the_compilers_words_and_is_not_kept(project, build):
    (project / "include/inner.h").rename(project / "elsewhere.h")
    for _ in range(2):
        with pytest.raises(BuildError, match=r"inner\.h"):
            build()
    (project / "elsewhere.h").rename(project / "include/inner.h")
    assert build() == ["user.cpp"]


def test_a_precompiled_header_is_used_and_a_damaged_one_is_passed_over(project):
    cache, recipe = ObjectCache(project), Recipe("test", ["g++"], "version 1", [])
    recipe = cache.precompiling(recipe, project / "include/inner.h")
    for name, answer in [("used.cpp", 1), ("parsed.cpp", 2)]:
        (project / "include/inner.h").write_text("constexpr int kAnswer = 2;\n")
        (project / name).write_text(f"static_assert(kAnswer == {answer});\n")
        assert cache.compile(recipe, project / name).exists()
        (project / "build/objects/test/include/inner.h.gch").write_bytes(b"not a precompiled header")


def fake_nvcc(toolkit, release="13.0", codes="sm_75"):
    program = toolkit / "bin/nvcc"
    program.parent.mkdir(parents=True)
    program.write_text(
        f'#!/bin/sh\ncase "$*" in *--version) echo release {release};; *) echo {codes};; esac\n'
    )
    program.chmod(0o755)
    return str(program)


@pytest.mark.parametrize(
    ("driver", "order"), [(0, [0, 1, 2, 3, 4]), (13, [0, 1, 2, 3, 4]), (12, [2, 0, 1, 3, 4])]
)
def test_every_nvcc_is_found_and_those_that_the_driver_runs_come_first(tmp_path, monkeypatch, driver, order):
    toolkits = [tmp_path / name for name in ("home", "first", "second", "default", "site/nvidia/cu13")]
    programs = [fake_nvcc(path, "12.4" if path.name == "second" else "13.0") for path in toolkits]
    monkeypatch.setenv("CUDA_HOME", str(toolkits[0]))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(f"{path}/bin" for path in toolkits[:3]))
    monkeypatch.setattr(nvcc, "DEFAULT_TOOLKIT", str(toolkits[3]))
    monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    assert [command[0] for command in nvcc.find()] == [programs[index] for index in order]


@pytest.mark.parametrize(
    ("machine", "named", "expected"),
    [
        ("x86_64", "", ["sm_75", "sm_80", "sm_90"]),
        ("aarch64", "", ["sm_75", "sm_80", "sm_87", "sm_90"]),
        ("x86_64", "sm_86, sm_90", ["sm_86", "sm_90"]),
    ],
)
def test_targets_are_those_that_nvcc_knows(tmp_path, monkeypatch, machine, named, expected):
    monkeypatch.setattr(nvcc.platform, "machine", lambda: machine)
    monkeypatch.setenv("YOLO_FAST_GPUS", named)
    assert (
        sorted(nvcc.targets([fake_nvcc(tmp_path, "12.4", "sm_70 sm_75 sm_80 sm_86 sm_87 sm_90")])) == expected
    )


# What glibc 2.42 adds to <bits/mathcalls.h>, on top of whichever glibc is installed.
NEW_GLIBC = """
#ifndef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 1
#endif
#include_next <bits/mathcalls.h>
#if __GLIBC_USE (IEC_60559_FUNCS_EXT_C23)
__MATHCALL (rsqrt,, (_Mdouble_ __x));
#endif
"""


def test_nvcc_compiles_against_a_glibc_that_declares_rsqrt(tmp_path, monkeypatch):
    commands = nvcc.find()
    if not commands:
        pytest.skip("needs nvcc")
    monkeypatch.setenv("YOLO_FAST_GPUS", "sm_80")
    (tmp_path / "system/bits").mkdir(parents=True)
    (tmp_path / "system/bits/mathcalls.h").write_text(NEW_GLIBC)
    source = shutil.copy(sources.CSRC / "platform/cuda/device.cu", tmp_path / "device.cu")
    flags = [*sources.NVCC_FLAGS, *sources.include_flags("cuda"), "-isystem", str(tmp_path / "system")]
    recipe = nvcc.recipe(commands[0], flags)
    assert ObjectCache(tmp_path).compile(recipe, source).exists()
    if "release 13.0" in recipe.versions:
        unpatched = [flag for flag in recipe.flags if str(nvcc.GLIBC_PATCH) not in flag]
        with pytest.raises(BuildError, match="exception specification is incompatible"):
            ObjectCache(tmp_path).compile(recipe._replace(flags=unpatched), source)
