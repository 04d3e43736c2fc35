"""Writes single images, label files and lists, from which a test lays out a data set."""

import json
import os
from pathlib import Path

import numpy as np
from label_files import put, voc_text
from PIL import Image

ROW = "0 0.5 0.5 0.5 0.5\n"
BOX = [16, 12, 48, 36]  # that row on a 64 x 48 image


def photo(path, size=(64, 48), **options):
    """Blotches of its own for each path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(list(os.fsencode(path))).integers(0, 255, (9, 12, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR).save(path, **options)
    return Path(path)


def text(path, content):
    return put(Path(path), content)


def pairs(image, label=None, numbers=range(3), row=ROW):
    """Images and label files from patterns, in which ``{}`` stands for a number. Gives the images."""
    for number in numbers if label else ():
        text(label.format(number), voc_text([("nut", BOX)]) if label.endswith(".xml") else row)
    return [photo(image.format(number)).as_posix() for number in numbers]


def yolo(folder="", numbers=range(3), row=ROW):
    return pairs(f"images/{folder}/{{}}.jpg", f"labels/{folder}/{{}}.txt", numbers, row)


def listing(path, images, prefix=""):
    text(path, "".join(f"{prefix}{image}\n" for image in images))
    return images


def coco(path, images, name=lambda image: Path(image).name, categories=None, **fields):
    document = {
        "images": [
            {"id": i, "file_name": name(image), "width": 64, "height": 48} for i, image in enumerate(images)
        ],
        "annotations": [
            {"id": i, "image_id": i, "category_id": 1, "bbox": [16, 12, 32, 24], **fields}
            for i in range(len(images))
        ],
        "categories": categories or [{"id": 1, "name": "nut"}],
    }
    text(path, json.dumps(document))
    return images
