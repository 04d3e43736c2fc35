"""From a path to a checked data set."""

import os
from collections.abc import Sequence
from glob import glob
from pathlib import Path
from typing import Any

from yolo_fast.data import coco, config, lists, splits, voc, words, yolo
from yolo_fast.data import files as disk
from yolo_fast.data.assemble import assemble
from yolo_fast.data.dataset import SPLITS, DataError, Dataset
from yolo_fast.data.labels import Labels
from yolo_fast.data.samples import open_samples
from yolo_fast.data.survey import Survey

Paths = str | Path | Sequence[str | Path] | None

_FORMATS = {"voc": ".xml", "coco": ".json", "yolo": ".txt"}
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def load_dataset(
    path: str | Path,
    *,
    train: Paths = None,
    val: Paths = None,
    test: Paths = None,
    labels: str | Path | None = None,
    fractions: bool = False,
    skip_unreadable: bool = False,
    quiet: bool = False,
) -> Dataset:
    """Read a Pascal VOC, YOLO or COCO data set from its folder, data.yaml, darknet .data or JSON file.

    ``train``, ``val`` and ``test`` each replace a split by folders, lists, COCO files or images, or patterns
    of them. ``labels`` is "voc", "yolo", "coco" or a folder of label files, where there are several. With
    ``fractions``, VOC's or COCO's boxes are fractions of the image.

    Every image is decoded once. Unreadable images and labels raise one ``DataError`` that names them, or with
    ``skip_unreadable`` are left out and listed in the summary.
    """
    path = _existing(path, Path(), patterns=False)[0]
    survey, file = _survey(path)
    given: splits.Sources = {}
    for split, value in zip(SPLITS, (train, val, test), strict=True):
        for each in [value] if isinstance(value, str | Path) else value or []:
            given.setdefault(split, []).extend(_existing(each, survey.root))
    labels = labels if labels is None or labels in _FORMATS else _existing(labels, survey.root, False)[0]
    stated = config.read(file, survey.root, set(given)) if file else config.NOTHING
    survey.log.note("splits that are named but do not exist, dropped", *map(Path, stated.missing.values()))
    sources = [(source, split) for split, some in (stated.sources | given).items() for source in some]
    # A file that points far away may stand in a home folder, which is not to be searched.
    if file == path and (not sources or any(survey.root in (each, *each.parents[:2]) for each, _ in sources)):
        survey.add(disk.walk(survey.root))

    # Rule 1 of docs/data.md: what the options and the data state.
    for source, split in sources:
        lists.read(survey, source, split)
    declared = stated.sources or lists.read_named(survey, set(given))
    jsons = _coco_files(survey, dict(sources))
    found, *others = _read_labels(survey, stated, labels, jsons)
    if found.format == "COCO" and not stated.sources:
        declared = _coco_splits(survey, jsons, given) | declared
    for source, split in sources:
        is_list = source.is_file() and source.stat().st_size > 0
        if not survey.listed.get(source) and (split in given or (is_list and split != "test")):
            problem = f"{source}: found none of the {split} split's images"
            raise DataError((found.unreadable | survey.log.unreadable).get(source, problem))
    parts = splits.stated(survey, declared, given)

    # Rule 2: folder names give the splits that nothing has settled.
    settled = set(SPLITS) - set(stated.missing) if stated.sources else set()
    splits.add_by_folder(survey, parts, settled | set(given), _candidates(survey, found, others))
    if found.format == "COCO" and len(parts) == 1 and not declared and not given:
        parts = {"train": parts.popitem()[1]}  # one's own boxes on the images of, say, val2017
    if "train" not in given:
        lists.refuse_unknown_keys(survey, parts, stated.unknown, set(found.annotations))
        lists.refuse_overlooked(survey, parts)
        named = words.held_out_by_name(list(parts["train"])) if parts.keys() == {"train"} else []
        survey.log.note("images named as held out, but stated to be train (see --test)", *sorted(named))

    found.absorb(survey.log)
    samples = open_samples(survey, parts, found, others, fractions, quiet)
    options: dict[str, Any] = {split: list(map(survey.name, some)) for split, some in given.items()}
    options |= {"labels": survey.name(labels) if isinstance(labels, Path) else labels, "fractions": fractions}
    return assemble(path, survey, samples, found, skip_unreadable, options)


def as_dataset(
    data: str | Path | Dataset, quiet: bool, skip_unreadable: bool = False, **options: Any
) -> Dataset:
    """A command's ``data``, which may have been read already."""
    if not isinstance(data, Dataset):
        return load_dataset(data, quiet=quiet, skip_unreadable=skip_unreadable, **options)
    if given := [name for name in options if options[name]]:
        raise ValueError(f"the data set is read already: give {given[0]} to load_dataset")
    return data


def _existing(path: str | Path, base: Path, patterns: bool = True) -> list[Path]:
    """A path that the user gave, or all that match it, under ``base`` or the working directory."""
    path = os.path.expanduser(path)
    for folder in (base, Path()):
        found = [path] if os.path.exists(folder / path) else patterns and glob(path, root_dir=folder)
        if found:
            return [Path(os.path.abspath(folder / each)) for each in sorted(found)]
    raise DataError(f"{os.path.abspath(path)}: no such folder or file")


def _survey(path: Path) -> tuple[Survey, Path | None]:
    """The files around ``path``, and the data.yaml or .data file that describes them."""
    if path.is_dir():
        files = disk.walk(path)
        return Survey(path, files), config.find(path, files)
    if path.suffix.lower() in config.SUFFIXES:
        return Survey(path.parent, []), path
    if path.suffix.lower() != ".json":
        raise DataError(f"{path}: expected a folder, a data.yaml, a .data file or a COCO JSON file")
    root = path.parents[1] if words.holds_labels(path.parent.name) else path.parent
    return Survey(root, [path, *disk.images_among(disk.walk(root))]), None


def _coco_files(survey: Survey, stated: dict[Path, str]) -> dict[Path, str | None]:
    """The JSON files to read, with their splits. Beside a training file, those without a split are left.

    One that is named like an image is of another format, such as LabelMe's.
    """
    files = [file for file in disk.with_suffix(survey.files, ".json") if not survey.namesakes(file)]
    files = [file for file in files if not file.name.lower().startswith(_OTHER_COCO_TASKS)] or files
    named = words.file_splits(files)
    chosen = {file: stated[file] for file in disk.with_suffix(stated, ".json")}
    found = {file: named.get(file) or survey.split_of(file.parent) for file in files}
    found = {file: split for file, split in found.items() if split not in chosen.values()} | chosen
    return {file: split for file, split in found.items() if split or "train" not in found.values()}


def _coco_splits(survey: Survey, jsons: dict[Path, str | None], given: splits.Sources) -> splits.Sources:
    """The COCO files of each split, among those JSON files that turned out to be COCO's."""
    jsons = {file: split for file, split in jsons.items() if file in survey.listed}
    found: splits.Sources = {}
    for file, split in jsons.items():
        if split in SPLITS:
            found.setdefault(split, []).append(file)
        elif split and len(jsons) > 1 and "train" not in given:
            raise DataError(f"the split of {file} is not known: give it to --train, --val or --test")
    return found


def _read_labels(
    survey: Survey, stated: config.Config, choice: str | Path | None, jsons: dict[Path, str | None]
) -> list[Labels]:
    """The labels in each format, the one with the most images first. A data.yaml declares YOLO's."""
    files = list(survey.files)
    if isinstance(choice, Path):
        files = [file for file in files if file.is_relative_to(choice)]
    elif choice:
        files = disk.with_suffix(files, _FORMATS[choice])
    texts = yolo.read(survey, disk.with_suffix(files, ".txt"), stated)
    if stated is not config.NOTHING and texts.annotations:
        return [texts]
    xmls = voc.read(survey, disk.with_suffix(files, ".xml"))
    found = [xmls, coco.read(survey, {file: jsons[file] for file in files if file in jsons}), texts]
    return sorted(found, key=lambda each: (-len(each.annotations), -len(each.unreadable), -len(each.notes)))


def _candidates(survey: Survey, labels: Labels, others: list[Labels]) -> dict[Path, bool]:
    """The images that folder names may put in a split, and whether each has labels.

    In YOLO data an image without them is a background, if its folder has others with them or is for images.
    """
    known = {*labels.unreadable, *(image for each in (labels, *others) for image in each.annotations)}
    folders = {image.parent for image in labels.annotations}
    images = {image: True for image in survey.images if image in known}
    for image in survey.images if labels.format == "YOLO" else ():
        if image.parent in folders or any(map(words.holds_images, survey.inside(image))):
            images.setdefault(image, False)
    return images
