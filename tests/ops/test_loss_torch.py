"""The loss and the encoding as torch ops: checked, compiled, exported, and called directly."""

import sys

import pytest
import torch
from loss_cases import (
    BAD_VALUES,
    HEADS,
    MAIN,
    SIZE,
    Result,
    assert_close,
    assert_equal,
    encode,
    exact,
    is_simulated,
    over_heads,
    quiet_interpreter,
    random_pred,
    random_rows,
    run,
    shapes,
    stored,
)

from yolo_fast import ops
from yolo_fast.ops.loss import loss_terms

pytestmark = quiet_interpreter
OPS = torch.ops.yolo_fast


def op_arguments(head, backend, device, targets=None):
    """Those of ``torch.ops.yolo_fast.yolo_loss``, by name."""
    return {
        "pred": [tensor.to(device) for tensor in random_pred(head)],
        "targets": [tensor.to(device) for tensor in targets or [random_rows(head).nan_to_num(0, 0, 0)]],
        "seen": torch.tensor(0, device=device),
        "head": head.spec,
        "image_size": SIZE,
        "mean": True,
        "backend": backend,
    }


def backward_arguments(forward):
    upstream = torch.ones((), device=forward["seen"].device)
    _, terms, _, saved = OPS.yolo_loss(**forward)
    given = {"grad_loss": upstream, "grad_terms": upstream.expand(len(terms)), "saved": saved}
    given |= forward
    return {
        argument.name: given[argument.name] for argument in OPS.yolo_loss_backward.default._schema.arguments
    }


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.backends("cpu")
@over_heads(*MAIN)
def test_op_equals_the_plain_call(head, backend, device):
    forward = op_arguments(head, backend, device)
    expected = run(forward["pred"], forward["targets"], head, backend, device, seen=0)
    loss = OPS.yolo_loss(**forward | {"pred": [tensor.requires_grad_() for tensor in forward["pred"]]})[0]
    assert_equal(Result(loss, expected.terms, torch.autograd.grad(loss, forward["pred"])), expected)


@pytest.mark.parametrize(("name", "encoded"), [*((name, False) for name in MAIN), ("v1", True), ("v3", True)])
def test_opcheck(name, encoded):
    head = HEADS[name]
    forward = op_arguments(head, None, "cpu", stored(random_rows(head), head) if encoded else None)
    forward["pred"][0] = forward["pred"][0].movedim(1, -1).half().contiguous().movedim(-1, 1)
    torch.library.opcheck(OPS.yolo_loss_backward, tuple(backward_arguments(forward).values()))
    forward["pred"] = [tensor.requires_grad_() for tensor in forward["pred"]]
    torch.library.opcheck(OPS.yolo_loss, tuple(forward.values()))
    if encoded:
        torch.library.opcheck(OPS.encode_targets, (random_rows(head, 9), head.spec, 2, SIZE, None))


@pytest.mark.usefixtures("fresh_compiler")
@over_heads(*MAIN)
def test_compiles_whole_and_follows_changing_shapes(head):
    compiled = torch.compile(ops.yolo_loss, fullgraph=True, backend="aot_eager")
    for batch, count, size, seen in [(2, 12, SIZE, 0), (3, 20, (96, 128), 10), (4, 15, (128, 96), 10**6)]:
        case = (random_pred(head, batch, size), random_rows(head, count, batch), head, None, "cpu")
        assert_equal(
            run(*case, function=compiled, image_size=size, seen=seen), run(*case, image_size=size, seen=seen)
        )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_packing_encoding_and_loss(compiler):
    """Inductor checks the strides that the fakes state. It gets the ops alone, to spare a C++ compiler."""
    head = HEADS["v3"]
    boxes = torch.tensor([[[3.0, 5, 40, 50], [0, 0, 0, 0]], [[50, 9, 70, 30], [9, 9, 88, 60]]])
    labels = torch.tensor([[1, -1], [0, 3]])
    packed = ops.pack_targets(boxes, labels, SIZE)

    def step(pred):
        rows = packed if compiler == "inductor" else ops.pack_targets(boxes, labels, SIZE)
        return ops.yolo_loss(pred, ops.encode_targets(rows, head, batch_size=2, image_size=SIZE), head)

    pred = [level.to(memory_format=torch.channels_last).requires_grad_() for level in random_pred(head)]
    options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
    losses = [torch.compile(step, fullgraph=True, backend=compiler, options=options)(pred), step(pred)]
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, pred)) for loss in losses])


@pytest.mark.usefixtures("fresh_compiler")
@over_heads("v1", "v2-tree", "v3", "v3-codings", "v5", "v8", "yolox")
def test_reference_compiles_whole(head):
    compiled = torch.compile(ops.yolo_loss, fullgraph=True, backend="eager")
    pred, rows = random_pred(head), random_rows(head)
    assert_close(
        run(pred, rows, head, "reference", "cpu", function=compiled, seen=0), exact(pred, rows, head, seen=0)
    )
    rows[6, 1] = 99  # a graph cannot raise
    result = run(pred, rows, head, "reference", "cpu", function=compiled, seen=0)
    assert result.loss.isnan()
    assert any(grad.isnan().any() for grad in result.grads)


@over_heads(*MAIN)
def test_gradient_survives_export_and_decomposition(head):
    class Criterion(torch.nn.Module):
        def forward(self, pred, rows):
            return ops.yolo_loss(pred, rows, head, image_size=SIZE, return_terms=True)

    example = (random_pred(head, seed=1), random_rows(head, 20, seed=1))
    shapes = ([None] * len(example[0]), {0: torch.export.Dim("rows", max=10000)})
    module = torch.export.export(Criterion(), example, dynamic_shapes=shapes).run_decompositions().module()
    case = (random_pred(head), random_rows(head), head, None, "cpu")
    assert_equal(run(*case, function=lambda pred, rows, *_, **__: module(pred, rows)), run(*case))


@pytest.mark.backends("cpu", "cuda", "triton")
def test_second_derivative_raises(backend, device):
    head = HEADS["v1"]
    pred = random_pred(head)[0].to(device).requires_grad_()
    (grad,) = torch.autograd.grad(
        ops.yolo_loss(pred, random_rows(head), head, backend=backend), pred, create_graph=True
    )
    with pytest.raises(RuntimeError, match="second derivative"):
        (grad.square().sum() + pred.sum()).backward()


def test_reference_has_a_second_derivative():
    head = HEADS["v1"]
    pred, rows = random_pred(head)[0].requires_grad_(), torch.zeros(0, 6)
    (grad,) = torch.autograd.grad(
        ops.yolo_loss(pred, rows, head, backend="reference"), pred, create_graph=True
    )
    assert torch.autograd.grad(grad.sum(), pred)[0][0, 0, 0].tolist() == [0, 0, 0, 0, 0.5] * 2 + [0] * 4


@pytest.mark.backends("cpu", "cuda", "triton")
@over_heads(*MAIN[:-1], "yolox-l1")
def test_each_term_has_its_own_gradient(head, backend, device):
    grads, rows = [], random_rows(head, batch=1)
    for name, dtype in [(backend, torch.float32), ("reference", torch.float64)]:
        pred = [tensor.to(device, dtype).requires_grad_() for tensor in random_pred(head, 1)]
        terms, _ = loss_terms(pred, rows, head, image_size=SIZE, seen=0, backend=name)
        grads.append(
            torch.autograd.grad(terms, pred, terms.new_tensor([2, 0, -3, 0, 0.5, 0, 7, 0])[::2][: len(terms)])
        )
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_changing_an_input_before_backward_raises():
    head = HEADS["v1"]
    pred, rows = random_pred(head)[0].requires_grad_(), random_rows(head)
    loss = ops.yolo_loss(pred, rows, head)
    rows[0, 1] = 99
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pred": []}, "pred"),
        ({"pred": [torch.zeros(2, 24, 4, 6)]}, "pred"),
        ({"pred": [torch.zeros(2, 45, 4, 6, dtype=torch.float64)]}, "float32"),
        ({"pred": [torch.zeros(2, 45, 4, 6, dtype=torch.uint8)]}, "float32"),
        ({"targets": []}, "targets"),
        ({"targets": [torch.zeros(3, 5)]}, "targets"),
        ({"targets": [torch.zeros(3, 6, dtype=torch.uint8)]}, "float32"),
        ({"targets": [torch.zeros(1, 4, 6, 45)]}, "targets"),
        ({"seen": torch.zeros(0, dtype=torch.int64)}, "seen"),
        ({"seen": torch.tensor(0, dtype=torch.int8)}, "seen"),
        ({"head": "YOLOv2"}, "spec"),
        ({"head": HEADS["v2"].spec.replace("'num_classes', 4", "'num_classes', -4")}, "num_classes"),
        ({"image_size": (64,)}, "image_size"),
        ({"backend": "reference"}, "kernels only"),
        ({"saved": None}, "saved"),
        ({"saved": torch.zeros(3, dtype=torch.int32)}, "saved"),
        ({"saved": torch.zeros(1, dtype=torch.int32).expand(240)}, "saved"),
        ({"grad_loss": torch.zeros(0)}, "grad_loss"),
        ({"grad_terms": torch.zeros(4, dtype=torch.float16)}, "grad_terms"),
    ],
)
def test_ops_check_their_arguments(change, message):
    forward = op_arguments(HEADS["v2"], None, "cpu")
    for op, arguments in [(OPS.yolo_loss, forward), (OPS.yolo_loss_backward, backward_arguments(forward))]:
        if change.keys() <= arguments.keys():
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                op(**arguments | change)


@pytest.mark.parametrize(
    ("rows", "batch", "message"),
    [
        (torch.zeros(3, 5), 1, "T, 6"),
        (torch.zeros(3, 6).half(), 1, "float32"),
        (torch.ones(3, 6), 1, "row 0"),
        (torch.zeros(0, 6), -1, "batch_size"),
    ],
)
def test_encoding_op_checks_its_arguments(rows, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OPS.encode_targets(rows, HEADS["v1"].spec, batch, None, None)


@pytest.mark.backends("cpu", "cuda", "triton")
@over_heads("v2", "v3-truth", "v8", "yolox")
def test_backward_survives_any_saved_values(head, backend, device):
    arguments = backward_arguments(op_arguments(head, backend, device))
    garbage = torch.tensor([-(2**31), -5, 0, 1, 4, 5, 13, 14, 2**20, 2**31 - 1], dtype=torch.int32)
    choice = torch.randint(len(garbage), arguments["saved"].shape, generator=torch.Generator().manual_seed(0))
    grads = OPS.yolo_loss_backward(**arguments | {"saved": garbage[choice].to(device)})
    assert [tuple(grad.cpu().shape) for grad in grads] == shapes(head, 2)


@pytest.mark.backends("cuda", "triton")
@over_heads(*MAIN)
def test_bad_rows_on_a_gpu_give_nan(head, backend, device, monkeypatch):
    for module in ("loss_passes", "encode"):  # without a GPU the rows are on the CPU, where they would raise
        monkeypatch.setattr(sys.modules[f"yolo_fast.ops.{module}"], "check_rows", lambda *arguments: None)
    every = head.kind == "YOLOv1" or not is_simulated(backend, device)
    for column, value, _ in BAD_VALUES if every else [(0, 1e30, "")]:
        rows = random_rows(head, batch=1)
        rows[6, column] = value
        result = run(random_pred(head, 1), rows, head, backend, device)
        assert result.loss.isnan()
        assert any(grad.isnan().any() for grad in result.grads)
        if head.kind in ("YOLOv1", "YOLOv2", "YOLOv3"):
            assert all(level.isnan().all() for level in encode(rows, head, backend, device, 1))
