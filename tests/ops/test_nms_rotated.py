"""Rotated boxes on every backend: ``nms_rotated``, Ultralytics' rule, and ``multiclass_nms``."""

import math

import pytest
import torch
from nms_scenes import SCENES, hostile, rotate, scene

from yolo_fast import ops, reference
from yolo_fast.ops.nms_rotated import fast_nms_rotated
from yolo_fast.reference import overlaps
from yolo_fast.reference.nms import fast_nms_rotated as fast_nms_twin

NAN, INF, PI = math.nan, math.inf, math.pi
pytestmark = pytest.mark.backends("cpu", "cuda", "reference")
KERNELS = pytest.mark.backends("cpu", "cuda")
OVERLAPS = pytest.mark.parametrize("overlap", ["iou", "probiou"])
TWINS = {
    "greedy": (ops.nms_rotated, reference.nms_rotated),
    "fast": (fast_nms_rotated, fast_nms_twin),
}


@pytest.fixture
def keep(backend, device):
    """The kept indices as a list. Scores fall in the order listed by default."""

    def run(boxes, scores=None, threshold=0.5, idxs=None, op=ops.nms_rotated, **options):
        boxes = boxes if torch.is_tensor(boxes) else torch.tensor(boxes, dtype=torch.float32)
        scores = -torch.arange(len(boxes)).float() if scores is None else scores
        idxs = None if idxs is None else torch.as_tensor(idxs).to(device)
        return op(boxes.to(device), scores.to(device), threshold, idxs, backend=backend, **options).tolist()

    return run


def exact_iou(first, second):
    """In float64 and the image's frame, from lists of vertices."""

    def polygon(x, y, w, h, angle):
        turn = complex(math.cos(angle), math.sin(angle))
        return [
            complex(x, y) + turn * complex(a * w, b * h) / 2 for a, b in [(-1, -1), (1, -1), (1, 1), (-1, 1)]
        ]

    def edges(points):
        return zip(points, points[1:] + points[:1], strict=True)

    def cross(a, b):
        return (a.conjugate() * b).imag

    shared = polygon(*second)
    for start, end in edges(polygon(*first)):
        before, shared = shared, []
        for p, q in edges(before):
            depth_p, depth_q = cross(end - start, p - start), cross(end - start, q - start)
            shared += [p] * (depth_p >= 0)
            if (depth_p >= 0) != (depth_q >= 0):
                shared.append(p + (q - p) * depth_p / (depth_p - depth_q))
    area = sum(cross(p - shared[0], q - shared[0]) for p, q in edges(shared)) / 2
    return area / (first[2] * first[3] + second[2] * second[3] - area)


def pairs(kind, count=150):
    """Two lists of boxes. In all kinds but the first, edges of a pair coincide up to rounding."""
    draw = torch.rand(2, count, 5, generator=torch.Generator().manual_seed(0))
    first, other = draw * torch.tensor([30, 30, 60, 60, 4 * PI]) + torch.tensor([500, 900, 3, 3, -2 * PI])
    second, (w, angle) = first.clone(), first[:, [2, 4]].T
    along = torch.stack([angle.cos(), angle.sin()], 1)
    if kind == "random":
        second = other
    elif kind == "rewritten":  # the same rectangle
        second[:, 2:] = torch.stack([first[:, 3], w, angle + PI / 2], 1)
    elif kind == "slid":
        second[:, :2] += along * (w * draw[1, :, 0])[:, None]
    elif kind == "touching":
        second[:, :2] += along * w[:, None]
    elif kind == "inside":  # on three of the other's sides
        second[:, 2] = w * (0.1 + 0.9 * draw[1, :, 0])
        second[:, :2] += along * ((w - second[:, 2]) / 2)[:, None]
    elif kind == "barely turned":
        second[:, 4] += 10 ** (-7 * draw[1, :, 0])
    return first, second


KINDS = ["random", "rewritten", "slid", "touching", "inside", "barely turned"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_iou_is_that_of_float64_polygons(kind):
    first, second = pairs(kind)
    expected = torch.tensor(list(map(exact_iou, first.tolist(), second.tolist())), dtype=torch.float64)
    torch.testing.assert_close(
        overlaps.rotated_iou(first.double(), second.double()), expected, rtol=0, atol=1e-9
    )
    torch.testing.assert_close(overlaps.rotated_iou(first, second), expected.float(), rtol=0, atol=1e-5)


@KERNELS
@pytest.mark.parametrize("kind", KINDS)
def test_the_iou_is_within_1e_5_of_float64(keep, backend, kind):
    """A threshold just below a pair's IoU suppresses, and one just above does not."""
    for pair in torch.stack(pairs(kind, 150 if backend == "cpu" else 5), 1):
        iou = exact_iou(*pair.tolist())
        assert iou < 1e-5 or keep(pair, None, iou - 1e-5) == [0]
        assert keep(pair, None, min(iou + 1e-5, 1)) == [0, 1]


@pytest.mark.parametrize(
    ("boxes", "threshold", "idxs", "expected"),
    [
        ([[0, 0, 2, 2, 0], [0, 0, 2, 2, PI / 4]], 0.70, None, [0]),  # an octagon: 1 / sqrt(2)
        ([[0, 0, 2, 2, 0], [0, 0, 2, 2, PI / 4]], 0.71, None, [0, 1]),
        (
            [[0, 0, 20, 1, PI / 4], [3, 3, 20, 1, PI / 4], [3, -3, 20, 1, PI / 4]],
            0.5,
            None,
            [0, 2],
        ),  # clockwise
        ([[0, 0, 10, 10, 0.3], [0, 0, 2, 2, 1]], 0.5, None, [0, 1]),  # to contain is not an IoU of 1
        ([[0, 0, 2, 1, 0], [0.5, 0, 1, 1, 0]], 0.5, None, [0, 1]),
        ([[0, 0, 2, 2, 0], [2, 0, 2, 2, 0], [0, 1.99, 2, 2, 0]], 0.0, None, [0, 1]),
        ([[0, 0, 20, 1, 0.7], [0, 2, 20, 1, 0.7]], 0.0, None, [0, 1]),  # only their upright bounds meet
        ([[3, 4, 5, 6, 1]] * 2, 1.0, None, [0, 1]),
        ([[3, 4, 5, 6, 1], [3, 4, 5, 6, 1 + 2000 * PI]], 0.99, None, [0]),
        ([[0, 0, 0, 5, 0]] * 2 + [[0, 0, -5, -5, 0], [0, 0, 5, 5, 0]], 0.0, None, [0, 1, 2, 3]),
        ([[0, 0, 5, 5, NAN], [0, 0, INF, 5, 0], [NAN, 0, 5, 5, 0], [0, 0, 5, 5, 0]], 0.0, None, [0, 1, 2, 3]),
        ([[0, 0, 5, 5, 1]] * 4, 0.5, [5, 5 + 2**32, 5 + 2048, 5], [0, 1, 2]),
    ],
)
def test_small_cases(keep, boxes, threshold, idxs, expected):
    assert keep(boxes, None, threshold, idxs) == expected


def test_no_boxes(keep):
    assert keep(torch.zeros(0, 5)) == []


def test_a_suppressed_box_suppresses_only_in_fast_nms(keep):
    chain = torch.tensor([0.0, 0, 10, 10, 0]) + torch.arange(1100)[:, None] * torch.tensor([3.0, 0, 0, 0, 0])
    assert keep(chain, None, 0.5, overlap="probiou") == list(range(0, 1100, 2))
    assert keep(chain, None, 0.5, op=fast_nms_rotated) == [0]


def test_two_points_have_a_probiou_of_1_at_any_distance(keep):
    assert keep([[0, 0, 0, 0, 0], [900, 900, 0, 0, 0], [0, 0, 9, 9, 0]], overlap="probiou") == [0, 2]


@KERNELS
@OVERLAPS
@pytest.mark.parametrize("rule", TWINS)
@pytest.mark.parametrize("name", SCENES)
def test_scenes_match_the_reference_in_float64(keep, backend, name, rule, overlap):
    boxes, scores = scene(name, 1100 if backend == "cpu" or name == "clustered" else 300)
    boxes, (op, twin) = rotate(boxes), TWINS[rule]
    for threshold, idxs in [(0.3, None), (0.0, torch.arange(len(boxes)) % 3)][: 1 + (overlap == "iou")]:
        expected = twin(boxes.double(), scores, threshold, idxs, overlap=overlap)
        assert keep(boxes, scores, threshold, idxs, op, overlap=overlap) == expected.tolist()


@KERNELS
@OVERLAPS
@pytest.mark.parametrize("seed", range(4))
def test_a_batch_of_one_gives_what_the_list_does(keep, backend, device, overlap, seed):
    """The two find their pairs in different ways, and must agree on broken boxes too."""
    boxes, scores = hostile(600, seed)
    boxes, scores, threshold = rotate(boxes), scores.nan_to_num(0, 9, -9), [0.5, 0.0, 0.3, 0.01][seed]
    options = {"score_threshold": -INF, "iou_threshold": threshold, "max_detections": 600, "overlap": overlap}
    found = ops.multiclass_nms(
        boxes[None].to(device), scores.view(1, -1, 1).to(device), backend=backend, **options
    )
    assert found.indices[0, : found.counts[0]].tolist() == keep(boxes, scores, threshold, overlap=overlap)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threshold", [1e-4, 0.1, 0.7, 0.98])
def test_no_probiou_above_the_threshold_is_missed(keep, threshold):
    """Each box has a partner that is as far off as the threshold allows. Some are tiny, and some thin."""
    generator = torch.Generator().manual_seed(0)
    first = torch.zeros(600, 5, dtype=torch.float64)
    first[:, 2:4] = 10 ** (3 * torch.rand(600, 2, generator=generator) - 2)
    low, high = torch.zeros(600).double(), torch.full((600,), 1e6).double()
    for _ in range(60):
        second = torch.column_stack([(low + high) / 2, first[:, 1:]])
        above = overlaps.probiou(first, second) > threshold * 1.01
        low, high = second[:, 0].where(above, low), high.where(above, second[:, 0])
    boxes = torch.cat([first, second]).float()
    assert keep(boxes, None, threshold, torch.arange(1200) % 600, overlap="probiou") == list(range(600))


@pytest.mark.backends("cpu", "cuda")
@OVERLAPS
@pytest.mark.parametrize("threshold", [0.01, 0.2, 0.5, 0.9])
def test_no_partner_is_missed_however_it_differs(keep, backend, overlap, threshold):
    """Each box has a partner that is moved, stretched or turned about as far as the threshold allows."""
    count, generator = 2000 if backend == "cpu" else 200, torch.Generator().manual_seed(0)
    uniform, normal = (make(count, 5, generator=generator).double() for make in (torch.rand, torch.randn))
    first = torch.column_stack([100 * uniform[:, :2], 8 * 90 ** (uniform[:, 2:4] - 0.2), 7 * uniform[:, 4]])
    change = normal * (torch.rand(count, 5, generator=generator) < 0.5)
    change[:, :2] *= first[:, 2:4].amin(1, keepdim=True)
    measure = overlaps.rotated_iou if overlap == "iou" else overlaps.probiou
    low, high = torch.zeros(count, 1).double(), torch.full((count, 1), 4.0).double()

    def partner(step):
        sides = (first[:, 2:4] * (step * change[:, 2:4]).exp()).clamp(3, 295)
        return torch.cat([first[:, :2] + step * change[:, :2], sides, first[:, 4:] + step * change[:, 4:]], 1)

    for _ in range(20):
        above = (measure(first, partner((low + high) / 2)) > threshold * 1.01)[:, None]
        low, high = ((low + high) / 2).where(above, low), high.where(above, (low + high) / 2)
    for pair in ([first, partner(low)], [partner(low), first]):
        kept = keep(
            torch.cat(pair).float(), None, threshold, torch.arange(2 * count) % count, overlap=overlap
        )
        assert kept == list(range(count))


@pytest.mark.backends("cpu")
@OVERLAPS
def test_thin_boxes_that_all_cross(keep, overlap):
    uniform = torch.rand(2500, 5, generator=torch.Generator().manual_seed(0))
    boxes = uniform * torch.tensor([150, 150, 50, 4, PI]) + torch.tensor([0, 0, 200, 3, 0])
    kept = keep(boxes, None, 0.45, overlap=overlap)
    assert 1100 < len(kept) < 2400
    scores = torch.linspace(1, 0.5, 2500)[None, :, None]
    for limit in (1000, 2500):  # a batch op tests every pair whose bounds meet, unless it may keep more
        found = ops.multiclass_nms(boxes[None], scores, max_detections=limit, overlap=overlap)
        assert found.indices[0, : found.counts[0]].tolist() == kept[:limit]


@pytest.mark.backends("cpu")
def test_fast_nms_is_ultralytics(keep):
    metrics = pytest.importorskip("ultralytics.utils.metrics")
    boxes, scores = scene("clustered", 1500)
    boxes, order = rotate(boxes), scores.argsort(descending=True)
    expected = order[~(metrics.batch_probiou(boxes[order], boxes[order]).triu(1) > 0.7).any(0)]
    assert keep(boxes, scores, 0.7, op=fast_nms_rotated) == expected.tolist()


@KERNELS
@OVERLAPS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batches_match_the_reference(backend, device, overlap, dtype):
    boxes = rotate(scene("clustered", 400)[0]).view(2, 200, 5).mT.contiguous().mT.to(dtype)
    scores = scene("scattered", 1200)[1].view(2, 200, 3).to(dtype)
    for options in ({"multi_label": True, "max_detections": 20}, {"class_agnostic": True}):
        found = ops.multiclass_nms(
            boxes.to(device), scores.to(device), overlap=overlap, backend=backend, **options
        )
        expected = reference.multiclass_nms(boxes, scores, overlap=overlap, **options)
        assert expected.boxes.shape[2] == 5
        torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, check_device=False)


@pytest.mark.backends("cpu")
def test_a_long_list(keep):
    """Copies of one scene, on whole pixels so that moving them changes no IoU."""
    boxes, scores = scene("mixed", 500)
    boxes, copy = rotate((boxes / 2).round() * 2), torch.arange(200)[:, None]
    expected = (reference.nms_rotated(boxes, scores, 0.3) + 500 * copy).T.flatten()
    copies = boxes + 4000.0 * torch.cat([copy % 20, copy // 20, 0 * copy.repeat(1, 3)], 1)[:, None]
    assert keep(copies.flatten(0, 1), scores.repeat(200), 0.3) == expected.tolist()


@pytest.mark.parametrize("op", [ops.nms_rotated, torch.ops.yolo_fast.nms_rotated, reference.nms_rotated])
def test_bad_arguments(op):
    with pytest.raises(ValueError, match=r"\[n, 5\] and \[n\]"):
        op(torch.zeros(3, 4), torch.zeros(3), 0.5)
    with pytest.raises(ValueError, match="'iou' or 'probiou' for rotated boxes"):
        op(torch.zeros(3, 5), torch.zeros(3), 0.5, overlap="diou")
