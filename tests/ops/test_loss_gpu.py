"""What only a real GPU can show of the loss and the encoding."""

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

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda", "triton")]


def step(pred, targets, head, backend, seen=None):
    loss, terms = ops.yolo_loss(
        pred, targets, head, image_size=SIZE, seen=seen, return_terms=True, backend=backend
    )
    return Result(loss.detach(), terms, list(torch.autograd.grad(loss, pred)))


def on_cpu(result):
    terms = {name: term.cpu() for name, term in result.terms.items()}
    return Result(result.loss.cpu(), terms, [grad.cpu() for grad in result.grads])


@over_heads(*MAIN, "v2-tree", "v8-weights")
def test_no_waiting_with_targets_on_either_side(head, backend, device):
    pred, rows = [tensor.to(device).requires_grad_() for tensor in random_pred(head)], random_rows(head)
    for targets in (rows, rows.pin_memory(), rows.to(device)):
        step(pred, targets, head, backend, seen=0)  # compiles and loads the kernels
        with no_waiting():
            result = step(pred, targets, head, backend, seen=0)
        assert_close(on_cpu(result), exact(pred, rows, head, seen=0))


@over_heads(*MAIN, "v2-tree", "v8-weights")
def test_graph_replays_on_new_values(head, backend, device):
    pred = [tensor.to(device).requires_grad_() for tensor in random_pred(head)]
    rows, seen = torch.full((40, 6), -1.0, device=device), torch.tensor(0, device=device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(pred, rows, head, backend, seen)
    with torch.cuda.graph(graph, stream=stream):
        result = step(pred, rows, head, backend, seen)

    for seed, count in enumerate([40, 0, 12]):
        with torch.no_grad():
            for tensor, values in zip(pred, random_pred(head, seed=seed), strict=True):
                tensor.copy_(values)
        rows.fill_(-1)[:count] = random_rows(head, count, seed=seed)
        seen.fill_(10000 * seed)
        graph.replay()
        assert_equal(on_cpu(result), run(pred, rows, head, backend, device, seen=seen))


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
        *(pytest.param(head, marks=pytest.mark.native_only) for head in (YOLOv5(), YOLOv8(), YOLOX())),
    ],
    ids=lambda head: head.kind,
)
@pytest.mark.large
def test_full_size_agrees_with_the_cpu_and_with_itself(head, backend, device):
    """Many blocks run side by side, which is where a race would show."""
    size = (416, 416)
    pred, rows = random_pred(head, 8, size), random_rows(head, 1200, 8)
    first = run(pred, rows, head, backend, device, image_size=size)
    assert_close(first, run(pred, rows, head, "cpu", "cpu", image_size=size), 1e-4)
    pred = [tensor.to(device) for tensor in pred]
    for _ in range(10):
        assert_equal(run(pred, rows, head, backend, device, image_size=size), first)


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
