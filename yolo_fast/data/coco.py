"""COCO: a JSON file per split, in COCO's own tree or in the split's image folder."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from yolo_fast.data import files as disk
from yolo_fast.data.dataset import DataError
from yolo_fast.data.labels import (
    Annotation,
    Labels,
    Object,
    bounds,
    distinct,
    flag,
    number,
    rotated,
    stated_size,
)
from yolo_fast.data.survey import Survey

MAX_JSON_BYTES = 4 * 2**30


def read(survey: Survey, jsons: dict[Path, str | None]) -> Labels:
    """``jsons`` has each file's split, if it has one. The training file gives the order of the classes."""
    labels = Labels("COCO")
    for file in sorted(jsons, key=lambda file: jsons[file] != "train"):
        with labels.reading(file):
            data = disk.read_bytes(file, MAX_JSON_BYTES)
            try:
                document = json.loads(data)
            except (ValueError, RecursionError) as error:
                raise DataError(f"{file}: not valid JSON ({error})") from error
            if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
                _read_document(document, file, jsons[file], survey, labels)
    return labels


def _read_document(
    document: dict[str, Any], file: Path, split: str | None, survey: Survey, labels: Labels
) -> None:
    records, by_image = _by_id(document, "images", "file_name", file), defaultdict(list)
    for count, record in enumerate(_records(document, "annotations", file), 1):
        by_image[_id(record.get("image_id"))].append((record, f"{file}, annotation {count}"))
    if unknown := by_image.keys() - records.keys():
        key = min(unknown)
        labels.unreadable[file] = f"{by_image[key][0][1]}: image_id {key:.40} is not among the images"
    names = _names(document, file)
    labels.names = list(dict.fromkeys([*labels.names, *names.values()]))
    paths = {key: disk.as_path(str(record["file_name"])) for key, record in records.items()}
    found = survey.locate(paths.values(), file, split, labels)
    survey.listed[file] = list(found.values())
    for key, record in records.items():
        if image := found.get(paths[key]):
            with labels.reading(image):
                objects = [_object(annotation, names, where) for annotation, where in by_image[key]]
                size = stated_size(record.get("height"), record.get("width"))
                labels.add(image, Annotation(file, objects, stated_size=size))


def _names(document: dict[str, Any], file: Path) -> dict[str, str]:
    """The classes by rising id, without Roboflow's first, which is the project and has no boxes."""
    categories = _by_id(document, "categories", "name", file)
    ids = sorted(categories, key=lambda key: (len(key), key))
    if len(ids) > 1 and categories[ids[0]].get("supercategory") == "none":
        is_root = all(categories[key].get("supercategory") == categories[ids[0]]["name"] for key in ids[1:])
        if is_root and all(_id(record.get("category_id")) != ids[0] for record in document["annotations"]):
            del ids[0]
    return dict(zip(ids, distinct([str(categories[key]["name"]).strip() or key for key in ids]), strict=True))


def _object(annotation: dict[str, Any], names: dict[str, str], where: str) -> Object:
    category = _id(annotation.get("category_id"))
    bbox, polygons = annotation.get("bbox"), annotation.get("segmentation")
    if category not in names:
        raise DataError(f"{where}: category_id {category:.40} is not among the categories")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, w, h = (number(value, where) for value in bbox)
        attributes = annotation.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
        box = rotated((x, y, x + w, y + h), number(degrees or 0, f"{where}, rotation"))
    elif not bbox and polygons and isinstance(polygons, list) and all(map(_is_polygon, polygons)):
        box = bounds([number(value, where) for polygon in polygons for value in polygon])
    else:
        raise DataError(f"{where}: bbox must be [x, y, width, height], got {bbox!r:.80}")
    return Object(names[category], box, crowd=flag(annotation.get("iscrowd"), where))


def _is_polygon(points: object) -> bool:
    return isinstance(points, list) and len(points) > 0 and len(points) % 2 == 0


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
