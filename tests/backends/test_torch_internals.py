"""The ops in a profile, and the public ways that stand in for torch's private names."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from yolo_fast import ops, torch_internals
from yolo_fast.samples import make_rows

PRIVATE_TESTS = [
    "_C._len_torch_dispatch_stack",
    "_C._is_torch_function_mode_enabled",
    "_C._are_functorch_transforms_active",
    "_C._is_tracing",
    "autograd.profiler._is_profiler_enabled",
]


def without(monkeypatch, *names):
    """The file as it loads under a torch that lacks these names."""
    with monkeypatch.context() as patch:
        for name in names:
            patch.delattr(f"torch.{name}", raising=False)
        return SimpleNamespace(**runpy.run_path(torch_internals.__file__))


def call_every_op(backend=None):
    pred = torch.rand(2, 7, 7, 30, generator=torch.Generator().manual_seed(0), requires_grad=True)
    rows, (boxes, scores) = make_rows(2, 3, 20), ops.decode(pred.detach())
    loss = ops.yolo_loss(pred, rows, backend=backend)
    return [
        loss,
        torch.autograd.grad(loss, pred),
        ops.encode_targets(rows, batch_size=2, backend=backend),
        ops.detect(pred, backend=backend),
        ops.multiclass_nms(boxes, scores, backend=backend),
        ops.nms(boxes[0], scores[0, :, 0], 0.5, backend=backend),
        ops.batched_nms(boxes[0], scores[0, :, 0], scores[0].argmax(1), 0.5, backend=backend),
    ]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_every_op_shows_in_a_profile(name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_every_op(name)
    expected = ["yolo_loss", "encode_targets", "detect", "multiclass_nms", "nms", "batched_nms"]
    expected += ["yolo_loss_backward"] * (name == "cpu")
    assert {event.name for event in profile.events()} >= {f"yolo_fast::{op}" for op in expected}
    assert torch_internals.is_plain([torch.ones(1)])


@pytest.mark.parametrize("name", PRIVATE_TESTS)
def test_without_a_private_test_no_call_is_plain(monkeypatch, name):
    assert torch_internals.is_plain([torch.ones(1)])
    assert not without(monkeypatch, name).is_plain([torch.ones(1)])


def test_without_the_profilers_flag_a_profiler_is_assumed(monkeypatch):
    assert not torch_internals.may_be_profiled()
    assert without(monkeypatch, PRIVATE_TESTS[-1]).may_be_profiled()


def test_the_registered_ops_give_the_same_results(monkeypatch):
    expected = call_every_op()
    monkeypatch.setattr(torch_internals, "_sees_interception", False)
    torch.testing.assert_close(call_every_op(), expected, rtol=0, atol=0)


def test_without_the_raw_stream_the_public_one_is_read(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=70 + index))
    public = without(monkeypatch, "_C._cuda_getCurrentRawStream", "_C._cuda_getDevice")
    assert public.current_stream(1) == 71
    assert public.current_device is torch.cuda.current_device
