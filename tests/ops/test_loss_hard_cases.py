"""Small inputs on which detection losses are known to go wrong."""

import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loss_cases import (
    HEADS,
    MAIN,
    assert_close,
    assert_equal,
    check,
    exact,
    is_simulated,
    over_heads,
    quiet_interpreter,
    random_pred,
    random_rows,
    run,
    shapes,
    stored,
)

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8

pytestmark = quiet_interpreter
not_triton = pytest.mark.backends("cpu", "cuda", "reference")

ONE_CELL = (32, 32)
CENTRED = torch.tensor([[0, 0, 0.5, 0.5, 0.5, 0.5]])
COLLIDING = torch.tensor([[0, 0, 0.25, 0.5, 0.5, 0.5], [0, 2, 0.75, 0.5, 0.5, 0.5]])


def assert_finite(result):
    assert result.loss.isfinite()
    assert all(grad.isfinite().all() for grad in result.grads)


def test_v1_pushes_negative_and_zero_sizes_up(backend, device):
    result = check(torch.tensor([[[[0.5, 0.5, -0.1, 0, 1, 1]]]]), CENTRED, YOLOv1(1, 1, 1), backend, device)
    assert result.loss.item() == pytest.approx(5 * ((0.1**0.5 + 0.5**0.5) ** 2 + 0.5))
    assert (result.grads[0][..., 2:4] < 0).all()


@pytest.mark.parametrize(
    ("boxes", "responsible"),
    [
        ([[0.5, 0.5, 0.3, 0.3]] * 3, 0),
        ([[0.5, 0.5, 0.1, 0.1], [0.5, 0.5, 0.3, 0.3], [0.5, 0.5, 0.3, 0.3]], 1),
        ([[3, 3, 0.1, 0.1], [2, 2, 0.1, 0.1], [2, 2, 0.1, 0.1]], 1),  # no overlap: the nearest
        ([[90, 90, 0.1, 0.1], [80, 80, 0.1, 0.1], [70, 70, 0.1, 0.1]], 2),  # however far
        ([[0.5, 0.5, -0.5, -0.5], [0.5, 0.5, 0, 0], [0.5, 0.5, 9, 9]], 2),  # inverted boxes overlap nothing
    ],
)
def test_v1_responsible_box(boxes, responsible, backend, device):
    pred = torch.tensor([[value for box in boxes for value in (*box, 0.0)] + [1.0]])
    grad = run(pred, CENTRED, YOLOv1(1, 1, 3), backend, device).grads[0]
    assert grad[0, 4:15:5].tolist() == [-2 * (box == responsible) for box in range(3)]


@not_triton
@pytest.mark.parametrize("logit", [-100, 0], ids=["zero-size", "perfect"])
def test_ciou_in_v5(logit, backend, device):
    pred = torch.tensor([0.0, 0, logit, logit, 0, 0]).view(1, 1, 1, 1, 6)
    result = run(pred, CENTRED, YOLOv5(1, ((16, 16),), ((0,),), (32,)), backend, device, image_size=ONE_CELL)
    assert_finite(result)
    assert result.terms["box"].item() == pytest.approx(0.05 * 1.05 if logit else 0, abs=1e-6)


@not_triton
@pytest.mark.parametrize("distance", [0, -0.25, 0.25], ids=["zero-size", "inverted", "perfect"])
def test_ciou_in_v8(distance, backend, device):
    pred = [torch.full((1, 4, 1), float(distance)), torch.zeros(1, 1, 1)]
    result = run(pred, CENTRED, YOLOv8(1, (32,), reg_max=1), backend, device, image_size=ONE_CELL)
    assert_finite(result)
    assert result.terms["box"].item() == pytest.approx(0, abs=2e-5)


@over_heads(*MAIN, "v2-tree", "v3-codings", "v2-logistic", "v5-focal", "v5-focal-root", "yolo26", "yolox-l1")
def test_logits_of_a_hundred(head, backend, device):
    pred, rows = random_pred(head), random_rows(head)
    signs = [[(tensor > tensor.median()) * 2.0 - 1 for tensor in pred]]
    if not is_simulated(backend, device):
        signs += [[torch.full_like(tensor, sign) for tensor in pred] for sign in (-1, 1)]
    for sign in signs:
        assert_finite(run([100 * tensor for tensor in sign], rows, head, backend, device, seen=0))


def test_size_logit_is_clamped_inside_the_exponential_only(backend, device):
    head = YOLOv3(1, ((16, 16),), ((0,),), (32,))
    pred = torch.tensor([0.0, 0, 100, 100, 0, 0]).view(1, 6, 1, 1)
    result = run(pred, CENTRED, head, backend, device, image_size=ONE_CELL)
    assert result.grads[0].flatten()[2:4].tolist() == [175, 175]


@pytest.mark.backends("cpu", "reference")
def test_sum_over_half_precision_scores_does_not_overflow(backend, device):
    pred = [torch.zeros(1, channels, 8400, dtype=torch.float16) for channels in (64, 80)]
    result = run(pred, CENTRED, YOLOv8(), backend, device, image_size=(640, 640))
    assert (
        result.loss
        == run(
            [part.float() for part in pred], CENTRED, YOLOv8(), backend, device, image_size=(640, 640)
        ).loss
    )
    empty = run(pred, CENTRED[:0], YOLOv8(), backend, device, image_size=(640, 640))
    assert empty.loss.item() == pytest.approx(0.5 * 8400 * 80 * math.log(2), rel=1e-5)


@over_heads(*MAIN)
def test_centres_on_edges_and_cell_borders(head, backend, device):
    """These are exact in binary, so float32 and float64 decide alike."""
    centres = torch.tensor(
        [[0, 0], [1, 1], [0.5, 0.5], [0.25, 0.75], [0.125, 0.375], [-0.125, 1.125], [-1, 2]]
    )
    rows = random_rows(head, len(centres))
    rows[:, 2:4] = centres
    check(random_pred(head), rows, head, backend, device)


@over_heads(*MAIN, "yolox-l1")
def test_no_targets(head, backend, device):
    pred = random_pred(head, 1)
    result = check(pred, torch.zeros(0, 6), head, backend, device)
    assert result.loss > 0
    assert result.loss == result.terms["class" if isinstance(head, YOLOv8) else "objectness"]
    assert_equal(run(pred, torch.full((3, 6), -1.0), head, backend, device), result)


@over_heads(*MAIN)
def test_no_images(head, backend, device):
    for rows in (torch.zeros(0, 6), torch.full((2, 6), -1.0)):
        result = run(random_pred(head, 0), rows, head, backend, device)
        assert result.loss == 0
        assert [tuple(grad.shape) for grad in result.grads] == shapes(head, 0)


@over_heads(*MAIN)
def test_order_of_images_and_padding_do_not_matter(head, backend, device):
    pred, rows = random_pred(head), random_rows(head)
    ordered = rows[rows[:, 0].argsort(stable=True)]
    ordered = ordered[ordered[:, 0] >= 0]
    assert_close(run(pred, rows, head, backend, device), run(pred, ordered, head, backend, device), 1e-6)


@over_heads(*MAIN)
def test_boxes_without_a_size_are_dropped_and_counted(head, backend, device):
    pred = random_pred(head, 1)
    sizes = [(0, 0.3), (0.3, 0), (-0.3, -0.3), (0.3, 1e-60)]  # the last is 0 in float32
    rows = torch.tensor([[0, 1, 0.5, 0.5, *size] for size in sizes], dtype=torch.float64)
    expected = exact(pred, rows[:0], head)
    expected.terms["dropped"] += 4
    assert_close(run(pred, rows, head, backend, device), expected)


def test_v1_collision_goes_to_the_first_row(backend, device):
    result = run(torch.zeros(1, 1, 1, 8), COLLIDING, YOLOv1(3, 1, 1), backend, device)
    assert result.grads[0].flatten()[[0, 5, 6, 7]].tolist() == [-2.5, -2, 0, 0]
    assert result.terms["dropped"] == 1


@pytest.mark.parametrize(
    ("head", "x", "classes"),
    [
        (YOLOv2(3, ((16, 16),)), -1.75 / 16, [1 / 3, 1 / 3, -2 / 3]),
        (YOLOv2(3, ((16, 16),), softmax=False), -1.75 / 16, [-0.5, 0.5, -0.5]),
        (YOLOv3(3, ((16, 16),), ((0,),), (32,)), -1.75 / 4, [-0.5, 0.5, -0.5]),
    ],
    ids=["v2", "v2-logistic", "v3"],
)
def test_anchored_collision_goes_to_the_last_row(head, x, classes, backend, device):
    result = run(torch.zeros(1, 8, 1, 1), COLLIDING[[0, 0, 1]], head, backend, device, image_size=ONE_CELL)
    assert result.grads[0].flatten()[[0, 5, 6, 7]].tolist() == pytest.approx([x, *classes])
    assert result.terms["dropped"] == 2


def test_collision_loser_stays_in_the_ignore_mask_only_as_a_row(backend, device):
    head = YOLOv3(1, ((16, 16), (19, 19)), ((0, 1),), (32,))
    pred, rows = (
        torch.zeros(1, 12, 1, 1),
        torch.tensor([[0, 0, 0.5, 0.5, 0.52, 0.52], [0, 0, 0.5, 0.5, 0.3, 0.3]]),
    )
    for targets, expected in [(rows, 0), (stored(rows, head, 1, ONE_CELL), 0.5)]:
        assert run(pred, targets, head, backend, device, image_size=ONE_CELL).grads[0][0, 10] == expected


def test_ignore_threshold_is_strict(backend, device):
    """The second anchor's box has an IoU of exactly a half."""
    for threshold, expected in [(0.5, 0.5), (0.4999, 0)]:
        head = YOLOv3(1, ((16, 16), (16, 32)), ((0, 1),), (32,), ignore_threshold=threshold)
        assert (
            run(torch.zeros(1, 12, 1, 1), CENTRED, head, backend, device, image_size=ONE_CELL).grads[0][0, 10]
            == expected
        )


@not_triton
def test_v5_collision_counts_both_rows(backend, device):
    head = YOLOv5(3, ((16, 16),), ((0,),), (32,))
    result = run(torch.zeros(1, 1, 1, 1, 8), COLLIDING, head, backend, device, image_size=ONE_CELL)
    assert result.grads[0].flatten()[[0, 5, 6, 7]].tolist() == pytest.approx([0, 0, 0.5 / 6, 0], abs=1e-7)
    assert result.terms["dropped"] == 0


@not_triton
@pytest.mark.parametrize(("width", "points"), [(0.75, 3), (0.01, 0)])
def test_v8_takes_the_candidates_that_exist(width, points, backend, device):
    head = YOLOv8(1, (8,), reg_max=1, widen_below=0)
    pred, rows = (
        [torch.ones(1, 4, 4), torch.zeros(1, 1, 4)],
        torch.tensor([[0, 0, 0.49 - width / 8, 0.5, width, 0.9]]),
    )
    result = check(pred, rows, head, backend, device, image_size=(8, 32))
    assert result.grads[0].any(1).sum() == points


@not_triton
@pytest.mark.parametrize(("x", "points"), [(0.45, 1), (1.9, 0)])
def test_yolox_takes_the_candidates_that_exist(x, points, backend, device):
    rows = torch.tensor([[0, 0, x, 0.45, 0.4, 0.8]])
    result = check(torch.zeros(1, 6, 1, 3), rows, YOLOX(1, (8,)), backend, device, image_size=(8, 24))
    assert (result.grads[0][:, 4] < 0).sum() == points


@pytest.mark.backends("cpu")
@over_heads(*MAIN)
def test_one_image_with_five_thousand_boxes(head, backend, device):
    rows = torch.cat([random_rows(head, 5000, 1), random_rows(head, 11, 16)])
    check(random_pred(head, 16), rows, head, backend, device)


def peak_memory_growth():
    """Bytes that a crowded image adds to the peak of this process, over all heads."""

    def peak_after(count):
        for name in MAIN:
            head, size = dataclasses.replace(HEADS[name], num_classes=1), (384, 384)
            rows = torch.cat([random_rows(head, count, 1), random_rows(head, 11, 16)])
            run(random_pred(head, 16, size), rows, head, "cpu", "cpu", image_size=size)
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    return -peak_after(1) + peak_after(5000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_boxes_times_points():
    """One float for each pair in the crowded image alone would be 60 MB."""
    program = f"import {Path(__file__).stem} as test; print(test.peak_memory_growth())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) < 25e6


@pytest.mark.backends("cpu", "cuda", "reference")
@pytest.mark.parametrize("logit", [-8, -15, -20])
def test_yolov5_centre_gradient_of_a_collapsed_box(logit, backend, device):
    head, rows = YOLOv5(1, ((30, 40),), ((0,),), (32,)), torch.tensor([[0, 0, 0.4, 0.45, 0.9, 0.9]])
    pred = [torch.tensor([1.0, -1, logit, logit - 0.5, 0, 0]).view(1, 1, 1, 1, 6)]
    found = run(pred, rows, head, backend, device, image_size=None).grads[0][..., :2]
    expected = exact(pred, rows, head, image_size=None).grads[0][..., :2]
    torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=0)
