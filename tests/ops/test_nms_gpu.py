"""What only a real GPU can show of NMS and ``detect``."""

import pytest
import torch
from loss_cases import no_waiting
from nms_scenes import SCENES, batch, scene

from yolo_fast import YOLOv2, YOLOv8, ops
from yolo_fast.samples import make_pred

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda", "triton")]

SIZE = (160, 224)
HEADS = {"v8": YOLOv8(num_classes=5), "tree": YOLOv2(num_classes=5, tree=(-1, -1, 0, 0, 2))}
OVER_FIXED_SHAPES = pytest.mark.parametrize("name", ["multiclass_nms", *HEADS])


def inputs(name, device, seed=0):
    if name in HEADS:
        return [(level + seed).to(device) for level in make_pred(HEADS[name], 2, SIZE)]
    return [tensor.to(device) for tensor in batch(2, 3000, 5, seed)]


def call(name, tensors, backend):
    options = {"multi_label": True, "score_threshold": 0.1, "classes": [0, 2, 3], "backend": backend}
    if name in HEADS:
        return tuple(ops.detect(tensors, HEADS[name], image_size=SIZE, **options))
    boxes, scores = tensors
    if name == "batched_nms":
        return ops.batched_nms(boxes[0], *scores[0].max(1), 0.5, backend=backend)
    return tuple(ops.multiclass_nms(boxes, scores, **options))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@OVER_FIXED_SHAPES
def test_no_waiting(name, backend, device):
    tensors = inputs(name, device)
    expected = call(name, tensors, backend)  # compiles and loads the kernels
    with no_waiting():
        found = call(name, tensors, backend)
    assert_equal(found, expected)


@OVER_FIXED_SHAPES
def test_graph_replays_on_new_values(name, backend, device):
    tensors, graph = inputs(name, device), torch.cuda.CUDAGraph()
    call(name, tensors, backend)
    with torch.cuda.graph(graph):
        found = call(name, tensors, backend)
    for seed in (1, 2):
        for tensor, values in zip(tensors, inputs(name, device, seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert found[-1].min() > 0
        assert_equal(found, call(name, tensors, backend))


@pytest.mark.parametrize("name", ["batched_nms", "multiclass_nms", "v8"])
def test_runs_on_the_current_stream(name, backend, device):
    values = inputs(name, device)
    expected, tensors = call(name, values, backend), [torch.zeros_like(tensor) for tensor in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would overtake the copies
        tensors = [tensor.copy_(value) for tensor, value in zip(tensors, values, strict=True)]
        assert_equal(call(name, tensors, backend), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["batched_nms", "multiclass_nms", *HEADS])
def test_tensors_on_another_gpu_than_the_current(name, backend):
    with torch.cuda.device(0):
        found = call(name, inputs(name, "cuda:1"), backend)
        assert torch.cuda.current_device() == 0
        assert found[0].device == torch.device("cuda:1")
        assert_equal(found, call(name, inputs(name, "cuda:0"), backend))


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.large
def test_more_tiles_than_can_run_at_once_agree_with_the_cpu(name, backend, device):
    """Blocks wait for each other here, which no emulator shows."""
    boxes, scores = scene(name, 300_000)
    expected = ops.nms(boxes, scores, 0.5)
    for _ in range(3):
        assert_equal(ops.nms(boxes.to(device), scores.to(device), 0.5, backend=backend), expected)


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.large
@pytest.mark.backends("cuda")
def test_soft_nms_on_more_warps_than_can_run_at_once_agrees_with_the_cpu(name, backend, device):
    boxes, scores = scene(name, 140_000)
    expected = ops.soft_nms(boxes, scores)
    for _ in range(3):
        assert_equal(ops.soft_nms(boxes.to(device), scores.to(device), backend=backend), expected)


@pytest.mark.large
def test_a_full_batch_agrees_with_the_cpu(backend, device):
    boxes, scores = batch(32, 8400, 80, passing=0.001)
    options = {"score_threshold": 0.001, "iou_threshold": 0.7, "multi_label": True}
    expected, tensors = ops.multiclass_nms(boxes, scores, **options), (boxes.to(device), scores.to(device))
    for _ in range(10):
        assert_equal(ops.multiclass_nms(*tensors, **options, backend=backend), expected)


@pytest.mark.large
@pytest.mark.backends("cuda")
def test_a_batch_of_many_scores_goes_in_parts(backend, device):
    """The keys of two images nearly fill the scratch memory."""
    boxes, scores = torch.zeros(5, 4096, 4), torch.zeros(5, 4096, 4000, dtype=torch.float16)
    scores[range(5), range(10, 15), range(20, 25)] = 1
    tensors = boxes.to(device), scores.to(device)
    torch.cuda.reset_peak_memory_stats()
    found = ops.multiclass_nms(*tensors, multi_label=True, max_detections=2, backend=backend)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 260 * 2**20
    assert found.labels.tolist() == [[label, -1] for label in range(20, 25)]
