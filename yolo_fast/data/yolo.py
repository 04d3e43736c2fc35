"""YOLO: a text file an image, of ``class cx cy w h`` in fractions of it, with or without a data.yaml."""

import os
from pathlib import Path

from yolo_fast.data import files as disk
from yolo_fast.data.dataset import DataError, clean_name
from yolo_fast.data.labels import Entry, Labels, Object, number
from yolo_fast.extras import require

MAX_CLASSES = 100_000
MAX_YAML_BYTES = 2 * 2**20

_NAME_FILES = ("classes.txt", "_darknet.labels")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read(root: Path, config: Path | None) -> Labels:
    """The data set under ``root``. ``config`` is its YAML file, which may point elsewhere."""
    labels = Labels("YOLO")
    settings = _read_config(config) if config else {}
    images = _configured_images(config, settings, labels) if config else []
    if images:
        files = _files_around({image.parent for image, _ in images})
    else:
        files = disk.walk(root)
        images = _found_images(root, files, labels)
    texts = disk.with_suffix(files, ".txt")
    names = (config and _configured_names(config, settings)) or _found_names(files)
    columns = 5 if "kpt_shape" in settings else None  # keypoints follow the box, and would pass for a polygon
    index = disk.Index(texts)
    paired = {image: index.partner(image) for image in [*disk.images_among(files), *dict(images)]}
    for image, split in images:
        with labels.reading():
            text = paired[image]
            labels.entries.append(
                Entry(image, split, objects(text, names, columns) if text else [], normalised=True)
            )
    places = {disk.place(image.parent) for image, _ in images}
    for text in sorted(set(texts) - set(paired.values())):
        is_list = text.name.lower() in _NAME_FILES or disk.split_named(text.stem)
        if disk.place(text.parent) in places and not is_list:
            labels.note("label files without an image, dropped", text)
    if names is None:
        highest = max((int(item.name) for entry in labels.entries for item in entry.objects), default=-1)
        names = [str(label) for label in range(highest + 1)]
    labels.names = list(dict.fromkeys(names))
    return labels


def objects(path: Path, names: list[str] | None, columns: int | None = None) -> list[Object]:
    """A label file's boxes, or its polygons' bounds. Without ``names``, a class is named by its number."""
    found = []
    for line_number, line in disk.read_lines(path):
        where = f"{path}, line {line_number}"
        words = line.partition("#")[0].split()[:columns]
        if not words:
            continue
        if len(words) < 5 or len(words) % 2 == 0:
            hint = " (a sixth column is a saved prediction's score)" if len(words) == 6 else ""
            raise DataError(
                f"{where}: expected 'class cx cy w h' or a polygon, separated by spaces, "
                f"got {len(words)} columns{hint}"
            )
        label, *values = (number(word, where) for word in words)
        count = MAX_CLASSES if names is None else len(names)
        if not label.is_integer() or not 0 <= label < count:
            raise DataError(f"{where}: expected a class from 0 to {count - 1}, got {words[0]:.40}")
        if not all(-1 <= value <= 2 for value in values):
            raise DataError(f"{where}: coordinates must be fractions of the image, not pixels")
        if len(values) == 4:
            cx, cy, w, h = values
            box = [cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2]
        else:
            box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        found.append(Object(str(int(label)) if names is None else names[int(label)], box))
    return found


def _read_config(path: Path) -> dict[str, object]:
    yaml = require("yaml", f"reading {path.name}")
    text = disk.decode(path, disk.read_bytes(path, MAX_YAML_BYTES))
    try:
        # BaseLoader builds only strings, lists and dicts, so classes named "no" or "007" stay as written.
        settings = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise DataError(f"{path}: not valid YAML ({error})") from error
    if not isinstance(settings, dict):
        raise DataError(f"{path}: expected the keys names, train and val")
    return {key.lower(): value for key, value in settings.items() if value not in ("", "~", "null", "None")}


def _configured_names(config: Path, settings: dict[str, object]) -> list[str] | None:
    names = settings.get("names")
    if names is None:
        return None
    if isinstance(names, str):
        return disk.read_names(config.parent / disk.as_path(names))
    if isinstance(names, dict):
        numbered = {number(key, f"{config}, names"): name for key, name in names.items()}
        if not all(key.is_integer() and 0 <= key < MAX_CLASSES for key in numbered):
            raise DataError(f"{config}: the keys of names must be classes from 0 to {MAX_CLASSES - 1}")
        names = [numbered.get(label, str(label)) for label in range(int(max(numbered, default=-1)) + 1)]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise DataError(f"{config}: names must be a list of class names, or a mapping from numbers to them")
    return [clean_name(name) or str(label) for label, name in enumerate(names)]


def _found_names(files: list[Path]) -> list[str] | None:
    lists = {
        file: disk.read_names(file)
        for file in files
        if file.name.lower() in _NAME_FILES or file.suffix.lower() == ".names"
    }
    longest = max(lists, key=lambda file: len(lists[file]), default=None)
    if longest is None:
        return None
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise DataError(f"{file} and {longest} list different classes")
    return lists[longest]


def _configured_images(config: Path, settings: dict[str, object], labels: Labels) -> list[tuple[Path, str]]:
    """The images of the folders and list files that the YAML names, with their splits."""
    base = settings.get("path", ".")
    if not isinstance(base, str):
        raise DataError(f"{config}: path must be a folder")
    bases = [config.parent / disk.as_path(base), config.parent]
    images = []
    for key, split in _SPLIT_KEYS.items():
        value = settings.get(key, [])
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise DataError(f"{config}: {key} must be a folder, a list file, or a list of them")
            source = _locate(entry, bases)
            if source is None and split == "test":
                labels.note("test folders that do not exist, dropped", entry)
            elif source is None:
                raise DataError(f"{config}: {key} is {entry!r:.200}, which is not in {bases[0]}")
            elif source.is_dir():
                images += [(image, split) for image in disk.images_among(disk.walk(source))]
            else:
                for line_number, line in disk.read_lines(source):
                    if image := _locate(line, [source.parent, *bases]):
                        images.append((image, split))
                    else:
                        labels.unreadable.append(f"{source}, line {line_number}: no such image: {line:.200}")
    return list(dict.fromkeys(images))


def _locate(entry: str, bases: list[Path]) -> Path | None:
    """Where a path or its tail points: exports often keep a stray ``../`` or their author's folders."""
    parts = list(disk.as_path(entry).parts)
    inside = [part for part in parts if part not in ("..", "/")]
    # "../train/images" means this data set's own folder, even if a neighbour has one of that name.
    tails = [inside, parts] if parts[:1] == [".."] else [parts]
    tails += [inside[start:] for start in range(max(0, len(inside) - 8), len(inside) - 1)]
    paths = (Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases)
    return next((path for path in paths if os.path.exists(path)), None)


def _files_around(folders: set[Path]) -> list[Path]:
    """The files in these image folders, and in their twins under ``labels``."""
    twins = set(folders)
    for folder in folders:
        role = next((parent for parent in [folder, *folder.parents] if disk.is_role(parent.name)), None)
        if role is not None:
            siblings = (path for path in role.parent.iterdir() if disk.is_role(path.name))
            twins.update(sibling / folder.relative_to(role) for sibling in siblings)
        twins.add(folder / "labels")
    return [file for twin in sorted(twins) if twin.is_dir() for file in sorted(twin.glob("[!.]*"))]


def _found_images(root: Path, files: list[Path], labels: Labels) -> list[tuple[Path, str]]:
    """The images under ``root``, split by their folders or by lists such as train.txt."""
    index = disk.Index(disk.with_suffix(files, ".txt"))
    candidates = disk.images_among(files)
    labelled = {image.parent for image in candidates if index.partner(image)}
    at_root = [file for file in files if file.parent == root]
    beside = disk.Index(disk.images_among(at_root))
    listed = disk.split_lists(file for file in at_root if not beside.partner(file))
    images = []
    for image in candidates:
        split = disk.split_of(image, root)
        splits = [split] if split else listed.get(disk.fold(image.stem), []) if listed else ["train"]
        if image.parent not in labelled and not any(map(disk.is_role, image.relative_to(root).parts)):
            labels.note("images in a folder without labels, dropped", image)
        elif not splits:
            labels.note("images in no split file, dropped", image)
        else:
            images += [(image, split) for split in splits]
    return images
