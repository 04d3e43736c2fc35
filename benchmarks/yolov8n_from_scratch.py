"""Trains ultralytics' yolov8n from scratch, offline, as the baseline for ``yolo-fast train``.

Usage: python benchmarks/yolov8n_from_scratch.py DATA [EPOCHS]
"""

import json
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch

from yolo_fast.data import load_dataset
from yolo_fast.data.images import xyxy
from yolo_fast.evaluation import evaluator, metrics

SIZE = 320


def write_for_ultralytics(dataset, root):
    for split, samples in dataset.splits.items():
        (root / split).mkdir()
        for number, sample in enumerate(samples):
            (root / split / f"{number}{sample.path.suffix}").symlink_to(sample.path)
            rows = zip(sample.labels, sample.boxes / xyxy(sample.size), strict=True)
            lines = [f"{label} {(a + c) / 2} {(b + d) / 2} {c - a} {d - b}\n" for label, (a, b, c, d) in rows]
            (root / split / f"{number}.txt").write_text("".join(lines))
    settings = {"path": str(root), "names": dataset.names} | {split: split for split in dataset.splits}
    (root / "data.yaml").write_text(json.dumps(settings))
    return str(root / "data.yaml")


def main(data, epochs=45):
    threads, dataset = torch.get_num_threads(), load_dataset(data)
    runpy.run_path(Path(__file__).parents[1] / "tests/support/offline.py")["set_up"]()
    from ultralytics import YOLO

    with tempfile.TemporaryDirectory() as folder:
        common = {"data": write_for_ultralytics(dataset, Path(folder)), "project": folder, "plots": False}
        model = YOLO("yolov8n.yaml")
        # Ultralytics would leave one core idle.
        model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
        start = time.monotonic()
        model.train(imgsz=SIZE, epochs=int(epochs), pretrained=False, amp=False, cache="ram", **common)
        seconds = time.monotonic() - start
        own = model.val(split=dataset.held_out, imgsz=SIZE, **common).box.map50
        samples, options = dataset.split(dataset.held_out), evaluator.NMS_OPTIONS
        results = model.predict(
            [sample.path for sample in samples],
            imgsz=SIZE,
            conf=options["score_threshold"],
            iou=options["iou_threshold"],
            verbose=False,
        )
    boxes = [result.boxes.cpu().numpy() for result in results]
    found = [metrics.ImageDetections(each.xyxy, each.conf, each.cls.astype(int)) for each in boxes]
    ours = metrics.mean(metrics.voc_ap(samples, found, len(dataset.names)).all_point)
    print(f"{seconds:.0f} s on {threads} threads: mAP50 {own:.3f} by ultralytics, {ours:.3f} by yolo_fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
