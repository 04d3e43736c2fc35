"""What only a real GPU can show of the mask kernels."""

import fuzz_masks
import pytest
import torch
from loss_cases import SIZE, assert_close, assert_equal, no_waiting, run
from task_cases import as_map, mask_case, over_tasks, task_case

from yolo_fast import Detections, YOLOv8Seg, ops

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]


def step(pred, rows, head, backend, **extras):
    loss = ops.yolo_loss(pred, rows, head, image_size=SIZE, backend=backend, **extras)
    return [loss.detach(), *torch.autograd.grad(loss, pred)]


@over_tasks("seg", "seg26")
def test_no_waiting_with_targets_on_either_side(head, backend, device):
    pred, rows, extras = task_case(head)
    pred, results = [tensor.to(device).requires_grad_() for tensor in pred], []
    for side in (device, "cpu"):
        targets, masks = rows.to(side), extras["masks"].to(side)
        step(pred, targets, head, backend, masks=masks)
        with no_waiting():
            results.append(step(pred, targets, head, backend, masks=masks))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@over_tasks("seg", "seg26")
def test_graph_replays_on_new_objects(head, backend, device):
    pred = [tensor.to(device).requires_grad_() for tensor in task_case(head)[0]]
    rows, painted = torch.full((20, 6), -1.0, device=device), torch.zeros(2, 32, 48, device=device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(pred, rows, head, backend, mask_map=painted)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(pred, rows, head, backend, mask_map=painted)
    for count in (20, 0, 3):
        _, new_rows, extras = task_case(head, count, size=(128, 192), seed=count)
        rows.fill_(-1)[:count] = new_rows
        painted.copy_(as_map(new_rows, extras["masks"], 2)[0])
        graph.replay()
        torch.testing.assert_close(
            replayed, step(pred, rows, head, backend, mask_map=painted), rtol=0, atol=0
        )


def test_a_point_that_pred_lacks_has_an_empty_mask_without_a_wait(backend, device):
    pred, found, head = mask_case((32, 16, 24), SIZE)
    found.indices[0, 0] = 10**12
    pred, found = [x.to(device) for x in pred], Detections(*(x.to(device) for x in found))
    with no_waiting():
        masks = ops.masks(pred, found, head, image_size=SIZE, backend=backend)
        iou = ops.mask_iou(masks[:, 0], masks[:, 0], backend=backend)
    assert iou.tolist() == [[0, 0], [0, 1]]


@pytest.mark.large
@pytest.mark.parametrize("head", [YOLOv8Seg(), YOLOv8Seg.yolo26()], ids=["seg", "seg26"])
def test_full_size_agrees_with_the_cpu_and_with_itself(head, backend, device):
    """Many blocks run side by side, which is where a race would show."""
    size = (416, 416)
    pred, rows, extras = task_case(head, 200, 4, size)
    first = run(pred, rows, head, backend, device, image_size=size, **extras)
    assert_close(first, run(pred, rows, head, "cpu", "cpu", image_size=size, **extras), 1e-4)
    for _ in range(5):
        assert_equal(run(pred, rows, head, backend, device, image_size=size, **extras), first)


def test_random_calls(backend):
    fuzz_masks.run(backend, 0, 200)
    torch.cuda.synchronize()
