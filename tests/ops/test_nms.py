"""``nms`` and ``batched_nms`` on every backend."""

import math

import fuzz_nms
import numpy as np
import pytest
import torch
from loss_cases import quiet_interpreter
from nms_scenes import SCENES, corners, hostile, scene

from yolo_fast import ops, reference

NAN, INF = math.nan, math.inf
THRESHOLDS = [0.0, 1e-7, 0.1, 1 / 3, 0.5, 0.6, 0.9, 0.999999, 1.0]
pytestmark = quiet_interpreter
KERNELS = pytest.mark.backends("cpu", "cuda", "triton")


@pytest.fixture
def keep(backend, device):
    """``keep(boxes, scores, threshold, idxs)`` as a list. Scores fall in the order listed by default."""

    def run(boxes, scores=None, threshold=0.5, idxs=None):
        boxes = boxes if torch.is_tensor(boxes) else torch.tensor(boxes, dtype=torch.float32)
        scores = -torch.arange(len(boxes)).float() if scores is None else torch.as_tensor(scores)
        boxes, scores = boxes.to(device), scores.to(device)
        if idxs is None:
            kept = ops.nms(boxes, scores, threshold, backend=backend)
        else:
            kept = ops.batched_nms(
                boxes, scores, torch.as_tensor(idxs).to(device), threshold, backend=backend
            )
        assert (kept.dtype, kept.device) == (torch.int64, boxes.device)
        return kept.tolist()

    return run


def size_for(backend, device, count):
    """Emulated and interpreted kernels get smaller inputs, which still span several tiles."""
    return (
        count
        if backend == "cpu" or device.type == "cuda"
        else min(count, 280 if backend == "triton" else 600)
    )


@pytest.mark.parametrize(
    ("boxes", "threshold", "idxs", "expected"),
    [
        ([[10, 10, 11, 11], [10.3, 10, 11.3, 11], [3990, 3990, 4000, 4000]], 0.5, [1202, 1202, 0], [0, 2]),
        ([[0, 0, 10, 10], [-11, -11, -1, -1]], 0.5, [0, 1], [0, 1]),
        ([[0, 0, 10, 10], [1, 1, 11, 11], [NAN, 0, 5, 5]], 0.5, None, [0, 2]),
        ([[0, 0, INF, INF], [0, 0, INF, INF], [0, 0, 1, 1]], 0.0, None, [0, 1, 2]),
        ([[5, 5, 5, 5]] * 2, 0.5, None, [0, 1]),
        ([[9, 9, 1, 1], [9, 9, 1, 1], [1, 1, 9, 9]], 0.0, None, [0, 1, 2]),
        ([[0, 0, 2, 1], [0, 0, 1, 1]], 0.5, None, [0, 1]),
        ([[0, 0, 10, 1], [0, 0, 6, 1]], 0.6, None, [0]),
        ([[0, 0, 1, 1], [1, 0, 2, 1], [0.99, 0.99, 9, 9]], 0.0, None, [0, 1]),
        ([[0, 0, 1, 1]] * 2, 1.0, None, [0, 1]),
    ],
)
def test_small_cases(keep, boxes, threshold, idxs, expected):
    assert keep(boxes, None, threshold, idxs) == expected


def test_no_boxes(keep):
    assert keep(torch.zeros(0, 4)) == []
    assert keep(torch.zeros(0, 4), idxs=torch.zeros(0, dtype=torch.int64)) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_widened_first(keep, dtype):
    boxes, scores = torch.tensor([[0.0, 0, 300, 300], [2, 2, 302, 302]]), torch.tensor([0.9, 0.8])
    assert keep(boxes.to(dtype), scores.to(dtype)) == [0]
    assert keep(boxes, scores.to(dtype)) == [0]
    boxes, scores = (tensor.to(dtype) for tensor in scene("clustered", 300))
    assert keep(boxes, scores) == reference.nms(boxes.float(), scores.float(), 0.5).tolist()


def test_order_of_odd_scores(keep):
    scores = [NAN, -INF, -0.0, 0.0, INF, -NAN, 1e-45, -1.0]
    assert keep([[3 * i, 0, 3 * i + 1, 1] for i in range(8)], scores) == [4, 6, 2, 3, 7, 1, 0, 5]


def test_ties_go_to_the_lower_index(keep):
    boxes = [[3 * i, 0, 3 * i + 1, 1] for i in range(1001)]
    assert keep(boxes, torch.ones(1001), idxs=torch.arange(1001) % 3) == list(range(1001))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("count", [2, 16, 17, 33, 256, 257, 1025, 2048, 2049, 9000, 70_000])
def test_any_spread_of_scores_is_sorted(keep, count):
    uniform = torch.rand(count, generator=torch.Generator().manual_seed(count))
    close = 0.5 + (uniform * 300).floor() * 2**-24
    outliers = close.where(torch.arange(count) % 50 > 1, (uniform - 0.5) * 1e38)
    ramp = torch.arange(count).float()
    for scores in (uniform, uniform**40, uniform.bfloat16(), close, outliers, ramp, -ramp, ramp % 32):
        assert keep(torch.zeros(count, 4), scores) == scores.argsort(descending=True, stable=True).tolist()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threshold", [0.001, 0.3, 0.5, 0.95])
@pytest.mark.parametrize("pairs", [20, 500, 3000])
def test_pairs_within_rounding_of_the_threshold(keep, threshold, pairs):
    generator = torch.Generator().manual_seed(pairs)
    sizes = 1 + torch.rand(pairs, 2, generator=generator)
    low = torch.stack([torch.zeros(pairs), 3.0 * torch.arange(pairs)], 1)
    nudge = 1 + torch.randint(-3, 4, (pairs, 1), generator=generator) * 2**-23
    narrow = sizes * torch.cat([threshold * nudge, torch.ones(pairs, 1)], 1)
    boxes = torch.cat([low.repeat(2, 1), low.repeat(2, 1) + torch.cat([sizes, narrow])], 1)
    scores = torch.rand(2 * pairs, generator=generator)
    expected = reference.nms(boxes, scores, threshold).tolist()
    assert 1.1 * pairs < len(expected) < 1.9 * pairs
    assert keep(boxes, scores, threshold) == expected


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.6])
def test_thin_boxes_of_both_directions(keep, threshold):
    uniform = torch.rand(7000, 4, generator=torch.Generator().manual_seed(0))
    flat = torch.cat([torch.full((7000, 1), 300.0), 0.3 * 0.001 ** uniform[:, 2:3]], 1)
    boxes = corners(100 * uniform[:, :2], flat.where(torch.arange(7000)[:, None] % 2 == 0, flat.flip(1)))
    assert keep(boxes, uniform[:, 3], threshold) == reference.nms(boxes, uniform[:, 3], threshold).tolist()


def test_a_chain_keeps_every_second_box(keep, backend, device):
    count = size_for(backend, device, 3000)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([0.0, 0, 10, 10]) + order[:, None] * torch.tensor([3.0, 0, 3, 0])
    assert order[keep(boxes, -order.float())].tolist() == list(range(0, count, 2))


@pytest.mark.parametrize(
    ("idxs", "expected"),
    [
        (torch.tensor([5, 5 + 2**32, -(2**63), 5 + 2**32]), [0, 1, 2]),
        (torch.tensor([-1, 2**31 - 1, -1, 0], dtype=torch.int32), [0, 1, 3]),
        (torch.tensor([255, 1, 255, 1], dtype=torch.uint8), [0, 1]),
        (torch.tensor([True, True, False, False]), [0, 2]),
        (torch.tensor([0.0, -0.0, 0.5, 0.25]), [0, 2, 3]),
        (torch.tensor([NAN, NAN, 1, 1]), [0, 1, 2]),
        (torch.tensor([7]).expand(4), [0]),
    ],
)
def test_groups_are_compared_as_they_are(keep, idxs, expected):
    assert keep([[0, 0, 1, 1]] * 4, idxs=idxs) == expected


def test_strided_inputs_are_read_in_place_and_left_alone(keep, device):
    boxes, scores = scene("clustered", 200)
    table = torch.cat([scores[:, None], boxes], 1).to(device).T.contiguous().T.requires_grad_()
    before = table.detach().clone()
    assert keep(table[::2, 1:], table[::2, 0]) == reference.nms(boxes[::2], scores[::2], 0.5).tolist()
    assert torch.equal(table, before)


@KERNELS
@pytest.mark.parametrize("seed", range(12))
def test_hostile_scenes_match_the_reference(keep, backend, device, seed):
    boxes, scores = hostile(size_for(backend, device, 1300), seed)
    idxs = torch.arange(len(boxes)) % 2 * 2**40 if seed >= 8 else None
    on_the_cpu = backend == "cpu"
    for threshold in THRESHOLDS[seed // 4 :: 3] if on_the_cpu else [THRESHOLDS[seed % 9]]:
        expected = reference.batched_nms(boxes, scores, idxs, threshold)
        assert keep(boxes, scores, threshold, idxs) == expected.tolist(), threshold


@pytest.mark.parametrize("name", SCENES)
def test_scenes_match_torchvision(keep, backend, device, name):
    torchvision = pytest.importorskip("torchvision")
    boxes, scores = scene(name, size_for(backend, device, 4500))
    for threshold in (0.0, 0.3, 0.7) if backend == "cpu" else (0.3,):
        assert keep(boxes, scores, threshold) == torchvision.ops.nms(boxes, scores, threshold).tolist()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threshold", [0.01, 0.25, 0.5, 0.7, 0.95])
@pytest.mark.parametrize("pairs", [150, 1500])  # a list, and a grid
def test_pairs_on_the_knife_edge_are_found_by_the_index(keep, threshold, pairs):
    """Each box has a partner within rounding of the threshold, as far off or as unlike as that allows."""
    torchvision = pytest.importorskip("torchvision")
    first = scene("scattered", pairs)[0] * 4 - 1000
    width, each = first[:, 2] - first[:, 0], torch.arange(pairs)
    shift, none = width * (1 - threshold) / (1 + threshold), 0 * width
    second = first.clone()
    second[:, 0] += torch.stack([shift, width * (1 - threshold), none])[each % 3, each]
    second[:, 2] += torch.stack([shift, none, width / threshold - width])[each % 3, each]
    across, scores = torch.cat([first, second]), scene("scattered", 2 * pairs)[1]
    for boxes in (across, across[:, [1, 0, 3, 2]], -across.roll(2, 1) / 4096):
        expected = torchvision.ops.nms(boxes, scores, threshold).tolist()
        assert len(expected) < 1.9 * pairs
        assert keep(boxes, scores, threshold) == expected


@pytest.mark.backends("cpu")
def test_a_grid_too_large_for_the_cache(keep):
    """Copies of one scene, on whole pixels so that moving them changes no IoU."""
    boxes, scores = scene("mixed", 1000)
    boxes, copy = boxes.round(), torch.arange(400)[:, None]
    expected = (reference.nms(boxes, scores, 0.3) + 1000 * copy).T.flatten()
    copies = boxes + 4000.0 * torch.cat([copy % 20, copy // 20], 1).repeat(1, 2)[:, None]
    assert keep(copies.flatten(0, 1), scores.repeat(400), 0.3) == expected.tolist()


@pytest.mark.backends("cpu")
def test_random_calls_of_every_op_match_the_reference(backend):
    fuzz_nms.run(backend, 1000, 120)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("spread", ["uniform", "ties", "outliers"])
@pytest.mark.large
def test_long_lists_are_sorted(keep, backend, device, spread):
    count = 70_000 if backend == "cpu" or device.type == "cuda" else 2500
    _, scores = scene("scattered", count)
    if spread == "ties":
        scores = (scores * 20).floor()
    elif spread == "outliers":
        scores = torch.cat([0.5 + scores[2:] * 1e-4, torch.tensor([-INF, INF])])
    assert keep(torch.zeros(count, 4), scores) == scores.argsort(descending=True, stable=True).tolist()


@pytest.mark.backends("cpu")
def test_real_outputs_match_torchvision(keep, data_dir):
    torchvision = pytest.importorskip("torchvision")
    faces = np.load(data_dir / "prenms/faces_crowded.npz")
    boxes, scores = torch.from_numpy(faces["boxes"][0]), torch.from_numpy(faces["scores"][0, :, 0])
    best = scores.topk(6000).indices
    assert keep(boxes[best], scores[best]) == torchvision.ops.nms(boxes[best], scores[best], 0.5).tolist()


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "error", "message"),
    [
        (torch.zeros(3, 5), torch.zeros(3), 0.5, ValueError, r"\[n, 4\] and \[n\]"),
        (torch.zeros(3, 4), torch.zeros(2), 0.5, ValueError, r"\[n, 4\] and \[n\]"),
        (torch.zeros(3, 4), torch.zeros(3, 1), 0.5, ValueError, r"\[n, 4\] and \[n\]"),
        (torch.zeros(3, 4).long(), torch.zeros(3), 0.5, TypeError, "float32"),
        (torch.zeros(3, 4), torch.zeros(3), -0.1, ValueError, "between 0 and 1"),
        (torch.zeros(3, 4), torch.zeros(3), NAN, ValueError, "between 0 and 1"),
        (torch.zeros(4).expand(2**31, 4), torch.zeros(1).expand(2**31), 0.5, ValueError, "may be"),
    ],
)
@pytest.mark.parametrize("nms", [ops.nms, torch.ops.yolo_fast.nms, reference.nms])
def test_bad_arguments(nms, boxes, scores, threshold, error, message):
    with pytest.raises(error, match=message):
        nms(boxes, scores, threshold)


def test_bad_groups():
    for batched_nms in (ops.batched_nms, torch.ops.yolo_fast.batched_nms):
        with pytest.raises(ValueError, match="idxs must be"):
            batched_nms(torch.zeros(3, 4), torch.zeros(3), torch.zeros(2), 0.5)


def test_float64_runs_the_reference_in_float64():
    boxes = torch.tensor([[0, 0, 2, 1], [0, 0, 1 + 1e-12, 1]], dtype=torch.float64)
    scores = torch.tensor([1.0, 0.5])
    assert ops.nms(boxes, scores, 0.5).tolist() == [0]
    with pytest.raises(TypeError, match="float64"):
        ops.nms(boxes, scores, 0.5, backend="cpu")
    with pytest.raises(TypeError, match="float64"):
        torch.ops.yolo_fast.nms(boxes, scores, 0.5)
