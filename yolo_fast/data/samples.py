"""Opening a data set's images, and checking their boxes against them."""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from yolo_fast.data import copies
from yolo_fast.data.dataset import SPLITS, DataError, Sample
from yolo_fast.data.images import read_picture, xyxy
from yolo_fast.data.labels import Annotation, Labels
from yolo_fast.data.survey import Survey
from yolo_fast.progress import progress_bar


def decode_all(images: list[Path], log: Labels, quiet: bool) -> Iterator[tuple[Sample, bool]]:
    """Each readable image as a sample without boxes, and whether its EXIF orientation swaps its sides."""

    def decode(image: Path) -> tuple[Sample, bool] | DataError:
        try:
            picture = read_picture(image, copies.DECODED_SIDE, aligned=True)
        except DataError as error:
            return error
        checksum = zlib.crc32(image.read_bytes())
        empty = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0, bool)
        thumbnail = copies.thumbnail(picture, image, checksum)
        return Sample(image, picture.size, *empty, thumbnail, checksum), picture.turned

    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        progress_bar("Checking", len(images), quiet) as bar,
    ):
        for image, result in zip(images, pool.map(decode, images), strict=True):
            bar.update()
            if isinstance(result, DataError):
                log.unreadable[image] = str(result)
            else:
                yield result


def open_samples(
    survey: Survey,
    parts: dict[str, set[Path]],
    labels: Labels,
    others: list[Labels],
    fractions: bool,
    quiet: bool,
) -> dict[str, list[Sample]]:
    """The samples of each split. The labels in ``others`` are in other formats, and must not contradict."""
    wanted = set().union(*parts.values())
    for image in set(survey.images) - wanted:  # a bad file outside the splits stops nothing
        labels.unreadable.pop(image, None)
    labelled = {image for each in (labels, *others) for image in each.annotations}
    images = [image for image in wanted if image in labelled or _is_background(image, survey, labels)]
    images = sorted(set(images) - labels.unreadable.keys(), key=lambda image: image.parts)
    classes = {name: label for label, name in enumerate(labels.names)}
    samples, first_labelled = [], dict[Path, Sample]()
    for bare, turned in decode_all(images, labels, quiet):
        annotation = _only_annotation(bare, labels, others)
        source = annotation.source
        if source == bare.path and labels.format != "YOLO":
            continue
        # a.txt may serve both a.jpg and a.png only if they are one photo.
        first = bare if labels.format == "COCO" else first_labelled.setdefault(source, bare)
        if first is not bare and not copies.Copies([first, bare]).of([0]).all():
            problem = f"{source} could label {first.path} or {bare.path}: rename one"
            labels.unreadable |= {first.path: problem, bare.path: problem}
        with labels.reading(bare.path):
            annotation = annotation._replace(normalised=annotation.normalised or fractions)
            samples.append(_with_boxes(bare, turned, annotation, classes, labels))
    samples = [sample for sample in samples if sample.path not in labels.unreadable]
    return {split: [s for s in samples if s.path in parts[split]] for split in SPLITS if parts.get(split)}


def _only_annotation(bare: Sample, labels: Labels, others: list[Labels]) -> Annotation:
    """An image's annotations must agree. Without any it gets an empty one, whose source is the image."""
    image = bare.path
    first, *more = labels.annotations.get(image) or [Annotation(image, [])]
    for other in [*more, *(each for kind in others for each in kind.annotations.get(image, []))]:
        if _agree(first, other, bare.size):
            continue
        if other.source != first.source:
            source = f"the {labels.format} files" if first.source == image else first.source
            raise DataError(
                f"{image} is labelled differently in {source} and {other.source}: choose with --labels"
            )
        labels.unreadable[image] = f"{first.source}: {image.name} is labelled twice, with different boxes"
    return first


def _is_background(image: Path, survey: Survey, labels: Labels) -> bool:
    """An image without a YOLO txt is one, unless it may be a mask or a stray copy of a labelled image."""
    has_twin = any(other in labels.annotations for other in survey.namesakes(image))
    return labels.format == "YOLO" and not has_twin and not survey.among_labels(image.parent)


def _pixels(annotation: Annotation, size: tuple[int, int]) -> np.ndarray:
    boxes = np.array([item.box for item in annotation.objects], dtype=np.float64).reshape(-1, 4)
    return boxes * xyxy(size) if annotation.normalised else boxes


def _agree(a: Annotation, b: Annotation, size: tuple[int, int]) -> bool:
    """Whether two label files have the same boxes, but for what converting between formats loses."""
    if len(a.objects) != len(b.objects):  # a converter may have left out the difficult boxes and crowds
        a = a._replace(objects=[item for item in a.objects if not item.difficult and not item.crowd])
        b = b._replace(objects=[item for item in b.objects if not item.difficult and not item.crowd])
    names = [sorted(item.name for item in each.objects) for each in (a, b)]
    if a.source.suffix == b.source.suffix and names[0] != names[1]:
        return False
    first, second = (np.sort(_pixels(each, size).clip(0, xyxy(size)), axis=0) for each in (a, b))
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=2)


def _with_boxes(
    bare: Sample, turned: bool, annotation: Annotation, classes: dict[str, int], labels: Labels
) -> Sample:
    image, size, given = bare.path, bare.size, _pixels(annotation, bare.size)
    if not annotation.objects:
        labels.note("background images, without boxes", image)
        return bare
    if not annotation.normalised and np.abs(given).max() < 1.5 and (given % 1).any():
        raise DataError(
            f"{annotation.source}: the boxes of {image.name} are fractions, not pixels: pass --fractions"
        )
    ordered = np.hstack([np.minimum(given[:, :2], given[:, 2:]), np.maximum(given[:, :2], given[:, 2:])])
    boxes = ordered.clip(0, xyxy(size))
    overhangs = (np.abs(boxes - ordered) > 1).any(axis=1)
    if annotation.stated_size and annotation.stated_size != size:
        height, width = annotation.stated_size
        if overhangs.any() or (turned and (width, height) == size):
            cause = "its EXIF orientation was ignored" if (width, height) == size else "it was resized since"
            raise DataError(
                f"{image}: labelled at {width:g} x {height:g}, but it is {size[1]} x {size[0]}; "
                f"perhaps {cause}"
            )
        labels.note("labels that state another size than their image's, read in the image's pixels", image)
    has_size = (ordered[:, 2:] > ordered[:, :2]).all(axis=1)
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    kept = [item for item, stays in zip(annotation.objects, keep.flat, strict=True) if stays]
    unique = {item: at for at, item in enumerate(dict.fromkeys(kept))}
    written = np.array([unique[item] for item in kept], dtype=np.int64)
    for reason, count in {
        "boxes of zero size, dropped": (~has_size).sum(),
        "boxes outside their image, dropped": (has_size & ~keep).sum(),
        "boxes with swapped corners, put in order": (keep & (ordered != given).any(axis=1)).sum(),
        "boxes that overhang their image, clipped": (keep & overhangs).sum(),
        "repeated boxes, used once": len(kept) - len(unique),
    }.items():
        labels.note(reason, *[image] * count)
    return bare._replace(
        boxes=boxes[keep][np.unique(written, return_index=True)[1]],
        labels=np.array([classes[item.name] for item in unique], dtype=np.int64),
        difficult=np.array([item.difficult for item in unique], dtype=bool),
        crowd=np.array([item.crowd for item in unique], dtype=bool),
        written=written if len(kept) > len(unique) else None,
    )
