"""Pascal VOC: an XML file an image, in a VOC tree or beside the image."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

from yolo_fast.data import files as disk
from yolo_fast.data.dataset import DataError, clean_name, name_key
from yolo_fast.data.labels import Entry, Labels, Object, flag, number, stated_size

_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,100}encoding\s*=\s*["']([\w.-]+)""")


def read(root: Path, files: list[Path]) -> Labels:
    labels = Labels("Pascal VOC")
    images = [
        image
        for image in disk.images_among(files)
        if not image.parent.name.lower().startswith("segmentation")
    ]
    index = disk.Index(images)
    pairs = {xml: index.partner(xml) for xml in disk.with_suffix(files, ".xml")}
    unclaimed = set(images) - set(pairs.values())
    trees = _image_sets(files)
    missing = {(tree, stem) for tree, listed in trees.items() for stem in listed}
    for xml, image in pairs.items():
        tree = next((folder for folder in xml.parents if folder in trees), None)
        if tree is None:
            splits = [disk.split_of(xml, root) or "train"]
        else:
            splits = trees[tree].get(disk.fold(xml.stem), [])
            missing.discard((tree, disk.fold(xml.stem)))
        if not splits:
            labels.note("images in no split file, dropped", image or xml)
            continue
        with labels.reading():
            annotation = parse(xml)
            if image is None:  # only now is <filename> believed: it goes stale when files are renamed
                named = index.partner(xml.parent / disk.as_path(annotation.findtext("filename") or "-").name)
                image = named if named in unclaimed else None
            if image is None:
                labels.note("label files without an image, dropped", xml)
                continue
            unclaimed.discard(image)
            size = stated_size(annotation.findtext("size/height"), annotation.findtext("size/width"))
            found = objects(annotation, xml)
            labels.entries += [Entry(image, split, found, stated_size=size) for split in splits]
    for image in sorted(unclaimed):
        labels.note("images without a label file, dropped", image)
    for _, stem in sorted(missing):
        labels.note("entries of a split file without a label file, dropped", stem)
    _settle_names(labels)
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


def objects(annotation: ElementTree.Element, path: Path) -> list[Object]:
    """An annotation's objects, without their parts. Coordinates are taken as they are written."""
    found = []
    for count, element in enumerate(annotation.findall("object") + annotation.findall("objects/object"), 1):
        where = f"{path}, object {count}"
        name = clean_name(element.findtext("name") or "")
        if not name:
            raise DataError(f"{where}: no <name>")
        box = [
            number(element.findtext(f"bndbox/{tag}"), f"{where}, <{tag}>")
            for tag in ("xmin", "ymin", "xmax", "ymax")
        ]
        found.append(Object(name, box, flag(element.findtext("difficult"), f"{where}, <difficult>")))
    return found


def _image_sets(files: list[Path]) -> dict[Path, dict[str, list[str]]]:
    """The split lists of each VOC tree that has them, by the tree's folder."""
    lists = defaultdict(list)
    for file in disk.with_suffix(files, ".txt"):
        folders = [part.lower() for part in file.parts[-3:-1]]
        depth = 2 if folders == ["imagesets", "main"] else 1 if folders[-1:] == ["imagesets"] else 0
        lists[file.parents[depth]].append(file)
    return {tree: listed for tree, found in lists.items() if (listed := disk.split_lists(found))}


def _settle_names(labels: Labels) -> None:
    """VOC's names are typed for each box. Those that differ in case take the commonest spelling."""
    counts = Counter(item.name for entry in labels.entries for item in entry.objects)
    spelling: dict[str, str] = {}
    for name, _ in counts.most_common():
        spelling.setdefault(name_key(name), name)
    for entry in labels.entries:
        for i, item in enumerate(entry.objects):
            name = spelling[name_key(item.name)]
            if name != item.name:
                labels.note(f"boxes named {item.name!r}, read as {name!r}", entry.image)
                entry.objects[i] = item._replace(name=name)
    labels.names = [spelling[key] for key in sorted(spelling)]
