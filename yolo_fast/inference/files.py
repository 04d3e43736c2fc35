"""The ``detect`` command: a detector run over files, with its results written to a folder."""

import errno
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from yolo_fast import output_files
from yolo_fast.data import DataError, files, read_image
from yolo_fast.inference import drawing
from yolo_fast.inference.detector import Detector
from yolo_fast.inference.output_folder import OutputFolder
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
    with output_files.locked(Path(out), "detect"):
        folder = OutputFolder(Path(out))
        pictures = _plan_pictures(_list_images(images, folder), folder)
        folder.check([RESULTS, *pictures.values()])
        records: list[dict[str, Any]] = []
        try:
            with progress_bar("Detecting", len(pictures), quiet) as bar:
                for path, name in pictures.items():
                    records.append(
                        {"image": str(path), **_detect_file(detector, path, folder, name, nms_options)}
                    )
                    bar.update()
        finally:
            if records:
                with folder.writing(RESULTS) as partial:
                    partial.write_text(json.dumps(records, indent=1))
    return records


def _detect_file(
    detector: Detector, path: Path, folder: OutputFolder, name: str, nms_options: dict[str, Any]
) -> dict[str, Any]:
    try:
        image = read_image(path)
    except DataError as error:
        return {"error": str(error), "detections": []}
    found = detector(image, **nms_options)
    detections = [
        {"name": detector.names[label], "label": label, "score": round(score, 4), "box": box}
        for box, score, label in zip(
            found.boxes.round(2).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
    ]
    record = {"width": image.width, "height": image.height, "detections": detections}
    try:
        with folder.writing(name) as partial:
            drawing.draw(image, found, detector.names).save(partial, quality=90)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return {"error": f"{path}: its picture cannot be written ({error})", **record}
    return {"picture": name, **record}


def _list_images(images: Iterable[str | Path], folder: OutputFolder) -> list[Path]:
    paths: list[Path] = []
    for entry in map(Path, [images] if isinstance(images, str | Path) else images):
        if not entry.exists():
            raise DataError(f"{entry}: no such file or folder")
        found = [entry]
        if entry.is_dir():  # an earlier call's pictures are no input
            found = [path for path in files.images_among(files.walk(entry)) if not folder.wrote(path)]
            if not found:
                raise DataError(f"{entry}: no images in this folder")
        paths += found
    return list(dict.fromkeys(paths))


def _plan_pictures(paths: list[Path], folder: OutputFolder) -> dict[Path, str]:
    """A file name for each image's picture."""
    names: dict[Path, str] = {}
    uses: dict[str, int] = {}
    inputs = {os.path.realpath(path) for path in paths}
    for path in paths:
        stem, suffix = path.stem, path.suffix if path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
        while (key := files.fold(stem + suffix)) in uses:
            uses[key] += 1
            stem = f"{stem}-{uses[key]}"
        uses[key], names[path] = 1, stem + suffix
        if os.path.realpath(target := folder.path / names[path]) in inputs:
            raise ValueError(f"{target} would be overwritten: choose another --out")
    return names
