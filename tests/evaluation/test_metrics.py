"""Average precision against published figures, and on cases small enough to work out."""

import json
from pathlib import Path

import numpy as np
import pytest

from yolo_fast.data import Sample, voc
from yolo_fast.evaluation import metrics
from yolo_fast.evaluation.curves import score_curves
from yolo_fast.inference import ImageDetections


def sample(boxes, labels=None, difficult=(), crowd=()):
    boxes, places = np.array(boxes, float).reshape(-1, 4), np.arange(len(boxes))
    labels = np.array([0] * len(boxes) if labels is None else labels, np.int64)
    return Sample(Path(), (1000, 1000), boxes, labels, np.isin(places, difficult), np.isin(places, crowd))


def found(boxes, scores=None, labels=None):
    scores = np.linspace(0.9, 0.5, len(boxes)) if scores is None else np.array(scores, float)
    return ImageDetections(sample(boxes).boxes, scores, sample(boxes, labels).labels)


def corners(box):
    x, y, width, height = map(float, box)
    return [x, y, x + width, y + height]


def read_oracle(truth_folder, found_folder, as_box):
    def rows(path):
        if path.suffix == ".xml":
            return [[item.name, *item.box] for item in voc.objects(voc.parse(path), path)]
        return (
            [line.split() for line in path.read_text().splitlines() if line.strip()] if path.exists() else []
        )

    pairs = [(rows(path), rows(found_folder / f"{path.stem}.txt")) for path in sorted(truth_folder.iterdir())]
    names = sorted({row[0] for pair in pairs for part in pair for row in part})
    samples = [sample([as_box(r[1:5]) for r in part], [names.index(r[0]) for r in part]) for part, _ in pairs]
    guesses = [
        found([as_box(r[2:]) for r in part], [r[1] for r in part], [names.index(r[0]) for r in part])
        for _, part in pairs
    ]
    return samples, guesses, len(names)


@pytest.mark.parametrize(
    ("name", "truth", "guesses", "iou", "eleven_point", "all_point", "tolerance"),
    [
        ("padilla_case1", "gts", "dets", 0.3, 0.268398, 0.245687, 5e-7),
        ("padilla_cats", "gts_vocpascal_format", "dets_classname_abs_xyx2y2", 0.5, 0.8864, 0.8958, 5e-5),
        ("padilla_cats", "gts_vocpascal_format", "dets_classname_abs_xyx2y2", 0.75, 0.4924, 0.5097, 5e-5),
        ("cartucho", "ground-truth", "detection-results", 0.5, None, 0.3105, 5e-5),
    ],
)
def test_published_voc_figures(data_dir, name, truth, guesses, iou, eleven_point, all_point, tolerance):
    root = data_dir / "map_oracles" / name
    ap = metrics.voc_ap(*read_oracle(root / truth, root / guesses, corners if truth == "gts" else list), iou)
    assert metrics.mean(ap.all_point) == pytest.approx(all_point, abs=tolerance)
    assert eleven_point is None or metrics.mean(ap.eleven_point) == pytest.approx(eleven_point, abs=tolerance)


def test_published_coco_figures(data_dir):
    pytest.importorskip("faster_coco_eval")
    guesses, truth = (
        json.loads(path.read_text()) for path in sorted((data_dir / "map_oracles/coco100").iterdir())
    )
    samples, detections = [], []
    for image in sorted(image["id"] for image in truth["images"]):
        a, b = (
            [item for item in items if item["image_id"] == image] for items in (truth["annotations"], guesses)
        )
        crowd = [i for i, item in enumerate(a) if item["iscrowd"]]
        samples.append(sample([corners(x["bbox"]) for x in a], [x["category_id"] for x in a], crowd=crowd))
        detections.append(
            found([corners(x["bbox"]) for x in b], *([x[k] for x in b] for k in ("score", "category_id")))
        )
    ap = metrics.coco_ap(samples, detections, 91)
    figures = [metrics.mean(part) for part in (ap.mean(axis=0), ap[0], ap[5])]
    assert figures == pytest.approx([0.503647, 0.696973, 0.571667], abs=5e-7)


A, B, FAR, REGION = [0, 0, 50, 50], [100, 100, 200, 200], [500, 500, 550, 550], [100, 100, 400, 400]


@pytest.mark.parametrize("kind", ["voc", "coco"])
@pytest.mark.parametrize(
    ("truth", "boxes", "expected"),
    [
        (sample([A]), [A], 1),
        (sample([A]), [], 0),
        (sample([A]), [FAR, A, A], 0.5),
        (sample([A, B], difficult=[1]), [A], 1),
        (sample([A, B], difficult=[1]), [B, A], 1),
        (sample([A, REGION], difficult=[1]), [B, A], 0.5),
        (sample([A, REGION], crowd=[1]), [B, [300, 300, 350, 350], A], 1),
        (sample([A, REGION], crowd=[1]), [FAR, A], 0.5),
    ],
    ids=[
        "perfect",
        "none",
        "false",
        "difficult missed",
        "difficult hit",
        "in difficult",
        "in crowd",
        "by crowd",
    ],
)
def test_small_cases(kind, truth, boxes, expected):
    arguments = [truth, sample([])], [found(boxes), found([])], 2
    if kind == "coco":
        pytest.importorskip("faster_coco_eval")
    for ap in metrics.voc_ap(*arguments) if kind == "voc" else metrics.coco_ap(*arguments):
        np.testing.assert_allclose(ap, [expected, np.nan])


def squares(*places):
    return [[100 * place, 0, 100 * place + 50, 50] for place in places]


def test_the_best_f1_is_halfway_between_the_scores_that_it_parts():
    """Keeping 1 to 5 of these detections, of 4 objects, gives an F1 of 2/5, 2/6, 4/7, 6/8 and 6/9."""
    truth = sample(squares(0, 1, 2, 3, 4), difficult=[4])
    guesses = found(squares(0, 0, 4, 1, 2, 9), [0.9, 0.8, 0.75, 0.7, 0.625, 0.25])
    curves = score_curves([truth], [guesses], 2)
    assert curves.thresholds[curves.best] == 0.437
    figures = curves.at_best(2)
    assert [values[0] for values in figures.values()] == [3 / 4, 3 / 4, 3 / 4]
    assert all(np.isnan(values[1]) for values in figures.values())
    assert curves.f1[0, [249, 250, 624, 625, 999]].tolist() == [6 / 9, 6 / 8, 6 / 8, 4 / 7, 0]


def test_no_threshold_is_best_without_a_hit():
    for truth, guesses in [(squares(0), []), (squares(0), squares(1)), ([], squares(1))]:
        assert score_curves([sample(truth)], [found(guesses)], 1).best is None


@pytest.mark.parametrize("seed", range(5))
def test_the_curves_are_what_filtering_by_each_threshold_gives(seed):
    rng = np.random.default_rng(seed)
    truth = [sample(squares(*range(6)), rng.integers(3, size=6)) for _ in range(4)]
    guesses = [
        found(
            squares(*rng.integers(8, size=20)),
            np.float32(rng.integers(2, 11, 20) / 10),
            rng.integers(3, size=20),
        )
        for _ in truth
    ]
    curves, means = score_curves(truth, guesses, 3, lowest=0.15), []
    assert curves.thresholds[0] == 0.15
    for at in [*range(0, 850, 50), curves.best]:
        figures = []
        for label in curves.labels:
            kept = hits = 0
            for image, guess in zip(truth, guesses, strict=True):
                passes = (guess.scores > np.float32(curves.thresholds[at])) & (guess.labels == label)
                kept += passes.sum()
                hits += len(set(guess.boxes[passes, 0]) & set(image.boxes[image.labels == label, 0]))
            precision, recall = hits / max(kept, 1), hits / sum(sum(x.labels == label) for x in truth)
            figures.append([precision, recall, 2 * precision * recall / (precision + recall or 1)])
        np.testing.assert_allclose(np.stack(curves[2:])[..., at].T, figures)
        means.append(np.mean(figures, axis=0)[2])
    assert means[-1] == pytest.approx(max(means))
