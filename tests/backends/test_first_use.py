"""The comparison that a GPU backend must pass before it is chosen. The CPU kernels play the GPU's."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from yolo_fast import YOLOv1, YOLOv3, backends, ops
from yolo_fast.backends import first_use, native
from yolo_fast.samples import make_pred, make_rows

ROWS = make_rows(3, 2, 20)
(PRED,) = make_pred(YOLOv1(), 3, (448, 448))

pytestmark = pytest.mark.filterwarnings("error:yolo_fast")


class StandIn(native.CpuKernels):
    def __init__(self, name):
        super().__init__(native.load(native.instruction_sets()[-1]))
        self.name, self.calls, self.spoil = name, [], lambda kernel, arguments: None

    def run(self, kernel, *arguments):
        self.calls.append(kernel)
        result = super().run(kernel, *arguments)
        self.spoil(kernel, arguments)
        return result


def wrong_gradient(kernel, arguments):
    if kernel == "loss_backward":
        arguments[-1][0].mul_(1.01)


def nan_gradient(kernel, arguments):
    if kernel == "loss_backward":
        arguments[-1][0].fill_(torch.nan)


def raising(error):
    def spoil(kernel, arguments):
        raise error

    return spoil


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "direct", {})
    monkeypatch.setattr(first_use, "_faults", {})
    backends._warn_once.cache_clear()


@pytest.fixture
def gpu(replace_loader, monkeypatch):
    """The first and the second choice."""
    monkeypatch.setitem(backends.DEFAULTS, "cpu", ["cuda", "triton"])
    stand_ins = StandIn("cuda"), StandIn("triton")
    for kernels in stand_ins:
        replace_loader(kernels.name, lambda device, kernels=kernels: kernels)
    return stand_ins


def test_an_op_is_compared_once_for_each_kind_of_head(gpu):
    for weight in (1.0, 2.0):
        ops.yolo_loss(PRED, ROWS, YOLOv1(lambda_obj=weight))
    assert gpu[0].calls == ["loss_forward", "loss_backward", "loss_forward", "loss_forward"]
    ops.yolo_loss(make_pred(YOLOv3(), 3, (32, 32)), ROWS, YOLOv3())
    assert gpu[0].calls.count("loss_backward") == 2
    assert gpu[1].calls == []


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (wrong_gradient, "result 1 has"),
        (nan_gradient, "result 1 has nan"),
        (raising(OSError("no C compiler")), "OSError: no C compiler"),
    ],
)
def test_the_next_backend_runs_after_one_warning(gpu, spoil, cause):
    gpu[0].spoil = spoil
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for weight in (1.0, 2.0):
            head = YOLOv1(lambda_obj=weight)
            assert ops.yolo_loss(PRED, ROWS, head) == ops.yolo_loss(PRED, ROWS, head, backend="cpu")
    (message,) = (str(warning.message) for warning in caught)
    assert "runs its triton backend" in message
    assert f"the cuda backend fails a small call of yolo_loss, YOLOv1 ({cause}" in message
    assert gpu[1].calls.count("loss_forward") == 3


def test_a_fault_rules_out_only_its_op_and_the_reference_comes_last(gpu):
    gpu[0].spoil = gpu[1].spoil = wrong_gradient
    with pytest.warns(RuntimeWarning, match="slower reference.*cuda backend fails.*triton backend fails"):
        assert ops.yolo_loss(PRED, ROWS) == ops.yolo_loss(PRED, ROWS, backend="reference")
    assert backends.kernels(None, PRED.device, "nms") is gpu[0]


def test_a_named_backend_is_not_compared(gpu):
    ops.yolo_loss(PRED, ROWS, backend="cuda")
    assert gpu[0].calls == ["loss_forward"]


def test_without_cpu_kernels_the_reference_gives_the_answer(gpu, replace_loader):
    def load(device):
        raise backends.Unavailable("not built")

    replace_loader("cpu", load)
    assert backends.kernels(None, PRED.device, "yolo_loss", YOLOv1().spec) is gpu[0]
    assert "loss_backward" in gpu[0].calls


def test_a_full_gpu_is_not_held_against_the_backend(gpu):
    usual, gpu[0].spoil = gpu[0].spoil, raising(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        ops.yolo_loss(PRED, ROWS)
    gpu[0].spoil = usual
    ops.yolo_loss(PRED, ROWS)
    assert gpu[1].calls == []


def test_a_capture_puts_the_comparison_off(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="call each op once before the capture"):
            ops.yolo_loss(PRED, ROWS)
    assert gpu[0].calls == ["loss_forward"]
    ops.yolo_loss(PRED, ROWS)
    assert "loss_backward" in gpu[0].calls


class Loss(torch.nn.Module):
    def forward(self, pred, rows):
        return ops.yolo_loss(pred, rows)


def under(context):
    def call(pred, rows):
        with context():
            return ops.yolo_loss(pred, rows)

    return call


def during_backward(pred, rows):
    found, leaf = [], pred.clone().requires_grad_()
    leaf.register_hook(lambda grad: found.append(ops.yolo_loss(pred, rows)))
    leaf.sum().backward()
    return found[0]


def checkpointed(pred, rows):
    loss = checkpoint(ops.yolo_loss, pred.clone().requires_grad_(), rows, use_reentrant=False)
    loss.backward()
    return loss


def with_doubles_by_default(pred, rows):
    torch.set_default_dtype(torch.float64)
    try:
        return ops.yolo_loss(pred, rows)
    finally:
        torch.set_default_dtype(torch.float32)


def compiled(pred, rows):
    torch.compiler.reset()
    return torch.compile(Loss(), fullgraph=True, backend="aot_eager")(pred, rows)


CALLERS = {
    "inference_mode": under(torch.inference_mode),
    "no_grad": under(torch.no_grad),
    "autocast": lambda pred, rows: under(lambda: torch.autocast(pred.device.type, torch.bfloat16))(
        pred, rows
    ),
    "default_device": under(lambda: torch.device("meta")),
    "default_dtype": with_doubles_by_default,
    "backward": during_backward,
    "checkpoint": checkpointed,
    "compile": compiled,
    "export": lambda *inputs: torch.export.export(Loss(), inputs).module()(*inputs),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_state_and_the_comparison_leave_each_other_alone(gpu, caller):
    state = torch.get_rng_state()
    assert CALLERS[caller](PRED, ROWS) == ops.yolo_loss(PRED, ROWS, backend="cpu")
    assert list(first_use._faults.values()) == [None]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("caller", CALLERS)
def test_first_use_on_a_gpu(caller):
    state = torch.cuda.get_rng_state()
    loss = CALLERS[caller](PRED.cuda(), ROWS.cuda())
    torch.testing.assert_close(loss.cpu(), ops.yolo_loss(PRED, ROWS))
    assert list(first_use._faults.values()) == [None]
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_first_use_where_waiting_is_an_error():
    pred, rows = PRED.cuda(), ROWS.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops.yolo_loss(pred, rows)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.gpu
def test_first_use_inside_a_capture():
    pred, rows, graph = PRED.cuda(), ROWS.cuda(), torch.cuda.CUDAGraph()
    expected = ops.yolo_loss(pred, rows, backend=backends.DEFAULTS["cuda"][0])  # loads the kernels
    with pytest.warns(RuntimeWarning, match="before the capture"), torch.cuda.graph(graph):
        loss = ops.yolo_loss(pred, rows)
    assert first_use._faults == {}
    graph.replay()
    assert loss == expected
