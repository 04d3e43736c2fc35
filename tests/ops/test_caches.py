"""What is kept between calls is bounded, and safe beside CUDA graphs."""

import gc
import weakref

import pytest
import torch
from loss_cases import HEADS, SIZE, over_heads, random_pred, random_rows, stored

from yolo_fast import YOLOv8, ops
from yolo_fast.ops import loss_passes


def test_changing_class_weights_keeps_bounded_memory(monkeypatch):
    tables, make = [], YOLOv8.kernel_table

    def watched(head):
        table = make(head)
        tables.append(weakref.ref(table))
        return table

    monkeypatch.setattr(YOLOv8, "kernel_table", watched)
    pred, rows = (torch.zeros(1, 64, 21), torch.zeros(1, 3, 21)), torch.tensor([[0, 0, 0.5, 0.5, 0.3, 0.3]])
    for step in range(2500):
        ops.yolo_loss(pred, rows, YOLOv8(3, class_weights=(1, 1, step)), image_size=(32, 32))
    gc.collect()
    assert len(tables) >= 2500
    assert sum(table() is not None for table in tables) <= 1024 + 256


@pytest.mark.gpu
@pytest.mark.backends("cuda")
def test_a_graph_replays_from_a_table_that_the_caches_have_dropped(backend, device):
    head = HEADS["v8-weights"]
    pred, rows = [tensor.to(device) for tensor in random_pred(head)], random_rows(head).to(device)
    expected, graph = (
        ops.yolo_loss(pred, rows, head, image_size=SIZE, backend=backend),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        loss = ops.yolo_loss(pred, rows, head, image_size=SIZE, backend=backend)
    loss_passes._checked.clear()
    loss_passes._plan.cache_clear()
    gc.collect()
    torch.cuda.synchronize()
    _reused = [torch.full((3,), torch.nan).pin_memory() for _ in range(50)]
    graph.replay()
    assert loss == expected


@pytest.mark.gpu
@pytest.mark.backends("cuda", "triton", "reference")
@over_heads("v1", "v2")
def test_what_is_on_the_cpu_is_refused_during_a_capture(head, backend):
    pred, rows = [tensor.cuda() for tensor in random_pred(head)], random_rows(head)
    attempts = [("targets", rows, None), ("targets", stored(rows, head), None)]
    if head.prior_phase:
        attempts.append(("seen", rows.cuda(), torch.tensor(0)))
    for name, targets, seen in attempts:
        ops.yolo_loss(pred, targets, head, seen=seen, backend=backend)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pred[0].add_(0)  # torch warns of an empty graph
            with pytest.raises(ValueError, match=f"{name} must be on cuda:0 while a CUDA graph is captured"):
                ops.yolo_loss(pred, targets, head, seen=seen, backend=backend)


@pytest.mark.gpu
@pytest.mark.backends("cuda", "reference")
def test_assign_refuses_rows_on_the_cpu_during_a_capture(backend):
    head = HEADS["v8"]
    pred, rows = [tensor.cuda() for tensor in random_pred(head)], random_rows(head)
    ops.assign(pred, rows, head, image_size=SIZE, backend=backend)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pred[0].add_(0)
        with pytest.raises(ValueError, match="while a CUDA graph is captured"):
            ops.assign(pred, rows, head, image_size=SIZE, backend=backend)
