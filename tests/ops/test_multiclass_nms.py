"""``multiclass_nms`` on every backend."""

import math
import warnings

import numpy as np
import pytest
import torch
from loss_cases import quiet_interpreter
from nms_scenes import batch, hostile, scene

from yolo_fast import Detections, ops, reference

NAN = math.nan
pytestmark = quiet_interpreter
KERNELS = pytest.mark.backends("cpu", "cuda", "triton")

LAYOUTS = {
    "rows": lambda scores: scores,
    "planes": lambda scores: scores.mT.contiguous().mT,
    "spaced rows": lambda scores: torch.cat([scores + 1, scores], 2)[..., scores.shape[2] :],
    "offset planes": lambda scores: torch.cat([scores[:, :1] + 1, scores], 1).mT.contiguous().mT[:, 1:],
    "strided": lambda scores: torch.stack([scores, scores + 1], 3)[..., 0],
}


@pytest.fixture
def run(backend, device):
    def call(boxes, scores, layout="rows", **options):
        scores = LAYOUTS[layout](scores.to(device))
        found = ops.multiclass_nms(boxes.to(device), scores, backend=backend, **options)
        return Detections(*(field.cpu() for field in found))

    return call


@pytest.fixture
def check(run):
    """Compare with the reference, bit for bit."""

    def call(boxes, scores, layout="rows", **options):
        found, expected = (
            run(boxes, scores, layout, **options),
            reference.multiclass_nms(boxes, scores, **options),
        )
        torch.testing.assert_close(found._asdict(), expected._asdict(), rtol=0, atol=0, equal_nan=True)
        return found

    return call


@pytest.fixture
def is_fast(backend, device):
    """False where the kernels are emulated or interpreted."""
    return backend == "cpu" or device.type == "cuda"


def apart(count):
    """One image of boxes that do not touch."""
    low = torch.stack([torch.arange(count) % 1000, torch.arange(count) // 1000], 1) * 2.0
    return torch.cat([low, low + 1], 1)[None]


def test_a_worked_example(run):
    boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 1, 11, 11], [0, 0, 10, 11], [50, 50, 60, 60]]])
    scores = torch.tensor([[[0.9, 0.5], [0.8, 0.1], [0.3, 0.7], [0.25, NAN]]])

    def pairs(**options):
        found = run(boxes, scores, **options)
        return list(zip(found.indices[0].tolist(), found.labels[0].tolist(), strict=True))[: found.counts[0]]

    assert pairs() == [(0, 0), (2, 1)]
    assert pairs(class_agnostic=True) == [(0, 0)]
    assert pairs(score_threshold=0.2) == [(0, 0), (2, 1), (3, 0)]
    assert pairs(multi_label=True, iou_threshold=0.95) == [(0, 0), (1, 0), (2, 1), (0, 1), (2, 0)]
    assert pairs(classes=[1], iou_threshold=1.0) == [(2, 1)]
    assert pairs(classes=torch.tensor([1]), max_detections=1) == [(2, 1)]
    assert pairs(classes=[]) == []

    found = run(boxes, scores, max_detections=3)
    assert found.boxes.tolist() == [[[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 0, 0]]]
    assert torch.equal(found.scores, torch.tensor([[0.9, 0.7, 0]]))
    assert (found.labels.tolist(), found.indices.tolist()) == ([[0, 1, -1]], [[0, 2, -1]])
    assert found.to_list()[0]["labels"].tolist() == [0, 1]


@KERNELS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_layouts_and_types(check, is_fast, layout, dtype):
    for count, classes in [(2210, 1), (333, 3), (590, 80), (70, 131)] if is_fast else [(72, 20)]:
        boxes, scores = batch(2 if is_fast else 1, count, classes, seed=count)
        for multi_label in (False, True):
            assert check(boxes.to(dtype), scores.to(dtype), layout, multi_label=multi_label).counts.min() > 0


@KERNELS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "threshold",
    [
        0.1,
        0.0,
        -math.inf,
        *(
            pytest.param(value, marks=pytest.mark.native_only)
            for value in (-0.0, 1e-9, -1e-9, -0.3, 1e5, -1e5, math.inf)
        ),
    ],
)
def test_scores_next_to_the_threshold(check, is_fast, dtype, threshold):
    up = torch.tensor(math.inf, dtype=dtype)
    near = torch.tensor(threshold).to(dtype)
    values = torch.stack([near.nextafter(-up), near, near.nextafter(up), -near, up * 0, -(up * 0)])
    scores = torch.full((1, 384, 2), -math.inf, dtype=dtype)
    scores[0, ::64, 1] = values  # far apart, so that no hit opens the way for its neighbours
    for layout, multi_label in [("rows", True), ("planes", False)][: 1 + is_fast]:
        check(
            apart(384), scores, layout, score_threshold=threshold, multi_label=multi_label, max_detections=8
        )


@KERNELS
@pytest.mark.parametrize("seed", range(8))
def test_hostile_scenes(check, is_fast, seed):
    count = 700 if is_fast else 130
    boxes = hostile(count, seed)[0][None]
    scores = hostile(count * 5, seed)[1].view(1, count, 5)
    options = {
        "score_threshold": [0.25, -1.0, 0.0][seed % 3],
        "iou_threshold": [0.5, 0.0, 1 / 3, 1.0, 0.6][seed % 5],
        "max_detections": [300, 7, 5000][seed // 3],
        "multi_label": seed % 2 == 0,
        "class_agnostic": seed % 4 > 1,
        "classes": [0, 3, 4] if seed > 5 else None,
    }
    check(boxes, scores, list(LAYOUTS)[seed % 5], **options)


@KERNELS
def test_class_filter_beyond_one_word(check):
    boxes, scores = batch(1, 40, 200, passing=0.3)
    found = check(boxes, scores, multi_label=True, classes=[199, 63, 64, 0, 127, 63])
    assert set(found.labels.flatten().tolist()) == {-1, 0, 63, 64, 127, 199}


@KERNELS
@pytest.mark.parametrize("layout", ["rows", pytest.param("planes", marks=pytest.mark.native_only)])
@pytest.mark.parametrize("order", ["random", pytest.param("rising", marks=pytest.mark.native_only), "equal"])
@pytest.mark.large
def test_suppression_goes_on_past_a_shortlist(check, backend, is_fast, layout, order):
    """Nearly all candidates share three boxes, so the cap is never reached and the very last ones count."""
    count, classes = (2000, 20) if is_fast else (250, 18 if backend == "cuda" else 5)
    boxes = apart(count)[:, torch.arange(count) % 3]
    boxes[0, ::97] = apart(count)[0, ::97]
    scores = {
        "random": scene("scattered", count * classes)[1],
        "rising": torch.linspace(0, 1, count * classes),
        "equal": torch.full((count * classes,), 0.5),
    }[order].view(1, count, classes)
    check(boxes, scores, layout, score_threshold=0.001, multi_label=True, max_detections=512)


@KERNELS
@pytest.mark.large
def test_there_is_no_hidden_cap(run, is_fast):
    count = 8000 if is_fast else 700
    found = run(apart(count), torch.full((1, count, 1), 0.5), max_detections=10_000)
    assert found.indices[0, : found.counts[0]].tolist() == list(range(count))


@KERNELS
@pytest.mark.parametrize("classes", [1, pytest.param(2, marks=pytest.mark.native_only)])
@pytest.mark.large
def test_the_best_of_very_many(run, is_fast, classes):
    count = 400_000 if is_fast else 5000
    scores = scene("scattered", count)[1]
    found = run(apart(count), scores.view(1, count, 1).expand(-1, -1, classes), "planes", score_threshold=0.0)
    assert torch.equal(found.indices[0], scores.argsort(descending=True, stable=True)[:300])


@KERNELS
@pytest.mark.large
def test_copies_of_an_untrained_head_give_equal_results(run, is_fast):
    copies, count, classes = (32, 2100, 80) if is_fast else (2, 100, 20)
    boxes = scene("untrained", count)[0][None]
    scores = (0.01 + 0.001 * scene("scattered", count * classes)[1]).half().view(1, count, classes)
    options = {"score_threshold": 0.001, "multi_label": True}
    found = run(boxes.expand(copies, -1, -1), scores.expand(copies, -1, -1), **options)
    for field, expected in zip(found, reference.multiclass_nms(boxes, scores, **options), strict=True):
        assert torch.equal(field, expected.expand_as(field))


def test_images_of_a_batch_do_not_affect_each_other(run, is_fast):
    count = 5000 if is_fast else 300
    boxes, scores = batch(3, count, 1, passing=0.999)
    scores[0], scores[1, 1:], scores[1, 0] = 0, 0, 1
    found = run(boxes, scores)
    assert found.counts[:2].tolist() == [0, 1]
    for image in range(3):
        alone = run(boxes[image : image + 1], scores[image : image + 1])
        assert all(torch.equal(field[image], other[0]) for field, other in zip(found, alone, strict=True))


@pytest.mark.parametrize(("images", "count", "limit"), [(0, 5, 3), (2, 0, 3), (2, 5, 0), (1, 6, 6)])
def test_empty_and_odd_sizes(check, images, count, limit):
    found = check(apart(count).expand(images, -1, -1), torch.ones(images, count, 6), max_detections=limit)
    assert found.boxes.shape == (images, limit, 4)


@pytest.mark.backends("cpu", "cuda", "reference")
@pytest.mark.parametrize(
    ("options", "diou"),
    [
        ({}, 7 / 13 - (9 / 269) ** 0.6),
        ({"diou_beta": 1.0}, 7 / 13 - 9 / 269),
        ({"diou_size": (100, 400)}, 7 / 13 - (9 / (169 + 1600)) ** 0.6),
    ],
)
def test_diou_of_a_pair(run, options, diou):
    boxes, scores = torch.tensor([[[0.0, 0, 10, 10], [3, 0, 13, 10]]]), torch.ones(1, 2, 1)
    counts = [
        run(boxes, scores, overlap="diou", iou_threshold=diou + step, **options).counts
        for step in (-1e-5, 1e-5)
    ]
    assert counts == [1, 2]


@pytest.mark.backends("cpu", "cuda")
def test_diou_matches_the_reference(check):
    boxes, scores = batch(2, 600, 3, passing=0.5)
    found = check(boxes, scores, overlap="diou", multi_label=True, diou_size=(3, 4))
    assert (found.counts > reference.multiclass_nms(boxes, scores, multi_label=True).counts).all()
    boxes, scores = hostile(300, 1)
    check(boxes[None], scores.view(1, -1, 1), overlap="diou", iou_threshold=0.1)


def test_a_threshold_above_1_suits_logits_and_warns_of_probabilities():
    boxes, scores = apart(2), torch.tensor([[[0.9], [0.5]]])
    with pytest.warns(UserWarning, match="For 25%, use 0.25"):
        ops.multiclass_nms(boxes, scores, score_threshold=25)
    with warnings.catch_warnings(action="error"):
        assert ops.multiclass_nms(boxes, 40 * scores, score_threshold=25).counts == 1
        assert ops.multiclass_nms(boxes, 20 * scores, score_threshold=25).counts == 0


def test_options_are_named_in_the_help_and_in_the_error():
    assert "max_detections=300" in ops.multiclass_nms.__doc__
    with pytest.raises(TypeError, match=r"'conf' is no option.*score_threshold"):
        ops.multiclass_nms(apart(2), torch.ones(1, 2, 1), conf=0.5)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["coco80_640", "voc20_320", "faces_crowded"])
def test_real_outputs(check, data_dir, name):
    data = np.load(data_dir / f"prenms/{name}.npz")
    boxes, scores = torch.from_numpy(data["boxes"][:3]), torch.from_numpy(data["scores"][:3])
    check(boxes, scores)
    check(boxes, scores, "planes", score_threshold=0.001, iou_threshold=0.7, multi_label=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(2, 5, 6)}, r"\[N, A, 4\] and \[N, A, C\]"),
        ({"scores": torch.zeros(2, 3, 5)}, r"\[N, A, 4\] and \[N, A, C\]"),
        ({"scores": torch.zeros(2, 5, 0)}, "a class or more"),
        ({"scores": torch.zeros(1).expand(2, 5, 2**29)}, "an image may have"),
        ({"score_threshold": NAN}, "score_threshold"),
        ({"iou_threshold": 45.0}, "iou_threshold"),
        ({"max_detections": -1}, "max_detections"),
        ({"classes": [3]}, "classes must be integers from 0 to 2"),
        ({"overlap": "probiou"}, "'iou' or 'diou' for upright boxes"),
        ({"overlap": "diou", "diou_beta": 0.0}, "diou_beta"),
        ({"overlap": "diou", "diou_size": [0, 5]}, "diou_size"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {
        "boxes": torch.zeros(2, 5, 4),
        "scores": torch.zeros(2, 5, 3),
        "score_threshold": 0.25,
        "iou_threshold": 0.45,
        "max_detections": 10,
        "multi_label": False,
        "class_agnostic": False,
        "classes": None,
        "backend": None,
    }
    for function in (ops.multiclass_nms, torch.ops.yolo_fast.multiclass_nms):
        with pytest.raises(ValueError, match=message):
            function(**arguments | change)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["mixed", "untrained"])
def test_diou_with_thousands_of_detections(backend, name):
    boxes, scores = scene(name, 3000)[0][None], scene(name, 6000)[1].view(1, 3000, 2)
    options = {"overlap": "diou", "multi_label": True, "max_detections": 4000, "score_threshold": 0.0}
    expected = reference.multiclass_nms(boxes, scores, **options)
    assert expected.counts[0] > 1600
    torch.testing.assert_close(
        ops.multiclass_nms(boxes, scores, backend=backend, **options), expected, rtol=0, atol=0
    )
