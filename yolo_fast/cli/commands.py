"""A function for each subcommand: a thin call into ``yolo_fast.training``, and what it prints."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_fast import training
from yolo_fast.data import Dataset, load_dataset
from yolo_fast.evaluation.report import describe
from yolo_fast.inference.results import RESULTS
from yolo_fast.terminal import printable


def tell(message: str, *more: str) -> None:
    print(*map(printable, [f"yolo-fast: {message}", *more]), sep="\n", file=sys.stderr)


def run_demo(**arguments: Any) -> None:
    training.demo(**arguments)


def run_train(**arguments: Any) -> None:
    training.train(**arguments)


def run_pretrain(**arguments: Any) -> None:
    training.pretrain(**arguments)


def run_ultralytics(arguments: Sequence[str] = ()) -> None:
    from yolo_fast.adapters.ultralytics import command

    command.run(arguments)


def run_check() -> int:
    from yolo_fast import check

    return check.run()


def run_eval(as_json: bool = False, **arguments: Any) -> None:
    detector = _detector(arguments)
    report = training.evaluate(detector, _dataset(arguments), **arguments)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(report, indent=1) if as_json else describe(report))


def run_detect(**arguments: Any) -> int:
    records = training.detect_files(_detector(arguments), **arguments)
    errors = [record["error"] for record in records if "error" in record]
    for error in errors:
        tell(f"error: {error}")
    images = [record for record in records if "width" in record]
    if images or not any("video" in record for record in records):
        print(f"{sum(len(record['detections']) for record in images)} objects in {len(images)} images")
    for record in records:
        if record.get("frames"):
            speed = f", at {record['fps']:.1f} frames per second" if record["fps"] else ""
            print(
                printable(
                    f"{record['objects']} objects in {record['frames']} frames of {record['video']}{speed}"
                )
            )
    print(printable(f"See {Path(arguments['out'], RESULTS)}"))
    return int(bool(errors))


def run_export(out: str, **arguments: Any) -> None:
    detector = _detector(arguments, device="cpu", runtime="torch")
    print(printable(f"Saved {detector.export(out, **arguments)}: its metadata says how to prepare an image"))


def run_anchors(as_json: bool = False, **arguments: Any) -> None:
    report = training.report_anchors(_dataset(arguments), **arguments)
    lines = [
        f"Anchors for {report['boxes']} training boxes, as (width, height) in input pixels:",
        "  " + ", ".join(f"({width:.1f}, {height:.1f})" for width, height in report["anchors"]),
        f"Mean best IoU {report['mean_best_iou']:.3f}",
        f"Boxes that would collide {report['collisions']:.1%}",
        *([f"Saved {report['plot']}"] if report["plot"] else []),
    ]
    print(json.dumps(report, indent=1) if as_json else printable("\n".join(lines)))


def _take(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names if name in arguments}


def _detector(arguments: dict[str, Any], **fixed: Any) -> training.Detector:
    names = ("model", "weights", "names", "size", "device", "backend", "runtime", "precision")
    return training.load_detector(**_take(arguments, *names), **fixed)


def _dataset(arguments: dict[str, Any]) -> Dataset:
    options = _take(arguments, "train", "val", "test", "labels", "fractions", "skip_unreadable")
    quiet = arguments.get("quiet", False)
    dataset = load_dataset(arguments.pop("data"), quiet=quiet, **options)
    if os.environ.get("RANK", "0") == "0":
        for text in dataset.remarks() if quiet else [dataset.summary()]:
            print(text, file=sys.stderr)
    return dataset
