"""The Triton NMS kernels, compiled for real GPUs."""

import re

import pytest
import torch
import triton_compile

from yolo_fast import ops

pytest.importorskip("triton")


def launch_every_kernel():
    """Every branch that is settled at compile time, on both sides. A size of 1 is such a constant too."""
    ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5, backend="triton")
    boxes, scores = torch.zeros(4, 640).half().T, torch.zeros(640).bfloat16()
    ops.batched_nms(boxes, scores, torch.arange(640), 0.5, backend="triton")
    ops.multiclass_nms(torch.zeros(2, 640, 4), torch.zeros(2, 640, 80), backend="triton")
    planes = torch.zeros(2, 80, 640).half().mT
    ops.multiclass_nms(torch.zeros(2, 640, 4), planes, multi_label=True, classes=[1], backend="triton")
    one = torch.zeros(1, 1, 5).bfloat16()
    ops.multiclass_nms(one[..., :4], one[..., 4:], max_detections=1, classes=[0], backend="triton")


@pytest.fixture(scope="module")
def kernels():
    return triton_compile.compile_launches(launch_every_kernel)


def test_every_kernel_compiles_without_spills(kernels):
    names = ["_list_keys", "_suppress_tiles", "_filter", "_suppress_image"]
    expected = {(name, capability) for name in names for capability in triton_compile.CAPABILITIES}
    assert {(kernel.name, kernel.capability) for kernel in kernels} == expected
    assert [kernel[:4] for kernel in kernels if kernel.stack] == []


def test_ious_round_as_on_the_cpu(kernels):
    """The interpreter would hide both a fused multiply-add and an approximate division."""
    for kernel in kernels:
        assert not re.search(r"\b(fma|mad)\.\S*f32|\bdiv\.(full|approx)|\b(mul|add|sub)\.f32", kernel.ptx)
        assert ("div.rn.f32" in kernel.ptx) == kernel.name.startswith("_suppress")


def test_the_filter_reads_16_bytes_a_thread(kernels):
    wide = [kernel for kernel in kernels if kernel.name == "_filter" and "ld.global.v4.b32" in kernel.ptx]
    assert len(wide) == 2 * len(triton_compile.CAPABILITIES)  # rows of float32, and planes of float16
