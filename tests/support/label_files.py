"""Writes one small data set in each format and layout."""

import json

import numpy as np
from PIL import Image

NAMES = ["cat", "dog", "猫 ü"]
WIDTH, HEIGHT = 64, 48


def scenes(count=10):
    """``{stem: [(name, xyxy), ...]}``, with coordinates that are exact as fractions of the image."""
    random = np.random.default_rng(0)
    corners = random.integers(0, 8, (count, 3, 2)) * (4, 3)
    boxes = np.concatenate([corners, corners + random.integers(2, 8, (count, 3, 2)) * (4, 3)], axis=2)
    return {f"im{i}": list(zip(NAMES, boxes[i].tolist(), strict=True)) for i in range(count)}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_image(path, size=(WIDTH, HEIGHT)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "olive").save(path)
    return path


def bndbox(box):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}</bndbox>"


def voc_text(objects, extra=""):
    body = "".join(f"\n<object><name>{name}</name>{bndbox(box)}</object>" for name, box in objects)
    return f"<annotation>{extra}{body}\n</annotation>\n"


def yolo_text(objects):
    return "".join(
        f"{NAMES.index(name)} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} "
        f"{(c - a) / WIDTH} {(d - b) / HEIGHT}\n"
        for name, (a, b, c, d) in objects
    )


def coco_document(part, names=NAMES):
    boxes = [(image, name, box) for image, stem in enumerate(part) for name, box in part[stem]]
    return {
        "images": [{"id": image, "file_name": f"{stem}.jpg"} for image, stem in enumerate(part)],
        "categories": [{"id": 3 * label, "name": name} for label, name in enumerate(names)],
        "annotations": [
            {"id": i, "image_id": image, "category_id": 3 * names.index(name), "bbox": [a, b, c - a, d - b]}
            for i, (image, name, (a, b, c, d)) in enumerate(boxes)
        ],
    }


# Where an image and its labels go, and the other files.
LAYOUTS = {
    "voc tree": ("VOC2007/JPEGImages/{stem}.jpg", "VOC2007/Annotations/{stem}.xml", "VOC2007/ImageSets/Main"),
    "voc beside": ("{split}/{stem}.JPG", "{split}/{stem}.xml", None),
    "voc folders": ("{split}/images/{stem}.png", "{split}/Annotations/{stem}.XML", None),
    "yolo yaml": ("images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt", "images/{split}"),
    "yolo roboflow": ("{split}/images/{stem}.jpg", "{split}/labels/{stem}.txt", "../{split}/images"),
    "yolo bare": ("Images/{split}/{stem}.jpg", "Labels/{split}/{stem}.TXT", None),
    "yolo beside": ("{split}/{stem}.jpg", "{split}/{stem}.txt", None),
    "coco tree": ("{split}2017/{stem}.jpg", "annotations/instances_{split}2017.json", None),
    "coco folders": ("{split}/{stem}.jpg", "{split}/_annotations.coco.json", None),
}


def write(root, layout, splits):
    """``splits`` is ``{split: scenes}``."""
    image, label, other = LAYOUTS[layout]
    for split, part in splits.items():
        for stem, objects in part.items():
            put_image(root / image.format(split=split, stem=stem))
            if not layout.startswith("coco"):
                text = voc_text(objects) if layout.startswith("voc") else yolo_text(objects)
                put(root / label.format(split=split, stem=stem), text)
        if layout.startswith("coco"):
            order = NAMES if split == "train" else NAMES[::-1]
            put(root / label.format(split=split), json.dumps(coco_document(part, order), indent=1))
        if layout == "voc tree":
            put(root / other / f"{split}.txt", "\n".join(part))
    if layout.startswith("yolo") and other:
        folders = "".join(f"{split}: {other.format(split=split)}\n" for split in splits)
        put(root / "data.yaml", f"{folders}names: [{', '.join(NAMES)}]\n")
    elif layout.startswith("yolo"):
        put(root / "classes.txt", "\n".join(NAMES))
    return root


def contents(dataset):
    """As ``write`` takes it."""
    return {
        split: {
            sample.path.stem: [
                (dataset.names[label], box)
                for label, box in zip(sample.labels, sample.boxes.round(6).tolist(), strict=True)
            ]
            for sample in samples
        }
        for split, samples in dataset.splits.items()
    }
