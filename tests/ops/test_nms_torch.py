"""NMS and ``detect`` in a program: as torch ops, on threads, after a fork and without memory."""

import contextlib
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from doc_examples import run_examples
from nms_scenes import batch, rotate, scene

from yolo_fast import YOLOv3, backends, ops
from yolo_fast.samples import make_pred

OPS = torch.ops.yolo_fast
HEAD = YOLOv3(num_classes=3)
OPTIONS = (0.25, 0.45, 20, True, False, [0, 2], None)


class EveryOp(torch.nn.Module):
    def forward(self, boxes, scores, pred):
        best, labels = scores[0].max(1)
        rotated = torch.cat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2], scores[..., :1].detach()], 2)
        return (
            boxes[0, ops.nms(boxes[0], best, 0.5)],
            ops.batched_nms(boxes[0], best, labels, 0.5),
            *ops.multiclass_nms(boxes, scores, max_detections=20, classes=[0, 2]),
            *ops.detect(pred, HEAD, multi_label=True, max_detections=20),
            *ops.detect(pred, HEAD, overlap="diou", diou_size=(3, 4), max_detections=20),
            *ops.multiclass_nms(rotated, scores, overlap="probiou", max_detections=20),
            ops.nms_rotated(rotated[0], best, 0.5, labels),
            *ops.soft_nms(boxes[0], best, score_threshold=0.5),
        )


def inputs(images=2, count=70, side=64):
    return *batch(images, count, 3, seed=count, passing=0.3), make_pred(HEAD, images, (side, side))


def large_inputs():
    """Enough for every op to use threads."""
    return inputs(3, 100_000, 320)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "name", ["nms", "batched_nms", "nms_rotated", "soft_nms", "multiclass_nms", "detect"]
)
def test_opcheck(name):
    boxes, scores, pred = inputs()
    arguments = {
        "nms": (boxes[0], scores[0, :, 0], 0.5),
        "batched_nms": (boxes[0], *scores[0].max(1), 0.5),
        "nms_rotated": (rotate(boxes[0]), scores[0, :, 0], 0.5),
        "soft_nms": (boxes[0], scores[0, :, 0], 0.3, "linear", 0.5, 0.001),
        "multiclass_nms": (boxes.requires_grad_(), scores, *OPTIONS),
        "detect": (pred, HEAD.spec, None, *OPTIONS),
    }
    torch.library.opcheck(getattr(OPS, name), arguments[name])


def test_compiles_whole_and_follows_changing_shapes():
    torch.compiler.reset()
    compiled = torch.compile(EveryOp(), fullgraph=True, backend="aot_eager")
    for arguments in (inputs(), inputs(3, 90, 96), inputs(4, 33, 128)):
        assert_equal(compiled(*arguments), EveryOp()(*arguments))


def test_exports_with_a_dynamic_batch():
    images = {0: torch.export.Dim("images")}
    program = torch.export.export(EveryOp(), inputs(), dynamic_shapes=(images, images, [images] * 3))
    program = program.run_decompositions()
    assert len(set(re.findall(r"ops\.yolo_fast\.(\w+)", program.graph_module.code))) == 6
    assert_equal(program.module()(*inputs(5)), EveryOp()(*inputs(5)))


def test_autocast_and_gradients_change_nothing():
    boxes, scores, pred = inputs()
    expected = EveryOp()(boxes, scores, pred)
    with torch.autocast("cpu", torch.bfloat16):
        found = EveryOp()(boxes, scores.requires_grad_(), [level.requires_grad_() for level in pred])
    assert_equal(found, expected)
    assert not any(result.requires_grad for result in found)


def test_results_do_not_depend_on_threads():
    arguments = large_inputs()
    with threads(1):
        expected = EveryOp()(*arguments)
    for count in (2, 5):
        with threads(count):
            assert_equal(EveryOp()(*arguments), expected)
    with threads(2), ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(lambda _: EveryOp()(*arguments), range(8))), [expected] * 8)


def test_other_threads_run_while_a_kernel_does():
    """No thread is made to give way, so this one sees a call half done only if the kernel lets go."""
    boxes, scores = scene("scattered", 300_000)
    kernels, keep, done = backends.kernels("cpu", boxes.device, "nms"), torch.full((300_000,), -1), []
    written, seen, interval = keep.numpy(), False, sys.getswitchinterval()

    def work():
        for _ in range(5):
            kernels.run("nms", boxes, scores, None, 0.5, keep)
        done.append(True)

    worker = threading.Thread(target=work)
    sys.setswitchinterval(100)
    try:
        worker.start()
        while not done:
            seen |= written[0] != -1
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert seen


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_after_the_parent_used_threads():
    arguments = large_inputs()
    with threads(2):
        expected = EveryOp()(*arguments)
        loader = torch.utils.data.DataLoader(
            [0],
            collate_fn=lambda _: EveryOp()(*arguments),
            num_workers=1,
            multiprocessing_context="fork",
            timeout=60,
        )
        assert_equal(list(loader), [expected])


@contextlib.contextmanager
def memory_for(more):
    resource = pytest.importorskip("resource")
    used = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_raises():
    """The results fit and the kernels' scratch does not. In the second call that happens on two threads."""
    count, arguments = 2**25, large_inputs()
    boxes, scores = torch.zeros(4).expand(2, count, 4), torch.ones(1).expand(2, count, 8)
    with threads(2):
        expected = EveryOp()(*arguments)
        with memory_for(12 * count), pytest.raises(MemoryError):
            ops.nms(boxes[0], scores[0, :, 0], 0.5)
        with memory_for(24 * count), pytest.raises(MemoryError):
            ops.multiclass_nms(boxes, scores, max_detections=count // 4)
        assert_equal(EveryOp()(*arguments), expected)


def test_the_example_of_the_docs():
    assert run_examples("nms.md")["found"].counts.tolist() == [300, 300]
