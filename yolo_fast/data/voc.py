"""Pascal VOC: an XML file per image, in a VOC tree or beside the image."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from yolo_fast.data import files as disk
from yolo_fast.data.dataset import DataError, clean_name, name_key
from yolo_fast.data.labels import Annotation, Labels, Object, bounds, flag, number, rotated, stated_size
from yolo_fast.data.survey import Survey

_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,100}encoding\s*=\s*["']([\w.-]+)""")


def read(survey: Survey, xmls: list[Path]) -> Labels:
    labels = Labels("Pascal VOC")
    pairs = {xml: survey.images_of(xml) for xml in xmls}
    paired = {image for images in pairs.values() for image in images}
    for xml, images in pairs.items():
        if len(images) != 1:  # only now is <filename> believed: it goes stale when files are renamed
            with suppress(DataError):
                named = xml.parent / disk.as_path(parse(xml).findtext("filename") or "-").name
                images = images or [image for image in survey.images_of(named) if image not in paired]
                images = [image for image in images if image.name == named.name] or images
        for image in images:
            with labels.reading(image):
                root = parse(xml)
                size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
                labels.add(image, Annotation(xml, objects(root, xml), stated_size=size))
    _unify_spellings(labels)
    return labels


def parse(path: Path) -> ElementTree.Element:
    """The ``<annotation>`` of an XML file, with its tags in lower case and without namespaces."""
    data = disk.read_bytes(path)
    declared = _DECLARED.match(data)  # expat itself cannot read GBK, Shift JIS and their like
    text = disk.decode(path, data, declared[1].decode() if declared else None)
    if "<!ENTITY" in text:
        raise DataError(f"{path}: XML entities are not supported")
    try:
        root = ElementTree.fromstring(text.strip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{path}: not valid XML ({error})") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"{path}: expected Pascal VOC's <annotation>, got <{root.tag:.40}>")
    return root


def objects(root: ElementTree.Element, path: Path) -> list[Object]:
    elements = root.findall("object") + root.findall("objects/object")
    return [_object(element, f"{path}, object {count}") for count, element in enumerate(elements, 1)]


def _object(element: ElementTree.Element, where: str) -> Object:
    """An object without its parts. Coordinates are taken as they are written."""
    name = clean_name(element.findtext("name") or "")
    if not name:
        raise DataError(f"{where}: no <name>")
    points = [point for point in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", point.tag)]
    xs, ys = ([point.text for point in points if point.tag[0] == axis] for axis in "xy")
    if element.find("bndbox") is None and len(xs) == len(ys) > 0:
        box = bounds([number(value, where) for point in zip(xs, ys, strict=True) for value in point])
    else:
        tags = ("xmin", "ymin", "xmax", "ymax")
        x1, y1, x2, y2 = (number(element.findtext(f"bndbox/{tag}"), f"{where}, <{tag}>") for tag in tags)
        degrees = element.findtext("attributes/attribute[name='rotation']/value") or 0
        box = rotated((x1, y1, x2, y2), number(degrees, f"{where}, rotation"))
    return Object(name, box, flag(element.findtext("difficult"), f"{where}, <difficult>"))


def _unify_spellings(labels: Labels) -> None:
    """VOC's names are typed for each box. Those that differ in case take the commonest spelling."""
    lists = [(image, item.objects) for image, items in labels.annotations.items() for item in items]
    spelling: dict[str, str] = {}
    for name, _ in Counter(item.name for _, found in lists for item in found).most_common():
        spelling.setdefault(name_key(name), name)
    for image, found in lists:
        for i, item in enumerate(found):
            if (name := spelling[name_key(item.name)]) != item.name:
                labels.note(f"boxes named {item.name!r}, read as {name!r}", image)
                found[i] = item._replace(name=name)
    labels.names = [spelling[key] for key in sorted(spelling)]
