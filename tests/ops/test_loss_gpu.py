"""What only a real GPU can show of the loss and the encoding."""

import math

import fuzz_loss
import pytest
import torch
from loss_cases import (
    MAIN,
    SIZE,
    Result,
    assert_close,
    assert_equal,
    check,
    exact,
    no_waiting,
    over_heads,
    random_pred,
    random_rows,
    run,
)
from task_cases import POSE_AND_OBB, over_tasks, task_case, tolerance

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, YOLOv8OBB, YOLOv8Pose, ops

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda", "triton")]


def step(pred, targets, head, backend, seen=None, **extras):
    loss, terms = ops.yolo_loss(
        pred, targets, head, image_size=SIZE, seen=seen, return_terms=True, backend=backend, **extras
    )
    return Result(loss.detach(), terms, list(torch.autograd.grad(loss, pred)))


def on_cpu(result):
    terms = {name: term.cpu() for name, term in result.terms.items()}
    return Result(result.loss.cpu(), terms, [grad.cpu() for grad in result.grads])


@over_tasks(*MAIN, *POSE_AND_OBB, "v2-tree", "v8-weights")
def test_no_waiting_with_targets_on_either_side(head, backend, device):
    pred, rows, extras = task_case(head)
    pred = [tensor.to(device).requires_grad_() for tensor in pred]
    for move in (torch.clone, torch.Tensor.pin_memory, lambda tensor: tensor.to(device)):
        targets, moved = move(rows), {name: move(tensor) for name, tensor in extras.items()}
        step(pred, targets, head, backend, seen=0, **moved)  # compiles and loads the kernels
        with no_waiting():
            result = step(pred, targets, head, backend, seen=0, **moved)
        assert_close(on_cpu(result), exact(pred, rows, head, seen=0, **extras))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@over_tasks(*POSE_AND_OBB)
def test_a_bad_keypoint_or_angle_gives_nan_without_a_wait(head, value, backend, device):
    pred, rows, extras = task_case(head)
    if extras:
        extras["keypoints"][6, -1] = torch.tensor([0.5, value, 1])
    else:
        rows[6, 6] = value
    pred, rows = [tensor.to(device).requires_grad_() for tensor in pred], rows.to(device)
    extras = {name: tensor.to(device) for name, tensor in extras.items()}
    step(pred, rows, head, backend, **extras)
    with no_waiting():
        result = step(pred, rows, head, backend, **extras)
        _, weights = ops.assign(pred, rows, head, image_size=SIZE, backend=backend, **extras)
    assert result.loss.isnan()
    assert result.grads[1].isnan().all()
    assert weights.isnan().all()


@over_tasks(*MAIN, *POSE_AND_OBB, "v2-tree", "v8-weights")
def test_graph_replays_on_new_values(head, backend, device):
    pred, rows, extras = task_case(head, 40)
    pred = [tensor.to(device).requires_grad_() for tensor in pred]
    rows, seen = rows.fill_(-1).to(device), torch.tensor(0, device=device)
    extras = {name: tensor.to(device) for name, tensor in extras.items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(pred, rows, head, backend, seen, **extras)
    with torch.cuda.graph(graph, stream=stream):
        result = step(pred, rows, head, backend, seen, **extras)

    for seed, count in enumerate([40, 0, 12]):
        new_pred, new_rows, new_extras = task_case(head, count, seed=seed)
        with torch.no_grad():
            for tensor, values in zip(pred, new_pred, strict=True):
                tensor.copy_(values)
        rows.fill_(-1)[:count] = new_rows
        for name, values in new_extras.items():
            extras[name][:count] = values
        seen.fill_(10000 * seed)
        graph.replay()
        assert_equal(on_cpu(result), run(pred, rows, head, backend, device, seen=seen, **extras))


@over_heads("v1", "v2", "v3")
def test_graph_replays_encoding_and_its_loss(head, backend, device):
    pred, rows = [tensor.to(device) for tensor in random_pred(head)], random_rows(head).to(device)

    def loss():
        encoded = ops.encode_targets(rows, head, batch_size=2, image_size=SIZE, backend=backend)
        return ops.yolo_loss(pred, encoded, head, backend=backend)

    before, graph = loss(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = loss()
    rows.copy_(random_rows(head, seed=1))
    graph.replay()
    assert replayed == loss() != before


@over_heads(*MAIN)
def test_runs_on_the_current_stream(head, backend, device):
    values, rows = [tensor.to(device) for tensor in random_pred(head)], random_rows(head).to(device)
    expected, pred = run(values, rows, head, backend, device), [torch.zeros_like(tensor) for tensor in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would overtake the copies
        pred = [tensor.copy_(value).requires_grad_() for tensor, value in zip(pred, values, strict=True)]
        assert_equal(on_cpu(step(pred, rows, head, backend)), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@over_heads(*MAIN)
def test_tensors_on_another_gpu_than_the_current(head, backend):
    with torch.cuda.device(0):
        check(random_pred(head), random_rows(head), head, backend, torch.device("cuda", 1))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "head",
    [
        YOLOv1(),
        YOLOv2(),
        YOLOv3(),
        *(
            pytest.param(head, marks=pytest.mark.native_only)
            for head in (YOLOv5(), YOLOv8(), YOLOX(), YOLOv8Pose.yolo26(num_classes=1), YOLOv8OBB(15))
        ),
    ],
    ids=lambda head: head.kind,
)
@pytest.mark.large
def test_full_size_agrees_with_the_cpu_and_with_itself(head, backend, device):
    """Many blocks run side by side, which is where a race would show."""
    size = (416, 416)
    pred, rows, extras = task_case(head, 1200, 8, size)
    first = run(pred, rows, head, backend, device, image_size=size, **extras)
    assert_close(first, run(pred, rows, head, "cpu", "cpu", image_size=size, **extras), tolerance(head))
    pred = [tensor.to(device) for tensor in pred]
    for _ in range(10):
        assert_equal(run(pred, rows, head, backend, device, image_size=size, **extras), first)


def test_random_calls(backend):
    """After an illegal access every later call fails. Triton compiles anew for each head."""
    fuzz_loss.run(backend, 0, 200 if backend == "cuda" else 6)
    torch.cuda.synchronize()


@over_heads("v1", "v2")
@pytest.mark.large
def test_offsets_past_two_to_the_31(head, backend, device):
    if torch.cuda.mem_get_info(device)[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    values, rows = random_pred(head, 3)[0].to(device, torch.float16), random_rows(head, batch=3)
    pred = values.new_empty_strided(values.shape, (2**30 + 8, *values.stride()[1:])).copy_(values)
    assert_close(run(pred, rows, head, backend, device), run(values, rows, head, backend, device), 1e-3)
