"""A CPU runs both passes as one once the upstream gradient has repeated. Nothing else may show it."""

import weakref

import pytest
import torch
from loss_cases import ENCODED, HEADS, SIZE, assert_equal, encode, over_heads, run
from task_cases import TASK_HEADS, as_map, over_tasks, task_case

from yolo_fast import YOLOv1, YOLOv8Seg, ops
from yolo_fast.backends import native
from yolo_fast.ops import loss_passes
from yolo_fast.ops.loss import loss_terms

pytestmark = pytest.mark.backends("cpu")

BOTH, FUSED = ["loss_forward", "loss_backward"], ["loss_fused"]
LAYOUTS = {
    "plain": lambda x: x,
    "half": lambda x: x.bfloat16(),
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The names of the kernels that have run, on plans that have seen no backward pass."""
    names, usual = [], native.CpuKernels.run
    monkeypatch.setattr(
        native.CpuKernels, "run", lambda self, *call: names.append(call[0]) or usual(self, *call)
    )
    loss_passes._checked.clear()
    loss_passes._plan.cache_clear()
    return names


def assert_fused_is_the_same(kernels, *arguments, **options):
    kernels.clear()
    results = [run(*arguments, "cpu", upstream=0.3, **options) for _ in range(3)]
    assert kernels == BOTH * 2 + FUSED
    assert_equal(results[2], results[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@over_tasks(*HEADS, *TASK_HEADS)
def test_the_same_bits(head, layout, backend, kernels):
    pred, rows, extras = task_case(head, 40, 3)
    assert_fused_is_the_same(kernels, [*map(LAYOUTS[layout], pred)], rows, head, backend, **extras)


@pytest.mark.parametrize("count", [0, 700])
@over_tasks("v1", "v3", "v5", "v8", "yolox", "seg", "seg26", "pose26", "obb")
def test_the_same_bits_without_objects_and_over_many_tasks(head, count, backend, kernels):
    size = (256, 320)
    pred, rows, extras = task_case(head, count, 4, size)
    assert_fused_is_the_same(kernels, pred, rows, head, backend, image_size=size, **extras)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@over_tasks("v3", "yolox", "seg", "pose")
def test_a_large_gradient_is_cleared_past_the_cache_to_the_same_values(head, dtype, backend):
    """Its rows start and end inside cache lines. Rows of padding make it count as too crowded for that."""
    size = (352, 416)
    batch = 2**24 // sum(tensor.to(dtype).nbytes for tensor in task_case(head, 0, 1, size)[0]) + 1
    pred, rows, extras = task_case(head, 40, batch, size)
    pred, more = [tensor.to(dtype) for tensor in pred], batch * head.geometry(1, size).boxes // 256
    padded = torch.cat([rows, rows.new_full((more, rows.shape[1]), -1)])
    if "masks" in extras:
        extras = padded_extras = {"mask_map": as_map(rows, extras["masks"], batch)[0]}
    else:
        padded_extras = {name: torch.cat([x, x.new_zeros(more, *x.shape[1:])]) for name, x in extras.items()}
    expected = run(pred, padded, head, backend, "cpu", image_size=size, **padded_extras)
    for _ in range(2):
        assert_equal(run(pred, rows, head, backend, "cpu", image_size=size, **extras), expected)


@over_heads(*ENCODED)
def test_the_same_bits_for_an_encoding(head, backend, kernels):
    pred, rows, _ = task_case(head)
    assert_fused_is_the_same(kernels, pred, encode(rows, head, backend, "cpu"), head, backend)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_same_bits_for_many_prototypes_and_a_map_of_any_size(scale, backend, kernels):
    head = YOLOv8Seg(2, reg_max=4, num_prototypes=40)
    pred, rows, extras = task_case(head, 8)
    mask_map = as_map(rows, extras["masks"], 2)[0].repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    assert_fused_is_the_same(kernels, pred, rows, head, backend, mask_map=mask_map)


@pytest.fixture
def case(kernels):
    """A leaf, its rows and its gradient, after enough steps for the next to be fused."""
    (pred,), rows, _ = task_case(YOLOv1())
    pred.requires_grad_()
    grads = [torch.autograd.grad(ops.yolo_loss(pred, rows), pred)[0] for _ in range(2)]
    kernels.clear()
    return pred, rows, grads[0]


def test_a_wrong_guess_is_replaced_and_ends_the_guessing(case, kernels):
    pred, rows, grad = case
    for weight in (2, 4, 8):
        assert torch.equal(torch.autograd.grad(weight * ops.yolo_loss(pred, rows), pred)[0], weight * grad)
    assert kernels == [*FUSED, "loss_backward", *BOTH, *BOTH]


def test_each_terms_weight_is_part_of_the_guess(kernels):
    head = HEADS["v8"]
    pred, rows, _ = task_case(head)
    pred = [tensor.requires_grad_() for tensor in pred]

    def grads(*weights):
        terms = loss_terms(pred, rows, head, image_size=SIZE)[0]
        return torch.autograd.grad(terms, pred, torch.tensor(weights))

    other, usual = grads(1.0, 2.0, 4.0), grads(1.0, 2.0, 3.0)
    for _ in range(2):
        assert_equal(grads(1.0, 2.0, 3.0), usual)
    assert_equal(grads(1.0, 2.0, 4.0), other)
    assert kernels == BOTH * 3 + FUSED * 2 + ["loss_backward"]


def test_a_second_backward_gets_a_tensor_of_its_own(case):
    pred, rows, grad = case
    loss = ops.yolo_loss(pred, rows)
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(pred.grad, 2 * grad)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_losses_that_are_not_backpropagated_hold_one_gradient_at_most(case, kernels):
    pred, rows, _ = case
    with torch.no_grad():
        ops.yolo_loss(pred, rows)
    losses = [ops.yolo_loss(tensor, rows) for tensor in (pred.detach(), pred, pred, pred)]
    assert kernels == ["loss_forward"] * 2 + FUSED + ["loss_forward"] * 2
    held = weakref.ref(losses[1].grad_fn.early[1][0])
    del losses
    assert held() is None


def test_a_change_in_place_and_a_bad_row_still_raise(case):
    pred, rows, _ = case
    loss = ops.yolo_loss(pred, rows)
    rows[0, 2] = 93
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    torch.autograd.grad(ops.yolo_loss(pred, rows[1:]), pred)
    with pytest.raises(ValueError, match="units"):
        ops.yolo_loss(pred, rows)


def test_a_second_derivative_is_still_refused(case):
    pred, rows, expected = case
    (grad,) = torch.autograd.grad(ops.yolo_loss(pred, rows), pred, create_graph=True)
    assert torch.equal(grad, expected)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()
