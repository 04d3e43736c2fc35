"""From a path to a checked data set."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from yolo_fast.data import coco, voc, yolo
from yolo_fast.data import files as disk
from yolo_fast.data.dataset import SPLITS, DataError, Dataset, Sample
from yolo_fast.data.images import read_picture, xyxy
from yolo_fast.data.labels import Entry, Labels

VALIDATION_SHARE = 0.2


def load_dataset(path: str | Path, *, skip_unreadable: bool = False) -> Dataset:
    """Read a Pascal VOC, YOLO or COCO data set from its folder, its data.yaml or its JSON file.

    Every image is decoded once. Unreadable images and labels raise one ``DataError`` that names them, or with
    ``skip_unreadable`` are left out and listed in the summary.
    """
    path = Path(os.path.abspath(Path(path).expanduser()))
    labels = _read_labels(path)
    splits = _open_images(labels)
    if not skip_unreadable:
        refuse_unreadable(path, labels.unreadable)
    for problem in labels.unreadable:
        labels.note("unreadable images or labels, dropped", problem)
    for split, samples in list(splits.items()):
        if not any(len(sample.boxes) for sample in samples):
            for sample in splits.pop(split):
                labels.note(f"images of a {split} split without any box, dropped", sample.path)
    if not splits:
        reasons = [f"{len(cases)} {reason}, such as {cases[0]}" for reason, cases in labels.notes.items()]
        raise DataError("\n  ".join([f"{path}: no image with a box was found ({labels.format})", *reasons]))
    made = "val" not in splits and sum(len(sample.boxes) > 0 for sample in splits.get("train", [])) > 1
    if made:
        splits["train"], splits["val"] = _set_aside(splits["train"])
    trained_on = {sample.path for sample in splits.get("train", [])}
    for split in ("val", "test"):
        for sample in splits.get(split, []):
            if sample.path in trained_on:
                labels.note(f"{split} images that are training images too", sample.path)
    splits = {split: splits[split] for split in SPLITS if split in splits}
    return Dataset(path, labels.format, labels.names, splits, dict(labels.notes), made)


def refuse_unreadable(path: Path, problems: list[str]) -> None:
    """Raise one error for all of a data set's bad files, if it has any."""
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - 20} more"] if problems[20:] else []
        heading = f"{path} has unreadable images or labels. Mend them, or pass --skip-unreadable:"
        raise DataError("\n  ".join([heading, *problems[:20], *more]))


def draw_validation(paths: list[Path], least: int) -> set[Path]:
    """By a hash of the files' names: the same in every format, and nearly so after images are added."""
    ranked = sorted(paths, key=lambda path: hashlib.sha256(os.fsencode(path.stem)).digest())
    return set(ranked[: max(least, round(VALIDATION_SHARE * len(paths)))])


def _read_labels(path: Path) -> Labels:
    if not path.exists():
        raise DataError(f"{path}: no such folder or file")
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return yolo.read(path.parent, path)
    if path.suffix.lower() == ".json" and path.is_file():
        root = path.parent.parent if disk.is_role(path.parent.name) else path.parent
        return coco.read(root, disk.walk(root), [path])
    files = disk.walk(path) if path.is_dir() else []
    if config := _find_config(path, files):
        return yolo.read(path, config)
    images = disk.Index(disk.images_among(files))
    xmls = disk.with_suffix(files, ".xml")
    jsons = [file for file in disk.with_suffix(files, ".json") if not images.partner(file)]
    has_texts = any(map(images.partner, disk.with_suffix(files, ".txt")))
    if any(map(images.partner, xmls)):
        return voc.read(path, files)
    if jsons and (not has_texts or any(file.name.lower().startswith("instances") for file in jsons)):
        return coco.read(path, files, jsons)
    if has_texts:
        return yolo.read(path, None)
    if xmls:
        return voc.read(path, files)
    raise DataError(
        f"{path}: found no labelled images. Expected the folder that holds both the images and their "
        "Pascal VOC XML, YOLO txt or COCO JSON files, or a data.yaml"
    )


def _find_config(root: Path, files: list[Path]) -> Path | None:
    yamls = [file for file in disk.with_suffix(files, ".yaml", ".yml") if file.parent == root]
    configs = [file for file in yamls if file.stem.lower() == "data"] or [
        file for file in yamls if "names" in disk.decode(file, disk.read_bytes(file))
    ]
    if len(configs) > 1:
        raise DataError(f"{root} has both {configs[0].name} and {configs[1].name}: give the path of one")
    return configs[0] if configs else None


def _open_images(labels: Labels) -> dict[str, list[Sample]]:
    def measure(entry: Entry) -> tuple[tuple[int, int], bool] | DataError:
        try:
            return read_picture(entry.image, long_side=1)[1:]
        except DataError as error:
            return error

    entries = sorted(labels.entries, key=lambda entry: entry.image)
    classes = {name: label for label, name in enumerate(labels.names)}
    splits: dict[str, dict[Path, Sample]] = {}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = tqdm(pool.map(measure, entries), "Checking", len(entries), leave=False, disable=None)
        for entry, result in zip(entries, results, strict=True):
            with labels.reading():
                if isinstance(result, DataError):
                    raise result
                sample = _sample(entry, *result, classes, labels)
                first = splits.setdefault(entry.split, {}).setdefault(entry.image, sample)
                if first is not sample and not all(map(np.array_equal, first[2:], sample[2:])):
                    raise DataError(f"{entry.image}: labelled twice in {entry.split}, with different boxes")
    return {split: list(samples.values()) for split, samples in splits.items()}


def _sample(
    entry: Entry, size: tuple[int, int], turned: bool, classes: dict[str, int], labels: Labels
) -> Sample:
    limits = xyxy(size)
    given = np.array([item.box for item in entry.objects], dtype=np.float64).reshape(-1, 4)
    if entry.normalised:
        given *= limits
    ordered = np.hstack([np.minimum(given[:, :2], given[:, 2:]), np.maximum(given[:, :2], given[:, 2:])])
    boxes = ordered.clip(0, limits)
    overhangs = (np.abs(boxes - ordered) > 1).any(axis=1)
    if entry.stated_size not in (None, size) and entry.objects:
        assert entry.stated_size is not None
        height, width = entry.stated_size
        if overhangs.any() or (turned and (width, height) == size):
            cause = "its EXIF orientation was ignored" if (width, height) == size else "it was resized since"
            raise DataError(
                f"{entry.image}: labelled at {width:g} x {height:g}, but it is {size[1]} x {size[0]}; "
                f"perhaps {cause}"
            )
        labels.note(
            "labels that state another size than their image's, read in the image's pixels", entry.image
        )
    has_size = (ordered[:, 2:] > ordered[:, :2]).all(axis=1)
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    for reason, cases in {
        "boxes of zero size, dropped": ~has_size,
        "boxes outside their image, dropped": has_size & ~keep,
        "boxes with swapped corners, put in order": keep & (ordered != given).any(axis=1),
        "boxes that overhang their image, clipped": keep & overhangs,
    }.items():
        for _ in range(cases.sum()):
            labels.note(reason, entry.image)
    if not entry.objects:
        labels.note("background images, without boxes", entry.image)
    kept = [item for item, stays in zip(entry.objects, keep.flat, strict=True) if stays]
    return Sample(
        entry.image,
        size,
        boxes[keep],
        np.array([classes[item.name] for item in kept], dtype=np.int64),
        np.array([item.difficult for item in kept], dtype=bool),
        np.array([item.crowd for item in kept], dtype=bool),
    )


def _set_aside(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Backgrounds are drawn apart, so that both sides get objects however many of them there are."""
    with_boxes = [sample.path for sample in samples if len(sample.boxes)]
    chosen = draw_validation(with_boxes, least=1)
    chosen |= draw_validation([sample.path for sample in samples if not len(sample.boxes)], least=0)
    return [s for s in samples if s.path not in chosen], [s for s in samples if s.path in chosen]
