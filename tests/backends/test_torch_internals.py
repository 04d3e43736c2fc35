"""The ops in a profile, and the public ways that stand in for torch's private names."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from yolo_fast import backends, ops, sample_calls, torch_internals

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


def call_every_op(backend):
    one_for_each_op = {job.op: job for job in sample_calls.jobs()}
    return [sample_calls.run(job, backend, torch.device("cpu")) for job in one_for_each_op.values()]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_every_op_shows_in_a_profile(name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_every_op(name)
        ops.decode(torch.rand(1, 7, 7, 30))
        ops.pack_targets([torch.ones(1, 4)], [torch.zeros(1)], (8, 8))
    expected = [*sample_calls.OPS, "decode", "pack_targets", *["yolo_loss_backward"] * (name == "cpu")]
    assert {event.name for event in profile.events()} >= {f"yolo_fast::{op}" for op in expected}
    assert torch_internals.is_plain([torch.ones(1)])


@pytest.mark.parametrize("name", PRIVATE_TESTS)
def test_without_a_private_test_no_call_is_plain(monkeypatch, name):
    assert torch_internals.is_plain([torch.ones(1)])
    assert not without(monkeypatch, name).is_plain([torch.ones(1)])
    assert without(monkeypatch, name).interception_tests() is None


def test_without_the_profilers_flag_a_profiler_is_assumed(monkeypatch):
    assert not torch_internals.may_be_profiled()
    assert without(monkeypatch, PRIVATE_TESTS[-1]).may_be_profiled()


def test_the_registered_ops_give_the_same_results(monkeypatch):
    expected = call_every_op("cpu")
    monkeypatch.setattr(torch_internals, "_sees_interception", False)
    monkeypatch.setattr(backends, "direct", {})
    torch.testing.assert_close(call_every_op("cpu"), expected, rtol=0, atol=0)


def test_without_the_raw_stream_the_public_one_is_read(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=70 + index))
    public = without(monkeypatch, "_C._cuda_getCurrentRawStream", "_C._cuda_getDevice")
    assert public.current_stream(1) == 71
    assert public.current_device is torch.cuda.current_device
