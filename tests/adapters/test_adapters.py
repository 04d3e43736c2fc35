import functools
import subprocess
import sys

import libraries
import pytest
import torch
from doc_examples import run_examples

from yolo_fast import YOLOv5, backends, ops
from yolo_fast.adapters import torchvision, ultralytics, yolov5
from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.ultralytics.nms import CheckedNms
from yolo_fast.adapters.ultralytics.report import Report
from yolo_fast.samples import make_pred, make_rows


def test_importing_the_adapters_imports_no_library():
    code = "import sys, yolo_fast.adapters; print({'ultralytics', 'torchvision'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_example_of_a_detector_of_ones_own():
    variables = run_examples("adapters.md", "A detector of your own")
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


@pytest.mark.filterwarnings("error:yolo_fast runs its slower reference")
def test_without_a_kernel_the_libraries_keep_their_code(no_kernels, caplog):
    stock_loss = pytest.importorskip("ultralytics.utils.loss").v8DetectionLoss
    stock_nms = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    model, prediction, checked = (
        libraries.ultralytics_model(2),
        libraries.crowded(1, 20, 2),
        CheckedNms(Report()),
    )
    inputs = libraries.ultralytics_preds(model, 1, (64, 64)), libraries.ultralytics_batch(make_rows(1, 2, 2))
    criterion, detector = ultralytics.DetectionLoss(model), libraries.torchvision_model("SSD", 32)
    images = [torch.rand(3, 32, 32)]
    expected = stock_loss(model)(*inputs), stock_nms(prediction), detector(images)
    torchvision.accelerate(detector)
    for _ in range(2):
        found = criterion(*inputs), checked(stock_nms, prediction), detector(images)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.messages == [
        f"yolo_fast: keeping {part}: no kernel runs on cpu (not built)"
        for part in ("Ultralytics' loss", "Ultralytics' NMS", "torchvision's NMS")
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("autobalance", [False, True])
def test_on_a_gpu_the_results_are_the_cpus_and_the_loss_never_waits(autobalance):
    head, gpu = YOLOv5(3), torch.device("cuda", 0)
    if reason := missing_kernel(gpu, "yolo_loss", head.spec):
        pytest.skip(reason)
    results = []
    for device in (torch.device("cpu"), gpu):
        model, rows = libraries.yolov5_model(head), make_rows(2, 5, 3, device)
        model.model[-1].anchors = model.model[-1].anchors.to(device)
        criterion = yolov5.ComputeLoss(model, autobalance)
        pred = [level.requires_grad_() for level in make_pred(head, 2, (64, 96), device)]
        criterion(pred, rows)[0].backward()  # the first call sends the head's constants
        torch.cuda.set_sync_debug_mode("error")
        try:
            total, items = criterion(pred, rows)
            gradients = torch.autograd.grad(total, pred)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        x = libraries.crowded(2, 100, 4, 2).to(device)
        found = ultralytics.non_max_suppression(x, nc=4), yolov5.non_max_suppression(x.mT, nm=2)
        results.append((total, items, gradients, found))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6, check_device=False)
