"""Runs one set of cases over all backends. Without a GPU, CUDA is emulated and Triton interpreted."""

import os
from pathlib import Path

import offline
import pytest
import torch
from offline import tame_ultralytics  # noqa: F401

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

from yolo_fast import backends  # noqa: E402
from yolo_fast.backends import first_use, native  # noqa: E402

OTHER_ISAS = [f"cpu-{name}" for name in native.instruction_sets()[:-1]]
KERNEL_BACKENDS = ["cpu", *OTHER_ISAS, "cuda", "triton"]


def pytest_configure(config):
    config.pluginmanager.import_plugin("commands")
    offline.set_up()
    config.addinivalue_line("markers", "gpu: needs a GPU, or runs on the one that this machine has")
    config.addinivalue_line("markers", "triton: runs on the Triton backend")
    config.addinivalue_line("markers", "large: a GPU case with much work; -m 'not large' leaves a quick run")
    config.addinivalue_line(
        "markers", "backends(*names): the backends to run on; 'cpu' covers every instruction set"
    )
    config.addinivalue_line("markers", "native_only: a case that Triton has no kernel for")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = [
            name
            for name in [*KERNEL_BACKENDS, "reference"]
            if not marker or name.split("-")[0] in marker.args
        ]
        metafunc.parametrize(
            "backend", [pytest.param(name, marks=_marks(name)) for name in names], indirect=True
        )


def _marks(backend):
    on_gpu = HAS_GPU and backend in ("cuda", "triton")
    return [pytest.mark.gpu] * on_gpu + [pytest.mark.triton] * (backend == "triton")


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if not (item.get_closest_marker("native_only") and item.callspec.params.get("backend") == "triton")
    ]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def replace_loader(monkeypatch):
    """``replace_loader(name, load)`` makes ``load(device)`` the way to get that backend, for one test."""

    def replace(name, load):
        usual = backends.load
        monkeypatch.setattr(
            backends, "load", lambda asked, device: load(device) if asked == name else usual(asked, device)
        )
        monkeypatch.setattr(backends, "_chosen", {})
        monkeypatch.setattr(backends, "direct", {})
        monkeypatch.setattr(first_use, "_faults", {})

    return replace


@pytest.fixture
def backend(request, replace_loader):
    """What to pass as ``backend=``. Put the tensors on ``device``."""
    name, _, isa = request.param.partition("-")
    if name == "triton":
        pytest.importorskip("triton")
    if isa:
        replace_loader("cpu", lambda device: native.CpuKernels(native.load(isa)))
    elif name == "cuda" and not HAS_GPU:
        import emulation

        replace_loader("cuda", lambda device: emulation.EmulatedCuda(emulation.module("cuda"), device))
    return name


@pytest.fixture
def device(backend):
    return torch.device("cuda", 0) if HAS_GPU and backend in ("cuda", "triton") else torch.device("cpu")


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("YOLO_FAST_DATA"):
        pytest.skip("needs the test data: set YOLO_FAST_DATA")
    return Path(os.environ["YOLO_FAST_DATA"])


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small generated data set."""
    from yolo_fast.data import load_dataset, write_shapes

    return load_dataset(write_shapes(tmp_path_factory.mktemp("shapes"), train=24, val=7, test=5, size=48))
