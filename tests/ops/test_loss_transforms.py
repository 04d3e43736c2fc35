"""The loss under ``torch.func`` and forward-mode differentiation."""

import pytest
import torch
from loss_cases import HEADS, MAIN, SIZE, over_heads, quiet_interpreter, random_pred, random_rows
from torch.autograd import forward_ad

from yolo_fast import ops
from yolo_fast.ops.loss import loss_terms

pytestmark = quiet_interpreter


def loss_of(head, backend, rows=None):
    rows = random_rows(head) if rows is None else rows
    return lambda *pred: ops.yolo_loss(pred, rows, head, image_size=SIZE, seen=0, backend=backend)


def gradient(function, pred):
    leaves = [tensor.clone().requires_grad_() for tensor in pred]
    return torch.autograd.grad(function(*leaves), leaves)


@pytest.mark.backends("cpu", "cuda", "reference")
@over_heads(*MAIN)
def test_grad_and_jvp_agree_with_backward(head, backend, device):
    pred, tangents = (tuple(x.to(device) for x in random_pred(head, seed=seed)) for seed in (0, 1))
    loss = loss_of(head, backend)
    grads = gradient(loss, pred)
    torch.testing.assert_close(torch.func.grad(loss, tuple(range(len(pred))))(*pred), grads)

    expected = sum((grad * tangent).sum() for grad, tangent in zip(grads, tangents, strict=True))
    assert expected != 0
    options = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(torch.func.jvp(loss, pred, tangents), (loss(*pred), expected), **options)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(loss(*map(forward_ad.make_dual, pred, tangents))).tangent
    torch.testing.assert_close(found, expected, **options)


@over_heads("v1", "v8")
def test_vmap_gives_each_samples_gradient(head):
    cases = [(random_rows(head, seed=seed), *random_pred(head, seed=seed)) for seed in range(3)]
    mapped = torch.func.vmap(torch.func.grad(lambda rows, *pred: loss_of(head, None, rows)(*pred), 1))
    expected = [gradient(loss_of(head, None, rows), pred)[0] for rows, *pred in cases]
    torch.testing.assert_close(mapped(*map(torch.stack, zip(*cases, strict=True))), torch.stack(expected))


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_the_jacobian_of_the_terms(jacobian):
    head = HEADS["v1"]
    (pred,), rows = random_pred(head), random_rows(head)
    found, expected = (
        jacobian(lambda x, name=name: loss_terms(x, rows, head, backend=name)[0])(pred)
        for name in ("cpu", "reference")
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_functionalize():
    loss, pred = loss_of(HEADS["v1"], None), random_pred(HEADS["v1"])
    assert torch.func.functionalize(loss)(*pred) == loss(*pred)


def test_what_the_kernels_cannot_differentiate_names_the_reference():
    head = HEADS["v1"]
    loss, (pred,), rows = loss_of(head, None), random_pred(head), random_rows(head)
    for attempt in (
        lambda: torch.func.jvp(torch.func.grad(loss), (pred,), (pred,)),
        lambda: torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(pred),
        lambda: torch.func.grad(lambda x: torch.func.jvp(loss, (x,), (pred,))[1])(pred),
        lambda: torch.func.jvp(
            lambda x: torch.ops.yolo_fast.yolo_loss([x], [rows], None, head.spec, None, True, None)[0],
            (pred,),
            (pred,),
        ),
    ):
        with pytest.raises(RuntimeError, match='backend="reference"'):
            attempt()
