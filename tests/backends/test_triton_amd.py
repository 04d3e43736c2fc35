"""The Triton kernels, compiled for AMD's GPUs."""

import os

import pytest
import torch
import triton_compile

from yolo_fast import YOLOv1, YOLOv3, backends, sample_calls
from yolo_fast.backends import Job

triton = pytest.importorskip("triton")

JOBS = [Job(op, head) for op in ("yolo_loss", "encode_targets") for head in (YOLOv1(), YOLOv3())]
JOBS += [Job("multiclass_nms"), Job("batched_nms")]


def launch_the_first_calls():
    for job in JOBS:
        sample_calls.run(job, "triton", torch.device("cpu"))


def test_every_op_compiles():
    kernels = triton_compile.compile_launches(launch_the_first_calls, triton_compile.AMD_GPUS)
    with_exchange = {
        (name, gpu) for name in ("_list_rows", "_suppress_tiles") for gpu in triton_compile.AMD_GPUS
    }
    assert {
        (kernel.name, kernel.capability) for kernel in kernels if "atomic_swap" in kernel.ptx
    } == with_exchange


def test_buffer_atomics_are_off_only_around_our_launches(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    kernels, before = backends.load("triton", torch.device("cuda", 0)), dict(os.environ)
    kernels.index = -1
    monkeypatch.setattr(kernels.launchers, "nms", lambda: triton.knobs.amd.use_buffer_atomics)
    assert kernels.run("nms") is False
    assert triton.knobs.amd.use_buffer_atomics
    assert os.environ == before
