"""The ``detect`` command: a detector run over files, with its results written to a folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from yolo_fast.data import DataError, files, read_image
from yolo_fast.inference import drawing
from yolo_fast.inference.detector import Detector
from yolo_fast.models import checkpoint
from yolo_fast.progress import progress_bar

RESULTS = "detections.json"


def detect_files(
    detector: Detector,
    images: Iterable[str | Path],
    out: str | Path,
    *,
    quiet: bool = False,
    **nms_options: Any,
) -> list[dict[str, Any]]:
    """Write a picture for each image, or a folder's, and detections.json into ``out``. Gives its records.

    An unreadable image gets a record with an ``error``, and stops no other.
    """
    out = Path(out)
    targets = _plan_pictures(_list_images(images, out), out)
    out.mkdir(parents=True, exist_ok=True)
    records: list[dict[str, Any]] = []
    try:
        with progress_bar("Detecting", len(targets), quiet) as bar:
            for path, target in targets.items():
                try:
                    records.append({"image": str(path), **_detect_file(detector, path, target, nms_options)})
                except DataError as error:
                    records.append({"image": str(path), "error": str(error), "detections": []})
                bar.update()
    finally:
        if records:
            checkpoint.write_atomically(out / RESULTS, json.dumps(records, indent=1).encode())
    return records


def _detect_file(detector: Detector, path: Path, target: Path, nms_options: dict[str, Any]) -> dict[str, Any]:
    image, found = read_image(path), detector(path, **nms_options)
    drawing.draw(image, found, detector.names).save(target, quality=90)
    detections = [
        {"name": detector.names[label], "label": label, "score": round(score, 4), "box": box}
        for box, score, label in zip(
            found.boxes.round(2).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
    ]
    return {"picture": target.name, "width": image.width, "height": image.height, "detections": detections}


def _list_images(images: Iterable[str | Path], out: Path) -> list[Path]:
    paths: list[Path] = []
    for entry in map(Path, [images] if isinstance(images, str | Path) else images):
        if not entry.exists():
            raise DataError(f"{entry}: no such file or folder")
        found = [entry]
        if entry.is_dir():
            found = files.images_among(files.walk(entry))
            if (out / RESULTS).exists() and not entry.samefile(
                out
            ):  # an earlier call's pictures are no input
                found = [path for path in found if not path.parent.samefile(out)]
            if not found:
                raise DataError(f"{entry}: no images in this folder")
        paths += found
    return list(dict.fromkeys(paths))


def _plan_pictures(paths: list[Path], out: Path) -> dict[Path, Path]:
    """A file for each image's picture. It replaces nothing but an earlier call's picture."""
    targets: dict[Path, Path] = {}
    uses: dict[str, int] = {}
    inputs = {os.path.realpath(path) for path in paths}
    for path in paths:
        stem, suffix = path.stem, path.suffix if path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
        while (key := files.fold(stem + suffix)) in uses:
            uses[key] += 1
            stem = f"{stem}-{uses[key]}"
        uses[key], target = 1, out / (stem + suffix)
        if target.exists() and (os.path.realpath(target) in inputs or not (out / RESULTS).exists()):
            raise ValueError(f"{target} would be overwritten: choose another --out")
        targets[path] = target
    return targets
