import functools
import subprocess
import sys

import hosts
import pytest
import torch

from yolo_fast import backends, ops
from yolo_fast.adapters import torchvision, ultralytics
from yolo_fast.adapters.hosts import missing_kernel
from yolo_fast.adapters.ultralytics.nms import CheckedNms
from yolo_fast.samples import make_rows


def test_importing_the_adapters_imports_no_host():
    code = "import sys, yolo_fast.adapters; print({'ultralytics', 'torchvision'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_example_of_a_detector_of_ones_own():
    variables = hosts.run_examples("adapters.md", "A detector of your own")
    assert variables["pred"][0].grad.abs().sum() > 0
    assert variables["detections"].boxes.shape == (2, 300, 4)


@pytest.fixture
def no_kernels(replace_loader, monkeypatch):
    def load(device):
        raise backends.Unavailable("not built")

    replace_loader("cpu", load)
    for name in ("batched_nms", "multiclass_nms"):
        monkeypatch.delattr(ops, name)
    monkeypatch.setattr(torchvision, "_has_kernel", functools.cache(torchvision._has_kernel.__wrapped__))
    missing_kernel.cache_clear()
    yield
    missing_kernel.cache_clear()


@pytest.mark.filterwarnings("error:yolo_fast runs its slower reference")
def test_without_a_kernel_the_hosts_keep_their_code(no_kernels, caplog):
    host_loss = pytest.importorskip("ultralytics.utils.loss").v8DetectionLoss
    host_nms = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    model, prediction, checked = hosts.ultralytics_model(2), hosts.crowded(1, 20, 2), CheckedNms()
    inputs = hosts.ultralytics_preds(model, 1, (64, 64)), hosts.ultralytics_batch(make_rows(1, 2, 2))
    criterion, detector = ultralytics.DetectionLoss(model), hosts.torchvision_model("SSD", 32)
    images = [torch.rand(3, 32, 32)]
    expected = host_loss(model)(*inputs), host_nms(prediction), detector(images)
    torchvision.accelerate(detector)
    for _ in range(2):
        found = criterion(*inputs), checked(host_nms, prediction), detector(images)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.messages == [
        f"yolo_fast: keeping {part}: no kernel runs on cpu (not built)"
        for part in ("Ultralytics' loss", "Ultralytics' NMS", "torchvision's NMS")
    ]
