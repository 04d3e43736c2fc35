"""``assign``, and the cost of the reference's assignment."""

import dataclasses

import golden
import pytest
import torch
from loss_cases import (
    HEADS,
    SIZE,
    assert_close,
    exact,
    over_heads,
    random_pred,
    random_rows,
    skip_without_kernel,
)
from task_cases import TASK_HEADS, task_case
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.utils._python_dispatch import TorchDispatchMode

from yolo_fast import YOLOX, YOLOv8, ops, reference
from yolo_fast.samples import make_pred, make_targets

ASSIGNING = {name: head for name, head in (HEADS | TASK_HEADS).items() if head.has_assignment}
everywhere = pytest.mark.backends("cpu", "cuda", "reference")


def assign(pred, rows, head, backend, device, **options):
    skip_without_kernel(backend, "assign", head)
    pred, options = [tensor.to(device) for tensor in pred], {"image_size": SIZE} | options
    return [tensor.cpu() for tensor in ops.assign(pred, rows.to(device), head, backend=backend, **options)]


@everywhere
@pytest.mark.parametrize("name", golden.TASKS)
def test_golden(name, backend, device):
    case = golden.load_task(name)
    matches, weights = assign(case.pred, case.rows, case.head, backend, device, **case.options)
    assert torch.equal(matches, case.matches)
    torch.testing.assert_close(weights, case.weights, rtol=1e-4, atol=1e-6)


@everywhere
@pytest.mark.parametrize("head", ASSIGNING.values(), ids=ASSIGNING)
@pytest.mark.parametrize(("seed", "count"), list(enumerate([0, 12, 40])))
def test_agrees_with_float64_and_names_rows_of_the_same_image(seed, count, head, backend, device):
    pred, rows, extras = task_case(head, count, seed=seed)
    matches, weights = assign(pred, rows, head, backend, device, **extras)
    expected = reference.assign([x.double() for x in pred], rows, head, image_size=SIZE, **extras)
    assert torch.equal(matches, expected[0])
    torch.testing.assert_close(weights, expected[1].float(), rtol=1e-3, atol=1e-5)
    image, point = (matches >= 0).nonzero().unbind(1)
    assert (len(image) > 0) == (count > 0)
    assert torch.equal(rows[matches[image, point], 0].long(), image)
    assert not weights[matches < 0].any()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("count", [3, 32, 33, 1100])  # few objects have only their points decoded
@pytest.mark.parametrize("top_k", [1, 10, 11, 21, 32, 33, 70])
@pytest.mark.parametrize("name", ["v8", "obb", "yolox"])
def test_objects_with_many_points_and_points_in_many_objects(name, top_k, count, backend, device):
    head, size = dataclasses.replace(ASSIGNING[name], top_k=top_k), (352, 416) if count < 100 else SIZE
    pred, rows, _ = task_case(head, count, 1, size, seed=top_k)
    rows[count // 2 :, 2:6] = 0.45 + rows[count // 2 :, 2:6] / 4
    matches, weights = assign(pred, rows, head, backend, device, image_size=size)
    expected = reference.assign([x.double() for x in pred], rows, head, image_size=size)
    assert torch.equal(matches, expected[0])
    torch.testing.assert_close(weights, expected[1].float(), rtol=1e-3, atol=1e-5)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("top_k", [3, 10, 40])
def test_a_thousand_tied_points_go_by_their_number(top_k, backend, device):
    head, centres = (
        YOLOv8(1, (8,), 1, top_k=top_k),
        torch.cartesian_prod(*[torch.arange(32) + 0.5] * 2).T.flip(0),
    )
    pred = [torch.cat([centres, 32 - centres])[None], torch.zeros(1, 1, 1024)]  # each gives the whole image
    rows = torch.tensor([[0, 0, 0.5, 0.5, 1, 1]])
    matches, _ = assign(pred, rows, head, backend, device, image_size=(256, 256))
    assert (matches[0] == 0).nonzero()[:, 0].tolist() == list(range(top_k))


@everywhere
@over_heads("v8", "yolo26-one-to-one", "yolox")
def test_it_is_the_assignment_of_the_loss(head, backend, device):
    pred, rows = random_pred(head), random_rows(head)
    matches, weights = assign(pred, rows, head, backend, device)
    labels = rows[matches, 1].where(matches >= 0, -1)[:, None] == torch.arange(head.num_classes)[:, None]
    if isinstance(head, YOLOX):
        logits = torch.cat([level.flatten(2) for level in pred], 2)[:, 5:]
        term = bce(logits, labels * weights[:, None], reduction="none").sum(1)[matches >= 0].mean()
    else:
        term = head.lambda_class * bce(pred[1], labels * weights[:, None], reduction="sum") / weights.sum()
    torch.testing.assert_close(term, exact(pred, rows, head).terms["class"].float())


@pytest.mark.backends("cpu", "reference")
@over_heads("v8", "yolox")
def test_compiles_whole_and_has_no_gradient(head, backend, device):
    pred, rows = [tensor.requires_grad_() for tensor in random_pred(head)], random_rows(head)
    expected = assign(pred, rows, head, backend, device)
    torch.compiler.reset()
    compiled = torch.compile(ops.assign, fullgraph=True, backend="aot_eager")
    found = compiled(pred, rows, head, image_size=SIZE, backend=backend)
    torch.testing.assert_close(list(found), expected)
    assert not found[1].requires_grad
    assert not expected[1].requires_grad


@over_heads("v8", "yolox")
def test_opcheck(head):
    skip_without_kernel("cpu", "assign", head)
    arguments = (random_pred(head), [random_rows(head, 9)], head.spec, SIZE, None)
    torch.library.opcheck(torch.ops.yolo_fast.assign, arguments)


@pytest.mark.backends("cpu", "reference")
def test_bad_arguments(backend, device):
    head, rows = HEADS["v8"], random_rows(HEADS["v8"])
    with pytest.raises(ValueError, match="YOLOv5 does not match points"):
        ops.assign(random_pred(HEADS["v5"]), rows, HEADS["v5"], backend=backend)
    rows[6, 1] = 4
    with pytest.raises(ValueError, match="row 6"):
        assign(random_pred(head), rows, head, backend, device)


def test_only_yolo26_needs_the_extra_targets():
    for name in ("seg", "pose"):
        pred, rows, extras = task_case(TASK_HEADS[name])
        found = ops.assign(pred, rows, TASK_HEADS[name], image_size=SIZE)
        torch.testing.assert_close(found, ops.assign(pred[:2], rows, HEADS["v8"], image_size=SIZE))
        pred, rows, extras = task_case(TASK_HEADS[f"{name}26"])
        with pytest.raises(ValueError, match=f"needs {next(iter(extras))}="):
            ops.assign(pred, rows, TASK_HEADS[f"{name}26"], image_size=SIZE)


class Counts(TorchDispatchMode):
    """Counts the operators, and those among them that would wait for a GPU."""

    operators = waits = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.operators += 1
        self.waits += function.__name__.partition(".")[0] in ("nonzero", "_local_scalar_dense", "_unique2")
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("head", "waits"), [(YOLOv8(3), 2), (YOLOX(3), 3)])
def test_the_reference_does_the_same_operators_for_any_batch(head, waits, monkeypatch):
    monkeypatch.setattr(reference.objects, "can_read", lambda tensor: False)  # as on a GPU
    counted = set()
    for batch in (2, 16, 64):
        pred, (rows, _) = make_pred(head, batch, SIZE), make_targets(head, batch, 7, SIZE)
        with Counts() as counts:
            reference.yolo_loss(pred, rows, head, image_size=SIZE)
        counted.add((counts.operators, counts.waits))
    ((operators, found),) = counted
    assert found == waits
    assert operators < 435  # what Ultralytics 8.4.190 takes


def test_blocks_do_not_change_simota(monkeypatch):
    head = HEADS["yolox"]
    pred, rows = random_pred(head), random_rows(head, 40)
    expected = exact(pred, rows, head)
    monkeypatch.setattr(reference.yolox, "BLOCK", 500)
    assert_close(exact(pred, rows, head), expected, 1e-12)
