"""The CPU's direct calls give what the usual way gives, and leave to it whatever is wrong or observed."""

import copy
import io
import math
import tracemalloc

import pytest
import torch
from nms_scenes import batch, rotate, scene
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from yolo_fast import YOLOv3, backends, ops
from yolo_fast.samples import make_pred

HEAD = YOLOv3(num_classes=3)
BOXES, SCORES = scene("clustered", 40)
LIST = {"boxes": BOXES, "scores": SCORES, "iou_threshold": 0.5}
GROUPED = LIST | {"idxs": torch.arange(40) % 3}
OPTIONS = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_detections": 7, "overlap": "iou"}
CALLS = {
    "nms": LIST,
    "batched_nms": GROUPED,
    "nms_rotated": GROUPED | {"boxes": rotate(BOXES), "overlap": "iou"},
    "soft_nms": GROUPED | {"method": "linear", "sigma": 0.5, "score_threshold": 0.1},
    "multiclass_nms": OPTIONS | dict(zip(("boxes", "scores"), batch(2, 40, 3, passing=0.3), strict=True)),
    "detect": OPTIONS | {"pred": make_pred(HEAD, 2, (32, 32)), "head": HEAD, "image_size": (32, 32)},
}
every_op = pytest.mark.parametrize("name", CALLS)


class Subclass(torch.Tensor):
    pass


def variants(value):
    """The value, then others of its kind, right and wrong."""
    yield from (value, None)
    if isinstance(value, torch.Tensor):
        types = torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.bool, torch.complex64
        yield from (value.to(other) for other in (*types, "meta"))
        yield from (value[1:], value[:0], value[..., 1:], value[..., :0], value[None], value[0])
        yield from (value.numpy(), value.as_subclass(Subclass), torch.stack([value, value], -1)[..., 1])
        yield torch.complex(value.float(), -value.float()).conj().imag  # its memory holds -value
    elif isinstance(value, list):
        yield from ([first, *value[1:]] for first in variants(value[0]))
    elif isinstance(value, tuple):
        yield from (list(value), (32.0, 32), (64, 32), (32,))
    elif isinstance(value, str):
        yield from ("diou", "probiou", "gaussian", "", 1)
    else:
        yield from (0, 1, 0.0, 1.0, 7.0, -0.5, 25.0, 2**40, math.nan, math.inf, "1", torch.tensor(0.3))


def outcome(name, arguments):
    try:
        return getattr(ops, name)(**arguments)
    except Exception as error:
        return repr(error).partition("0x")[0]


@every_op
@pytest.mark.filterwarnings("ignore:no score can pass", "ignore:yolo_fast runs its slower")
def test_any_argument_gives_the_same_result_or_error(monkeypatch, name):
    outcome(name, CALLS[name])
    for key, usual in CALLS[name].items():
        for value in variants(usual):
            found = outcome(name, CALLS[name] | {key: value})
            with monkeypatch.context() as patch:
                patch.setattr(backends, "direct", {None: None})
                expected = outcome(name, CALLS[name] | {key: value})
            assert type(found) is type(expected), (key, value)
            if isinstance(expected, str):
                assert found == expected
            else:
                torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@every_op
def test_a_usual_call_is_direct_unless_it_is_observed(monkeypatch, name):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    call, seen = getattr(ops, name), []
    expected = call(**CALLS[name])
    for mode in (Functions, Operators):
        with mode():
            call(**CALLS[name])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(**CALLS[name])
    assert seen.count(f"yolo_fast.{name}.default") == 2
    assert f"yolo_fast::{name}" in {event.name for event in profile.events()}
    monkeypatch.delattr(backends, "runs_reference")
    torch.testing.assert_close(call(**CALLS[name]), expected, rtol=0, atol=0)


def test_an_option_that_is_edited_in_place_is_read_again():
    arguments = CALLS["multiclass_nms"] | {"score_threshold": torch.tensor(0.1)}
    assert all(ops.multiclass_nms(**arguments).counts.all() for _ in range(2))
    arguments["score_threshold"].fill_(1.0)
    assert not ops.multiclass_nms(**arguments).counts.any()


@every_op
def test_results_are_ordinary_tensors_and_are_freed(name):
    call = getattr(ops, name)
    expected, found = call(**CALLS[name]), call(**CALLS[name])
    for tensor in found if isinstance(found, tuple) else [found]:
        torch.save(tensor, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(tensor))
        assert tensor.share_memory_().is_shared()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    tracemalloc.start()
    try:
        for _ in range(2000):
            call(**CALLS[name])
        assert tracemalloc.get_traced_memory()[0] < 30_000
    finally:
        tracemalloc.stop()
