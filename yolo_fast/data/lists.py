"""Lists of images, such as train.txt and VOC's ImageSets."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path, PurePosixPath

from yolo_fast.data import files as disk
from yolo_fast.data import words
from yolo_fast.data.dataset import SPLITS, DataError
from yolo_fast.data.images import image_suffixes
from yolo_fast.data.survey import Survey, voc_tree
from yolo_fast.data.yolo import NAME_FILES

_LISTS, _TABLES = (".txt", ".list", ".lst"), (".csv", ".tsv")


def read(survey: Survey, source: Path, split: str | None) -> None:
    """Put the images of a list or a folder, or the image itself, into ``survey.listed``."""
    if source.is_dir() or disk.images_among([source]):
        survey.listed[source] = disk.images_among(disk.walk(source) if source.is_dir() else [source])
        for folder in dict.fromkeys(image.parent for image in survey.listed[source]):
            survey.include(folder)
    elif source.suffix.lower() == ".json":
        survey.add([source])  # to be read with the labels
    else:
        paths = Counter(_paths(source))
        found = survey.locate(paths, source, split, survey.log)
        survey.listed[source] = list(found.values())
        repeated = (image for path, image in found.items() if paths[path] > 1)
        survey.log.note("images that a list repeats, used once", *repeated)


def _paths(file: Path) -> list[PurePosixPath]:
    """A list's lines as paths. Of a line with several columns, the image's name is taken."""
    paths, is_table = [], file.suffix.lower() in _TABLES
    for _, line in disk.read_lines(file):
        cells = re.split("[,;\t]", line) if is_table else [line.split()[0], line]
        found = [disk.as_path(cell.strip().strip("\"'")) for cell in cells]
        images = [path for path in found if path.suffix.lower() in image_suffixes()]
        paths += images[:1] or ([] if is_table else found[1:])
    paths = [path.with_suffix("") if path.suffix.lower() == ".xml" else path for path in paths]
    return list(dict.fromkeys(paths)) if is_table else paths  # a table may have a row per box


def read_named(survey: Survey, replaced: set[str]) -> dict[str, list[Path]]:
    """Read the lists that are named after a split, and give them by split. An unused one is an error."""
    others = [file for file in disk.with_suffix(survey.files, "", *_TABLES) if words.parse(file.stem)[0]]
    texts = [
        file
        for file in disk.with_suffix(survey.files, *_LISTS) + others
        if file not in survey.listed and file.name.lower() not in NAME_FILES and not survey.namesakes(file)
        if not voc_tree(file) or file.parent.name.lower() in ("main", "imagesets")
    ]
    # A VOC tree's own lists settle it. The others there, such as cat_train.txt, are for other tasks.
    in_trees = [file for file in texts if voc_tree(file) and words.is_just_a_split(file)]
    lists = _images_listed(survey, in_trees or texts)
    named, sources = words.file_splits(lists), dict[str, list[Path]]()
    has_train = {file.parent for file in named if named[file] == "train" and not words.is_trainval(file.name)}
    complete = _complete(survey, {file: images for file, images in lists.items() if file not in named})
    for file, images in lists.items():
        split = named.get(file, "")
        if (
            split in replaced
            or file in complete
            or (words.is_trainval(file.name) and file.parent in has_train)
        ):
            survey.used.add(file)
            continue
        # A split may have a list in each of several folders, as VOC's years do, if they share no image.
        others = [other for other in sources.get(split, []) if lists[other] != images]
        has_rival = any(other.parent == file.parent or lists[other] & images for other in others)
        if split in SPLITS and not has_rival:
            read(survey, file, split)
            sources.setdefault(split, []).append(file)
        elif "train" not in replaced:
            raise DataError(
                f"{file} lists images, but would go unused: choose with --train, --val and --test"
            )
    return sources


def refuse_unknown_keys(
    survey: Survey, parts: dict[str, set[Path]], keys: dict[str, list[Path]], labelled: set[Path]
) -> None:
    """Raise if a key such as ``eval:`` names some of the training images, or what may be the missing val."""
    train, unused = parts.get("train", set()) & labelled, labelled.difference(*parts.values())
    for key, sources in keys.items():
        named = set(sources)
        images = {image for image in labelled if named and named & {image, *image.parents}}
        for file in disk.with_suffix(named, *_LISTS, *_TABLES, "", ".json"):
            images.update(survey.locate(map(disk.as_path, _cells(file)), file, None).values())
        if not train <= images and (images & train or ("val" not in parts and images & unused)):
            raise DataError(f"{key} names images, but is no split: give them to --train, --val or --test")


def refuse_overlooked(survey: Survey, parts: dict[str, set[Path]]) -> None:
    """Raise if a file that was not read holds out images of the training split.

    Its name may say so, as test.json's does, or its cells, as in a table with a column of splits.
    """
    names, has_image_sets = _image_names(survey), any(map(voc_tree, survey.listed))
    for file in disk.with_suffix(survey.files, *_LISTS, *_TABLES, "", ".json"):
        is_label = survey.namesakes(file) or (file.suffix == ".txt" and survey.among_labels(file.parent))
        if file in survey.listed or is_label or (has_image_sets and voc_tree(file)):
            continue
        split = words.parse(file.stem)[0]
        is_named = split not in (None, "train", *parts)
        if not is_named and (parts.keys() != {"train"} or not file.suffix):
            continue
        cells = _cells(file)
        paths = [path for path in map(disk.as_path, cells) if disk.fold(path.name) in names]
        hits = parts.get("train", set()) & set(survey.locate(paths, file, split).values())
        splits = {words.parse(cell)[0] for cell in cells if cell.isalpha()} - {None}
        is_table = "train" in splits and len(splits) > 1 and 2 * len(hits) > len(parts.get("train", []))
        if hits and (is_named or is_table):
            option = f"--{split}" if is_named and split in SPLITS else "--val or --test"
            raise DataError(
                f"{file} holds out images that would be trained on: give a list of them to {option}, "
                "or give --train"
            )


def _cells(file: Path) -> set[str]:
    """A JSON file's strings, or another file's lines and columns."""
    try:
        lines = [line for _, line in disk.read_lines(file)]
    except DataError:  # not text
        return set()
    if file.suffix.lower() == ".json":
        return {cell for line in lines for cell in re.findall(r'"([^"]*)"', line)}
    return {cell.strip(" \"'") for line in lines for cell in (*re.split("[,;\t]", line), *line.split())}


def _image_names(survey: Survey) -> set[str]:
    return {disk.fold(name) for image in survey.images for name in (image.name, image.stem)}


def _images_listed(survey: Survey, texts: list[Path]) -> dict[Path, set[Path]]:
    """Those text files that are lists, by their name or because most lines name images, with the images."""
    names, lists = _image_names(survey), dict[Path, set[Path]]()
    for file in texts:
        must_be_text = words.is_just_a_split(file) and file.suffix == ".txt"  # any other may be anything
        with suppress(*[] if must_be_text else [DataError]):
            paths, split = _paths(file), words.parse(file.stem)[0]
            hits = sum(disk.fold(path.name) in names or path.suffix in image_suffixes() for path in paths)
            is_named = words.is_just_a_split(file) and (hits or not survey.among_labels(file.parent))
            if paths and (is_named or 2 * hits > len(paths)):
                images = set(survey.locate(paths, file, split).values())
                lists |= {file: images} if images or split else {}
    return lists


def _complete(survey: Survey, lists: dict[Path, set[Path]]) -> set[Path]:
    """Those lists that have every labelled image under their folder, and so tell nothing of splits."""
    label_files = disk.with_suffix(survey.files, ".txt", ".xml") if lists else []
    labelled = {image for file in label_files for image in survey.images_of(file)} or set(survey.images)
    counts = Counter(folder for image in labelled for folder in image.parents) if lists else Counter()
    return {file for file in lists if len(lists[file] & labelled) >= (counts[file.parent] or len(labelled))}
