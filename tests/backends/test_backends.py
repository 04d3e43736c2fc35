"""Which backend runs, what is said when one cannot, and ``yolo-fast check``."""

import inspect
import subprocess
import sys
import warnings

import pytest
import torch
from toy_head import Toy

import yolo_fast
from yolo_fast import YOLOv1, YOLOv2, YOLOv3, YOLOv8, backends, check, ops, reference, sample_calls
from yolo_fast.backends import native, sources
from yolo_fast.samples import make_pred, make_rows

GPU = torch.device("cuda", 0)


def missing(cause):
    def load(device):
        raise backends.Unavailable(cause)

    return load


@pytest.fixture(autouse=True)
def warn_afresh():
    backends._warn_once.cache_clear()


def test_without_kernels_the_reference_runs_after_one_warning(replace_loader):
    replace_loader("cpu", missing("no module today"))
    pred, rows = make_pred(YOLOv1(), 2, (448, 448)), make_rows(2, 3, 20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ops.yolo_loss(pred, rows) == reference.yolo_loss(pred, rows)
        assert ops.nms(torch.ones(2, 4), torch.ones(2), 0.5).tolist() == [0, 1]
        ops.yolo_loss(make_pred(YOLOv8(), 2, (32, 32)), rows, YOLOv8(), image_size=(32, 32))
    assert ["no module today" in str(warning.message) for warning in caught] == [True]


def test_a_backend_asked_for_by_name_never_falls_back(replace_loader):
    replace_loader("cpu", missing("no module today"))
    with pytest.raises(RuntimeError, match=r"backend='cpu' cannot run: no module today"):
        ops.nms(torch.ones(2, 4), torch.ones(2), 0.5, backend="cpu")
    with pytest.raises(RuntimeError, match="needs tensors on a cuda device"):
        ops.nms(torch.ones(2, 4), torch.ones(2), 0.5, backend="cuda")
    with pytest.raises(ValueError, match="backend must be None or one of"):
        ops.nms(torch.ones(2, 4), torch.ones(2), 0.5, backend="gpu")


def test_triton_runs_where_the_cuda_module_has_no_code_for_the_gpu(replace_loader):
    pytest.importorskip("triton")

    class NoImage(native.CudaKernels):
        def run(self, kernel, *arguments):
            raise RuntimeError("CUDA: no kernel image is available for execution on the device")

    replace_loader("cuda", lambda device: NoImage(None, device))
    with pytest.warns(RuntimeWarning, match="runs its triton backend on cuda:0.*no kernel image"):
        assert backends.kernels(None, GPU, "nms").name == "triton"
    with pytest.raises(backends.Unavailable, match="no kernel image"):
        backends.kernels("cuda", GPU, "nms")
    with pytest.warns(
        RuntimeWarning, match="no kernel image.*triton backend has no kernel for yolo_loss, YOLOv8"
    ):
        assert backends.runs_reference(None, GPU, False, "yolo_loss", YOLOv8().spec)


@pytest.mark.parametrize(
    ("call", "in_triton"),
    [
        (("yolo_loss", YOLOv2().spec), True),
        (("yolo_loss", YOLOv2(2, tree=(-1, 0)).spec), False),
        (("detect", YOLOv2(2, tree=(-1, 0)).spec), True),
        (("yolo_loss", YOLOv3(scale_x_y=(1, 1, 1), new_coords=False).spec), True),
        (("yolo_loss", YOLOv3(scale_x_y=(1, 1, 1.05)).spec), False),
        (("yolo_loss", YOLOv3(new_coords=True).spec), False),
        (("encode_targets", YOLOv3(scale_x_y=2, new_coords=True).spec), True),
        (("yolo_loss", YOLOv8().spec), False),
        (("detect", YOLOv8().spec, ("iou",)), True),
        (("detect", YOLOv8().spec, ("diou",)), False),
        (("nms",), True),
        (("soft_nms",), False),
    ],
)
def test_backends_say_what_they_support(call, in_triton):
    assert [backends.supports(name, *call) for name in backends.NAMES] == [True, True, in_triton, True]


@pytest.mark.filterwarnings("error")
def test_a_head_from_outside_runs_on_the_reference_without_a_warning():
    call = torch.device("cpu"), False, "yolo_loss", Toy().spec
    assert backends.runs_reference(None, *call)
    with pytest.raises(backends.Unavailable, match="a head from outside yolo_fast has no kernels"):
        backends.runs_reference("cpu", *call)


def test_a_module_that_was_not_built_is_named():
    with pytest.raises(backends.Unavailable, match="the riscv module was not built"):
        native.load("riscv")


def test_a_stale_build_raises_with_the_command(monkeypatch, run):
    if not sources.CSRC.exists():
        pytest.skip("needs a checkout")
    monkeypatch.setattr(sources, "source_hash", lambda: "edited")
    with pytest.raises(RuntimeError, match="Rebuild them: pip install -e"):
        native.load.__wrapped__(native.instruction_sets()[-1])
    monkeypatch.setattr(backends, "load", lambda *_: native.load.__wrapped__(native.instruction_sets()[-1]))
    status, _, errors = run("check")
    assert status == 1
    assert "error: yolo_fast's kernels were built from other sources" in errors


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import yolo_fast;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["yolo_fast"]


def test_other_packages_load_on_first_use():
    assert yolo_fast.__getattr__("adapters").__name__ == "yolo_fast.adapters"
    assert not hasattr(yolo_fast, "adaptors")


def test_check_passes_and_names_every_backend(capsys):
    assert check.run() == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert {line.split()[0].rstrip(":") for line in lines} == set(backends.NAMES)
    assert "agrees" in lines[0]


def test_check_finds_a_wrong_kernel(replace_loader, capsys):
    class Wrong(native.CpuKernels):
        def run(self, kernel, *arguments):
            result = super().run(kernel, *arguments)
            if kernel == "loss_backward":
                arguments[-1][0].mul_(1.01)
            return result

    replace_loader("cpu", lambda device: Wrong(native.load(native.instruction_sets()[-1])))
    assert check.run() == 1
    faults = [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines() if line[0] == " "]
    assert faults == [str(job) for job in sample_calls.jobs() if job.op == "yolo_loss"]
    assert {f"yolo_loss, YOLO{name}" for name in ("v1", "v2", "v3", "v5", "v8", "X")} <= set(faults)


def test_check_says_why_a_backend_is_missing(replace_loader, capsys):
    replace_loader("cpu", missing("no module today"))
    assert check.run() == 0
    assert "missing, because no module today" in capsys.readouterr().out


def test_check_covers_every_op_and_every_head():
    jobs = list(sample_calls.jobs())
    with_kernels = {
        name for name in ops.__all__ if "backend" in inspect.signature(getattr(ops, name)).parameters
    }
    assert {job.op for job in jobs} == with_kernels - {"flow_loss"}  # its kernel is assign's
    assert [job.head.kind for job in jobs if job.op == "encode_targets"] == ["YOLOv1", "YOLOv2", "YOLOv3"]
    for job in jobs:  # a call that gave only padding would compare nothing
        assert any((tensor > 0).any() for tensor in sample_calls.run(job, "cpu", torch.device("cpu"))), job


@pytest.mark.parametrize(("lost", "status"), [("cuda", 1), ("triton", 0)])
def test_check_fails_on_a_gpu_without_its_first_choice(replace_loader, monkeypatch, lost, status):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a GPU")
    monkeypatch.setattr(sample_calls, "jobs", list)
    for name in ("cuda", "triton"):
        replace_loader(name, missing("not today") if name == lost else lambda device: native.CpuKernels(None))
    assert check.run() == status


def test_check_shows_the_compilers_error(monkeypatch, tmp_path, capsys):
    for variant in ("cuda", "riscv"):
        (tmp_path / variant).mkdir()
        (tmp_path / variant / sources.BUILD_LOG).write_text("device.h(3): error: no such luck\n")
    monkeypatch.setattr(native, "MODULES", tmp_path)
    monkeypatch.setattr(sample_calls, "jobs", list)
    check.run()
    assert capsys.readouterr().out.endswith("was not built:\n    device.h(3): error: no such luck\n")
    with pytest.raises(backends.Unavailable, match="`yolo-fast check` shows why"):
        native.load("riscv")


def test_an_old_triton_is_refused(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1+git0a1b")
    with pytest.raises(backends.Unavailable, match=r"Triton is 3\.5\.1.*need 3\.6"):
        backends.load("triton", GPU)
