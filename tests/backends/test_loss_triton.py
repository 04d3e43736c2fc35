"""The Triton kernels of the loss and the encoding, compiled for real GPUs."""

import pytest
import torch
import triton_compile
from loss_cases import encode, random_pred, random_rows, run

from yolo_fast import YOLOv1, YOLOv2, YOLOv3

pytest.importorskip("triton")


def launch_every_kernel():
    """Every branch that is settled at compile time, on both sides. A size of 1 is such a constant too."""
    cases = [
        (YOLOv1(), False, torch.float32, (416, 416)),
        (YOLOv1.darknet(grid_size=1, boxes_per_cell=1, num_classes=2), True, torch.bfloat16, (416, 416)),
        (YOLOv2(), True, torch.float16, (416, 416)),
        (YOLOv3(truth_threshold=0.9), False, torch.bfloat16, (32, 32)),
    ]
    for head, encoded, dtype, size in cases:
        pred, rows = [level.to(dtype) for level in random_pred(head, 1, size)], random_rows(head, batch=1)
        targets = encode(rows.double(), head, "triton", "cpu", 1, size) if encoded else rows
        run(pred, targets, head, "triton", "cpu", image_size=size, seen=0)


@pytest.fixture(scope="module")
def kernels():
    return triton_compile.compile_launches(launch_every_kernel)


def test_every_kernel_compiles_without_spills(kernels):
    names = {"_list_rows", "_list_encoded", "_add_up"}
    names |= {f"_{family}_{job}" for family in ("v1", "darknet") for job in ("loss", "encode")}
    expected = {(name, capability) for name in names for capability in triton_compile.CAPABILITIES}
    assert {(kernel.name, kernel.capability) for kernel in kernels} == expected
    assert [kernel[:4] for kernel in kernels if kernel.stack] == []


def test_rows_round_as_on_the_cpu(kernels):
    """This kernel picks cells and anchors, and has no elementary function that may fuse its own steps."""
    for kernel in kernels:
        if kernel.name == "_list_rows":
            assert "fma." not in kernel.ptx
            assert "div.full" not in kernel.ptx


def test_no_sum_depends_on_the_order_of_programs(kernels):
    atomics = [
        line
        for kernel in kernels
        for line in kernel.ptx.splitlines()
        if "atom." in line or "red.global" in line
    ]
    assert atomics
    assert not any(".f32" in line for line in atomics)
