"""What nvcc made of the CUDA kernels, read from the installed module. It needs no GPU."""

import collections
import os
import re
import subprocess

import nvcc
import pytest

from yolo_fast.backends import Unavailable, native


@pytest.fixture(scope="module")
def dump():
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    try:
        module = native.load("cuda")
    except Unavailable as cause:
        if os.environ.get("YOLO_FAST_CUDA") == "1":
            raise
        pytest.skip(str(cause))
    return lambda option: subprocess.check_output([cuobjdump, option, module.__file__], text=True)


@pytest.fixture(scope="module")
def ptx(dump):
    """Each kernel's code, by its mangled name."""
    return dict(kernel.split("(", 1) for kernel in dump("-ptx").split(".entry ")[1:])


@pytest.fixture(scope="module")
def stacks(dump):
    """For each GPU that has machine code, each kernel's bytes of stack. Spilled registers show there."""
    found = collections.defaultdict(dict)
    for section in dump("-res-usage").split("arch = ")[1:]:
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", section):
            found[section.split()[0]][name] = int(stack)
    return found


def test_every_target_has_machine_code(stacks):
    if os.environ.get("YOLO_FAST_CUDA") != "1" or not nvcc.find():
        pytest.skip("needs the settings of the install: YOLO_FAST_CUDA=1, and its nvcc")
    assert set(stacks) == set(nvcc.targets(nvcc.find()[0]))


def test_no_kernel_spills_on_any_target(stacks, ptx):
    assert stacks
    assert all(kernels.keys() == ptx.keys() for kernels in stacks.values())
    assert [(gpu, name) for gpu, kernels in stacks.items() for name, stack in kernels.items() if stack] == []


def test_streaming_passes_move_16_bytes_a_thread(ptx):
    def kernels(pattern):
        found = [code for name, code in ptx.items() if re.search(pattern, name)]
        assert found, pattern
        return found

    assert all(re.search(r"ld\.global\.v4\.[fu]32", code) for code in kernels("ward.*Background"))
    clearing = ["Background", "Foreground", "V1Terms", "DarknetTerms", "ChainsAndNegatives", "YoloxTerms"]
    assert all("st.global.v4.f32" in code for body in clearing for code in kernels(f"Backward.*{body}"))


def test_results_depend_on_no_approximation_and_no_order_of_blocks(ptx):
    code = "".join(ptx.values())
    assert "div.rn.f32" in code
    assert not re.findall(r"\b(?:div\.full|div\.approx|sqrt\.approx|rcp\.approx)\S*", code)
    assert not re.findall(r"\b(?:atom|red)\.\S*f(?:32|64)", code)


def test_nms_fuses_no_multiplication_with_an_addition(ptx):
    """Kernels with an exponential are left out: it is a polynomial that asks for fused steps."""
    has_exponential = "HeadSource|DiouRule|ProbIouRule|decay_scores"
    kernels = [code for name, code in ptx.items() if "3nms" in name and not re.search(has_exponential, name)]
    assert any("mul.rn.f32" in code for code in kernels)
    assert not any(re.search(r"\b(fma|mad)\.\S*f32|\b(mul|add|sub)\.f32", code) for code in kernels)
