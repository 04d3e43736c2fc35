"""Whole Ultralytics runs on BCCD, with and without ``accelerate``. Add ``-s`` to see the figures."""

import hosts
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


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo26n.yaml"])
def test_same_losses_and_map(name, data_dir, tmp_path, caplog, monkeypatch):
    hosts.stop_the_hosts_clock(monkeypatch)
    options = {"data": hosts.bccd_for_ultralytics(data_dir / "bccd", tmp_path), "project": str(tmp_path)}
    stock, fast = YOLO(name), accelerate(YOLO(name))
    asked = hosts.also_ask_the_host(fast)
    theirs, ours = train(stock, **options), train(fast, **options)
    errors, drift = (ours / torch.tensor(asked)[:, 2] - 1).abs(), (ours / theirs - 1).abs()
    maps = [model.val(**COMMON, **options).box for model in (fast, YOLO(fast.trainer.best), stock)]
    together = (drift < 1e-3).cumprod(0).sum()
    print(f"\n{name}, {len(ours)} batches")
    print(f"loss on the same predictions: median error {errors.median():.1e}, worst {errors.max():.1e}")
    print(f"separate runs: first batch {drift[0]:.1e}, within 0.001 for {together} batches")
    for title, box in zip(["ours", "our weights, the host's val", "the host's run"], maps, strict=True):
        print(f"{title}: mAP50 {box.map50:.5f}, mAP50-95 {box.map:.5f}")
    assert "yolo_fast:" not in caplog.text
    assert errors.max() < 1e-3
    assert drift[:3].max() < 1e-3
    assert maps[0].map50 > 0.3
    assert (maps[0].map50, maps[0].map) == pytest.approx((maps[1].map50, maps[1].map), abs=1e-3)
