"""What nvcc made of the CUDA kernels, read from the installed module. It needs no GPU."""

import os
import re
import subprocess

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


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_kernel_spills(dump, ptx, architecture):
    stacks = {
        name: int(stack)
        for section in dump("-res-usage").split("arch = ")
        if section.startswith(architecture)
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", section)
    }
    assert stacks == dict.fromkeys(ptx, 0)


def test_streaming_passes_move_16_bytes_a_thread(ptx):
    (forward,) = (code for name, code in ptx.items() if re.search("Forward.*Background", name))
    (backward,) = (code for name, code in ptx.items() if re.search("Backward.*Background", name))
    assert "ld.global.v4.f32" in forward
    assert "ld.global.v4.f32" in backward
    assert "st.global.v4.f32" in backward
    assert all("st.global.v4.f32" in code for name, code in ptx.items() if "Backward" in name)


def test_results_depend_on_no_approximation_and_no_order_of_blocks(ptx):
    code = "".join(ptx.values())
    assert "div.rn.f32" in code
    assert not re.findall(r"\b(?:div\.full|div\.approx|sqrt\.approx|rcp\.approx)\S*", code)
    assert not re.findall(r"\b(?:atom|red)\.\S*f(?:32|64)", code)


def test_nms_fuses_no_multiplication_with_an_addition(ptx):
    """``detect`` is left out: its exponential is a polynomial that asks for fused steps."""
    kernels = [code for name, code in ptx.items() if "3nms" in name and "HeadSource" not in name]
    assert any("mul.rn.f32" in code for code in kernels)
    assert not any(re.search(r"\b(fma|mad)\.\S*f32|\b(mul|add|sub)\.f32", code) for code in kernels)
