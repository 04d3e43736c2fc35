"""The CUDA backend's scratch memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loss_cases import MAIN, assert_equal, over_heads, random_pred, random_rows, run

from yolo_fast import backends

pytestmark = pytest.mark.backends("cuda")


@pytest.fixture
def allocations(monkeypatch):
    """The size of each block of scratch."""
    sizes, empty = [], torch.empty

    def record(*shape, **options):
        if options.get("dtype") is torch.uint8 and shape[0]:
            sizes.append(shape[0])
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", record)
    return sizes


@over_heads(*MAIN)
def test_a_later_call_allocates_once_and_gives_the_same_bits(head, backend, device, allocations):
    pred, rows = random_pred(head), random_rows(head)
    backends.kernels(backend, device, "yolo_loss", head.spec).arena_sizes.clear()
    backends.kernels(backend, device, "yolo_loss", head.spec).max_arena = 1 << 20
    first = run(pred, rows, head, backend, device)
    allocations.clear()
    assert_equal(run(pred, rows, head, backend, device), first)
    assert 1 <= len(allocations) <= 2  # forward and backward


@over_heads("v8")
def test_a_call_that_outgrows_the_arena(head, backend, device):
    kernels = backends.kernels(backend, device, "yolo_loss", head.spec)
    pred, rows = random_pred(head), random_rows(head, 40)
    expected = run(pred, rows, head, backend, device)
    for limit in (1000, 5000, 20000):
        kernels.arena_sizes, kernels.max_arena = {}, limit
        run(pred, rows[:2], head, backend, device)
        assert_equal(run(pred, rows, head, backend, device), expected)
        assert 0 < max(kernels.arena_sizes.values()) <= limit
    del kernels.max_arena


@pytest.mark.gpu
@pytest.mark.large
@over_heads("v8")
def test_threads_on_streams_of_their_own(head, backend, device):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run(random_pred(head, seed=seed), random_rows(head, 5 + 9 * seed), head, backend, device)

    expected = [work(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for found, right in zip(pool.map(work, [0, 1, 2] * 100), expected * 100, strict=True):
            assert_equal(found, right)
