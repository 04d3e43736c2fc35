"""``soft_nms`` on every backend."""

import math

import pytest
import torch
from nms_scenes import SCENES, assert_soft_close, hostile, scene

from yolo_fast import ops, reference

NAN, INF = math.nan, math.inf
pytestmark = pytest.mark.backends("cpu", "cuda", "reference")
KERNELS = pytest.mark.backends("cpu", "cuda")
METHODS = pytest.mark.parametrize("method", ["linear", "gaussian"])
HALVES = [[0, 0, 2, 1], [0, 0, 1, 1], [9, 9, 10, 10]]  # the first two have an IoU of 0.5


@pytest.fixture
def soft(backend, device):
    def run(boxes, scores, idxs=None, **options):
        tensors = [
            x.to(device) if torch.is_tensor(x) else torch.tensor(x, device=device).float()
            for x in (boxes, scores)
        ]
        idxs = None if idxs is None else torch.as_tensor(idxs).to(device)
        indices, decayed = ops.soft_nms(*tensors, idxs=idxs, backend=backend, **options)
        assert (indices.dtype, decayed.dtype) == (torch.int64, torch.float32)
        return indices.cpu(), decayed.cpu()

    return run


@pytest.mark.parametrize(
    ("boxes", "scores", "options", "expected"),
    [
        (HALVES, [1, 0.75, 0.5], {}, {0: 1, 2: 0.5, 1: 0.375}),
        (HALVES, [1, 0.75, 0.5], {"iou_threshold": 0.5}, {0: 1, 1: 0.75, 2: 0.5}),
        (HALVES, [1, 0.75, 0.5], {"idxs": [7, 7 + 2**32, 7]}, {0: 1, 1: 0.75, 2: 0.5}),
        (HALVES, [1, 0.75, 0.5], {"score_threshold": 0.5}, {0: 1, 2: 0.5}),
        (HALVES, [1, 0.75, 0.5], {"score_threshold": 2}, {}),
        (HALVES, [1, 1, 0.5], {}, {0: 1, 1: 0.5, 2: 0.5}),  # ties, before and after the decay
        (
            HALVES,
            [1, 1, 0.5],
            {"method": "gaussian", "sigma": 0.25, "iou_threshold": 0.9},
            {0: 1, 2: 0.5, 1: 1 / math.e},
        ),
        (HALVES, [NAN, 0.75, -1], {}, {1: 0.75}),
        ([[0, 0, 1, 1]] * 3, [INF, INF, 1], {"score_threshold": 0}, {0: INF, 2: 0}),
        ([[5, 5, 5, 5]] * 2 + [[NAN, 0, 9, 9]], [1, 1, 1], {"method": "gaussian"}, {0: 1, 1: 1, 2: 1}),
        (torch.zeros(0, 4), torch.zeros(0), {}, {}),
    ],
)
def test_small_cases(soft, boxes, scores, options, expected):
    indices, decayed = soft(boxes, scores, **options)
    assert indices.tolist() == list(expected)
    assert decayed.tolist() == pytest.approx(list(expected.values()))


@KERNELS
@METHODS
@pytest.mark.parametrize("name", SCENES)
def test_scenes_match_the_reference_in_float64(soft, backend, device, name, method):
    is_fast = backend == "cpu" or device.type == "cuda"
    boxes, scores = scene(name, 1300 if is_fast or name == "scattered" else 100)
    for idxs in (None, torch.arange(len(boxes)) % 3)[: 1 + is_fast]:
        options = {"method": method, "idxs": idxs, "score_threshold": 0.05}
        assert_soft_close(
            soft(boxes, scores, **options), reference.soft_nms(boxes.double(), scores.double(), **options)
        )


@KERNELS
@pytest.mark.parametrize("seed", range(8))
def test_linear_decay_of_hostile_scenes_is_the_reference_bit_for_bit(soft, backend, device, seed):
    boxes, scores = hostile(400 if backend == "cpu" or device.type == "cuda" else 60, seed)
    options = {"iou_threshold": [0.0, 1 / 3][seed % 2], "score_threshold": [0.0, 0.001][seed // 4]}
    torch.testing.assert_close(
        soft(boxes, scores, **options), reference.soft_nms(boxes, scores, **options), rtol=0, atol=0
    )


@KERNELS
def test_a_box_that_many_decay_takes_them_best_first(soft):
    """Seventy strips that touch only the last box. Rounding shows the order of their factors."""
    widths, scores = 0.5 + torch.rand(2, 71, generator=torch.Generator().manual_seed(0))
    left = 2.0 * torch.arange(71)
    boxes = torch.stack([left, torch.zeros(71), left + widths, torch.ones(71)], 1)
    boxes[70], scores[70] = torch.tensor([0, 0, 140, 1]), 0.4
    expected = reference.soft_nms(boxes, scores, 0.0)
    torch.testing.assert_close(soft(boxes, scores, iou_threshold=0.0), expected, rtol=0, atol=0)


@KERNELS
def test_a_chain_in_which_each_box_waits_for_the_last(soft):
    boxes = torch.tensor([0.0, 0, 1000, 1]) + torch.arange(24)[:, None] * torch.tensor([990.0, 0, 990, 0])
    scores = 0.9 ** torch.arange(24.0).flip(0)
    expected = reference.soft_nms(boxes, scores, 0.0)
    torch.testing.assert_close(soft(boxes, scores, iou_threshold=0.0), expected, rtol=0, atol=0)


@KERNELS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_strided_half_inputs_are_widened_and_left_alone(soft, device, dtype):
    boxes, scores = scene("clustered", 120)
    table = torch.cat([scores[:, None], boxes], 1).to(device, dtype)[::2]
    before = table.clone()
    assert_soft_close(
        soft(table[:, 1:], table[:, 0]), reference.soft_nms(before[:, 1:].cpu(), before[:, 0].cpu())
    )
    assert torch.equal(table, before)


@pytest.mark.backends("cpu")
@METHODS
def test_matches_opencv(soft, method):
    dnn = pytest.importorskip("cv2").dnn
    boxes, scores = scene("clustered", 500)
    boxes = boxes.round()
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).int().tolist()
    number = getattr(dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    decayed, indices = dnn.softNMSBoxes(rectangles, scores.tolist(), 0.01, 0.3123, 0, 0.5, number)
    found = soft(boxes, scores, method=method, score_threshold=0.01, iou_threshold=0.3123)
    assert_soft_close(found, (torch.tensor(indices).long(), torch.tensor(decayed)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hard"}, "'linear' or 'gaussian'"),
        ({"sigma": 0.0}, "sigma"),
        ({"sigma": NAN}, "sigma"),
        ({"score_threshold": -1.0}, "0 or more"),
        ({"iou_threshold": 30.0}, "between 0 and 1"),
        ({"idxs": torch.zeros(2)}, "idxs must be"),
    ],
)
@pytest.mark.parametrize("op", [ops.soft_nms, torch.ops.yolo_fast.soft_nms, reference.soft_nms])
def test_bad_arguments(op, options, message):
    usual = {"iou_threshold": 0.3, "method": "linear", "sigma": 0.5, "score_threshold": 0.001}
    with pytest.raises(ValueError, match=message):
        op(torch.zeros(3, 4), torch.zeros(3), **usual | options)
