"""Average precision, as Pascal VOC and COCO define it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from yolo_fast.data import Sample
from yolo_fast.extras import require
from yolo_fast.inference import ImageDetections


class VocAP(NamedTuple):
    """Each is ``[classes]``, and NaN for a class without objects."""

    all_point: np.ndarray
    eleven_point: np.ndarray


def mean(per_class: np.ndarray) -> float:
    """The mean over the classes that have objects; 0 if none has."""
    known = per_class[~np.isnan(per_class)]
    return float(known.mean()) if len(known) else 0.0


def count_objects(samples: Sequence[Sample], num_classes: int) -> np.ndarray:
    """``[classes]``: how many objects there are to find."""
    labels = [sample.labels[~(sample.difficult | sample.crowd)] for sample in samples]
    return np.bincount(np.concatenate(labels), minlength=num_classes)


def voc_ap(
    samples: Sequence[Sample], found: Sequence[ImageDetections], num_classes: int, iou_threshold: float = 0.5
) -> VocAP:
    """By VOC's own rules: a box is ``x2 - x1 + 1`` wide, and tied scores keep their order."""
    by_class = [is_hit for _, is_hit in judge_by_class(samples, found, num_classes, iou_threshold)]
    result = VocAP(np.full(num_classes, np.nan), np.full(num_classes, np.nan))
    for label, objects in enumerate(count_objects(samples, num_classes)):
        if objects:
            hits = by_class[label].cumsum()
            envelope = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
            result.all_point[label] = envelope[by_class[label] == 1].sum() / objects
            reached = np.searchsorted(10 * hits, objects * np.arange(11))  # in integers, so that 3/10 is 0.3
            result.eleven_point[label] = np.append(envelope, 0)[reached].mean()
    return result


def judge_by_class(
    samples: Sequence[Sample], found: Sequence[ImageDetections], num_classes: int, iou_threshold: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each class, the falling scores of the detections that count, and 1 for each hit or else 0."""
    verdicts = np.concatenate([_judge(*pair, iou_threshold) for pair in zip(samples, found, strict=True)])
    scores, labels = (np.concatenate([image[part] for image in found])[verdicts >= 0] for part in (1, 2))
    order, ends = np.lexsort((-scores, labels)), np.bincount(labels, minlength=num_classes).cumsum()[:-1]
    return list(
        zip(np.split(scores[order], ends), np.split(verdicts[verdicts >= 0][order], ends), strict=True)
    )


def _judge(sample: Sample, found: ImageDetections, iou_threshold: float) -> np.ndarray:
    """For each detection: 1 for a hit, 0 for a false alarm, -1 for one that does not count."""
    verdicts = np.zeros(len(found.scores), dtype=np.int64)
    if not len(sample.boxes):
        return verdicts
    a, b = found.boxes.T[:, :, None], sample.boxes.T[:, None]
    width, height = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1).clip(0)
    overlap = width * height * (found.labels[:, None] == sample.labels)
    own, theirs = ((box[2:] - box[:2] + 1).clip(1e-9).prod(axis=0) for box in (a, b))
    verdicts[(overlap / own >= iou_threshold)[:, sample.crowd].any(axis=1)] = -1
    iou = overlap / (own + theirs - overlap) * ~sample.crowd
    nearest = iou.argmax(axis=1)
    order = np.argsort(-found.scores, kind="stable")
    close = order[iou.max(axis=1)[order] >= iou_threshold]
    verdicts[close[np.unique(nearest[close], return_index=True)[1]]] = 1
    verdicts[close[sample.difficult[nearest[close]]]] = -1
    return verdicts


def coco_ap(samples: Sequence[Sample], found: Sequence[ImageDetections], num_classes: int) -> np.ndarray:
    """``[10, classes]``: AP at IoU 0.5, 0.55, ... 0.95; NaN for a class without objects."""
    library = require("faster_coco_eval", "COCO AP")
    truth: list[dict[str, Any]] = []
    guesses: list[dict[str, Any]] = []
    for image, (sample, detections) in enumerate(zip(samples, found, strict=True), 1):
        columns = sample.boxes, sample.labels, sample.difficult, sample.crowd
        for box, label, difficult, crowd in zip(*(array.tolist() for array in columns), strict=True):
            # COCO has no difficult mark, but ignores an object whose area is out of range in just that way.
            extra = {"iscrowd": int(crowd), **({"area": -1.0} if difficult else {})}
            truth.append(_annotation(len(truth) + 1, image, label, box) | extra)
        for box, score, label in zip(*(array.tolist() for array in detections), strict=True):
            guesses.append(_annotation(len(guesses) + 1, image, label, box) | {"score": score})
    common = {
        "images": [{"id": image + 1} for image in range(len(samples))],
        "categories": [{"id": label + 1} for label in range(num_classes)],
    }
    sets = [library.COCO(common | {"annotations": boxes}) for boxes in (truth, guesses)]
    evaluator = library.COCOeval_faster(*sets, "bbox")
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e18]], ["all"]
    evaluator.params.maxDets = [100]
    evaluator.evaluate()
    evaluator.accumulate()
    ap = evaluator.eval["precision"][..., 0, 0].mean(axis=1)
    return np.where(ap < 0, np.nan, ap)


def _annotation(number: int, image: int, label: int, box: list[float]) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    ids = {"id": number, "image_id": image, "category_id": label + 1}
    return ids | {"bbox": [box[0], box[1], width, height], "area": abs(width * height), "iscrowd": 0}
