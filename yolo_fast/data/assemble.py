"""From the samples that were read to a data set, with its validation split and its notes."""

from pathlib import Path
from typing import Any

from yolo_fast.data import files as disk
from yolo_fast.data import words
from yolo_fast.data.copies import Copies
from yolo_fast.data.dataset import SPLITS, DataError, Dataset, Sample
from yolo_fast.data.images import UNSUPPORTED
from yolo_fast.data.labels import Labels
from yolo_fast.data.splits import set_aside
from yolo_fast.data.survey import Survey, voc_tree
from yolo_fast.data.yolo import NAME_FILES

Parts = dict[str, list[Sample]]  # by split


def assemble(
    path: Path, survey: Survey, parts: Parts, labels: Labels, skip_unreadable: bool, options: dict[str, Any]
) -> Dataset:
    problems = list(dict.fromkeys(labels.unreadable.values()))
    if problems and not skip_unreadable:
        heading = f"{path} has unreadable images or labels. Mend them, or pass --skip-unreadable:"
        more = [f"and {len(problems) - 20} more"] if problems[20:] else []
        raise DataError("\n  ".join([heading, *problems[:20], *more]))
    _note_unused(survey, parts, labels)
    for split in list(parts):
        if not any(len(sample.labels) for sample in parts[split]):
            labels.note(f"images of a {split} split without any box, dropped", *_paths(parts.pop(split)))
    made = "val" not in parts and sum(len(sample.labels) > 0 for sample in parts.get("train", [])) > 1
    parts = _with_copies_noted(parts, made, labels)
    notes = {reason: list(map(survey.name, files)) for reason, files in labels.notes.items()}
    notes |= {"unreadable images or labels, dropped": problems} if problems else {}
    dataset = Dataset(path, labels.format, labels.names, parts, notes, made, options)
    if not parts:
        expected = "Expected images with Pascal VOC XML, YOLO txt or COCO JSON files, or a data.yaml"
        heading = f"{path}: no image with a box was found. {expected}"
        raise DataError("\n  ".join([heading, *dataset.remarks()]))
    return dataset


def _with_copies_noted(parts: Parts, make_validation: bool, labels: Labels) -> Parts:
    """The splits in their order. ``parts`` has the training split first, if it has one."""
    samples = [sample for part in parts.values() for sample in part]
    copies, position = Copies(samples), {sample.path: at for at, sample in enumerate(samples)}
    if make_validation:
        parts["train"], parts["val"] = set_aside(parts["train"], copies.groups())
    for earlier, name, later in (("train", "training", ["val", "test"]), ("val", "val", ["test"])):
        is_copy = copies.of([position[image] for image in _paths(parts.get(earlier, []))])
        for split in later:
            twice = [image for image in _paths(parts.get(split, [])) if is_copy[position[image]]]
            labels.note(f"{split} images that are {name} images too, or copies of them", *twice)
    return {split: parts[split] for split in SPLITS if split in parts}


def _note_unused(survey: Survey, parts: Parts, labels: Labels) -> None:
    """Every image and label file that gave no sample gets a note."""
    used = {*labels.unreadable, *survey.used, *survey.listed}
    used.update(image for part in parts.values() for image in _paths(part))
    used.update(each.source for some in labels.annotations.values() for each in some)
    unused = [
        file for file in survey.files if file not in used and not (voc_tree(file) and file.suffix == ".txt")
    ]
    for image in disk.images_among(unused):
        reason = "in no split" if image in labels.annotations else "without labels"
        labels.note(f"images {reason}, dropped", image)
    labels.note("images that Pillow cannot open, dropped", *disk.with_suffix(unused, *UNSUPPORTED))
    for file in disk.with_suffix(unused, ".txt", ".xml", ".json"):
        images = survey.namesakes(file)
        if images and labels.unreadable.keys().isdisjoint(images):
            labels.note("label files that were not read, dropped", file)
        elif not images and not file.name.lower().startswith(("readme", "licen", *NAME_FILES)):
            is_named = words.parse(file.stem)[0] and not survey.among_labels(file.parent)
            is_list = is_named or file.suffix.lower() == ".json"
            reason = "lists or JSON files that were not read" if is_list else "label files without an image"
            labels.note(f"{reason}, dropped", file)


def _paths(samples: list[Sample]) -> list[Path]:
    return [sample.path for sample in samples]
