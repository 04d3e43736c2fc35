"""Whole Ultralytics runs on BCCD, with and without ``accelerate``. Add ``-s`` to see the figures."""

import libraries
import pytest
import torch

from yolo_fast.adapters.ultralytics import accelerate

YOLO = pytest.importorskip("ultralytics").YOLO

COMMON = {"imgsz": 128, "batch": 16, "device": "cpu", "plots": False, "verbose": False}
RECIPE = {"epochs": 25, "optimizer": "AdamW", "lr0": 0.004, "nbs": 16, "warmup_epochs": 0, "close_mosaic": 25}


def train(model, **options):
    losses = []
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    model.train(**COMMON, **RECIPE, **options, pretrained=False, amp=False, val=False, cache=True)
    return torch.tensor(losses)


def nudged(name):
    """Ultralytics alone for one epoch, its first weights one rounding step away: how far runs may drift."""

    def nudge(trainer):
        weights = next(trainer.model.parameters()).data
        weights.copy_(weights.nextafter(2 * weights))

    model = YOLO(name)
    model.add_callback("on_train_start", nudge)
    model.add_callback("on_train_epoch_end", lambda trainer: setattr(trainer, "stop", True))
    return model


def batches_together(first, second):
    return ((first / second[: len(first)] - 1).abs() < 1e-3).cumprod(0).sum().item()


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo26n.yaml"])
def test_same_losses_and_map(name, data_dir, tmp_path, caplog, tame_ultralytics):
    options = {"data": libraries.bccd_for_ultralytics(data_dir / "bccd", tmp_path), "project": str(tmp_path)}
    stock, fast = YOLO(name), accelerate(YOLO(name))
    asked = libraries.also_ask_ultralytics(fast)
    theirs, ours = train(stock, **options), train(fast, **options)
    errors, control = (ours / torch.tensor(asked)[:, 2] - 1).abs(), train(nudged(name), **options)
    maps = [model.val(**COMMON, **options).box for model in (fast, YOLO(fast.trainer.best), stock)]
    print(f"\n{name}, {len(ours)} batches")
    print(f"loss on the same predictions: median error {errors.median():.1e}, worst {errors.max():.1e}")
    for title, losses in (("our run", ours), ("Ultralytics' nudged run", control)):
        print(f"{title} is within 0.001 of Ultralytics' for {batches_together(losses, theirs)} batches")
    for title, box in zip(["ours", "our weights, Ultralytics' val", "Ultralytics' run"], maps, strict=True):
        print(f"{title}: mAP50 {box.map50:.5f}, mAP50-95 {box.map:.5f}")
    assert "yolo_fast: keeping" not in caplog.text
    assert errors.max() < 1e-3
    assert batches_together(ours, theirs) >= 2
    assert maps[0].map50 > 0.3
    assert (maps[0].map50, maps[0].map) == pytest.approx((maps[1].map50, maps[1].map), abs=1e-3)
