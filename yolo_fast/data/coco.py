"""COCO: a JSON file a split, in COCO's own tree or in the split's image folder."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from yolo_fast.data import files as disk
from yolo_fast.data.dataset import DataError, clean_name
from yolo_fast.data.labels import Entry, Labels, Object, flag, number, stated_size

MAX_JSON_BYTES = 4 * 2**30


def read(root: Path, files: list[Path], jsons: list[Path]) -> Labels:
    labels = Labels("COCO")
    # COCO's own folder has keypoints and captions too, which list the same images again.
    jsons = [file for file in jsons if file.name.lower().startswith("instances")] or jsons
    if any(disk.split_named(file.stem) or disk.split_of(file, root) for file in jsons):
        splits = {file: disk.split_named(file.stem) or disk.split_of(file, root) for file in jsons}
    else:
        splits = dict.fromkeys(jsons, "train")
    images = disk.images_among(files)
    for file, split in sorted(splits.items(), key=lambda item: item[1] != "train"):  # its order of classes
        document = parse(file)
        if document is None or (split is None and "train" in splits.values()):
            labels.note("JSON files that are no split's COCO boxes, dropped", file)
            continue
        names, entries = contents(document, file, labels)
        labels.names = list(dict.fromkeys(labels.names + names))
        finder = _Finder(file, split, root, images)
        for entry in entries:
            with labels.reading():
                if image := finder.find(entry.image):
                    labels.entries.append(entry._replace(image=image, split=split or "train"))
                else:
                    labels.note("labelled images that do not exist, dropped", entry.image)
    return labels


def parse(path: Path) -> dict[str, Any] | None:
    """The file's content, or None if it is other JSON than COCO's boxes."""
    text = disk.decode(path, disk.read_bytes(path, MAX_JSON_BYTES))
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: not valid JSON ({error})") from error
    is_coco = isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()
    return document if is_coco else None


def contents(document: dict[str, Any], path: Path, labels: Labels) -> tuple[list[str], list[Entry]]:
    """The class names in the order of their ids, and the images under the names that the file gives them."""
    categories = _by_id(document, "categories", "name", path)
    order = sorted(categories, key=lambda key: (len(key), key))
    names = {key: clean_name(str(categories[key]["name"])) or key for key in order}
    entries = {
        key: Entry(
            Path(disk.as_path(str(image["file_name"]))),
            "train",
            [],
            stated_size=stated_size(image.get("height"), image.get("width")),
        )
        for key, image in _by_id(document, "images", "file_name", path).items()
    }
    spoiled = set()
    for count, annotation in enumerate(_records(document, "annotations", path), 1):
        key = _id(annotation.get("image_id"))
        try:
            where = f"{path}, annotation {count}"
            if key not in entries:
                raise DataError(f"{where}: image_id {key:.40} is not among the images")
            entries[key].objects.append(_object(annotation, names, where))
        except DataError as error:
            labels.unreadable.append(str(error))
            spoiled.add(key)
    return list(dict.fromkeys(names.values())), [entries[key] for key in entries if key not in spoiled]


def _object(annotation: dict[str, Any], names: dict[str, str], where: str) -> Object:
    category = _id(annotation.get("category_id"))
    if category not in names:
        raise DataError(f"{where}: category_id {category:.40} is not among the categories")
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise DataError(f"{where}: bbox must be [x, y, width, height], got {bbox!r:.80}")
    x, y, w, h = (number(value, where) for value in bbox)
    return Object(names[category], [x, y, x + w, y + h], crowd=flag(annotation.get("iscrowd"), where))


def _id(value: object) -> str:
    """An id as text, since 7, 7.0 and "7" all occur."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _records(document: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    records = document[key]
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise DataError(f"{path}: {key} must be a list of objects")
    return records


def _by_id(document: dict[str, Any], key: str, field: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for count, record in enumerate(_records(document, key, path), 1):
        if record.get("id") is None or not isinstance(record.get(field), str | int):
            raise DataError(f"{path}: number {count} of the {key} needs an id and a {field}")
        if found.setdefault(_id(record["id"]), record)[field] != record[field]:
            raise DataError(f"{path}: two of the {key} have the id {_id(record['id']):.40}")
    return found


class _Finder:
    """Finds a ``file_name`` by the longest tail of it that some image's path has."""

    def __init__(self, file: Path, split: str | None, root: Path, images: list[Path]) -> None:
        self._file, self._split, self._root = file, split, root
        if disk.split_of(file, root):  # another split may use the same names for other images
            images = [image for image in images if disk.split_of(image, root) == split] or images
        self._tails: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in images:
            parts = tuple(map(disk.fold, image.relative_to(root).parts))
            for start in range(len(parts)):
                self._tails[parts[start:]].append(image)

    def find(self, name: Path) -> Path | None:
        parts = tuple(map(disk.fold, name.parts[-32:]))
        tails = (parts[start:] for start in range(len(parts)))
        found = next((self._tails[tail] for tail in tails if tail in self._tails), [])
        if len(found) < 2:
            return found[0] if found else None
        merits = {
            image: (
                self._file.stem.endswith(image.parent.name),
                disk.split_of(image, self._root) == self._split,
                disk.place(image.parent) == disk.place(self._file.parent),
                image.name == name.name,
            )
            for image in found
        }
        first, second, *_ = sorted(found, key=merits.__getitem__, reverse=True)
        if merits[first] == merits[second]:
            raise DataError(f"{self._file}: {name} could be {first} or {second}")
        return first
