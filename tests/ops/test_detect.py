"""``detect`` for every head on every backend."""

import math

import pytest
import torch
from loss_cases import quiet_interpreter

from yolo_fast import YOLOX, Detections, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops, reference

pytestmark = quiet_interpreter
KERNELS = pytest.mark.backends("cpu", "cuda", "triton")

# Classes 0 and 1 are roots, and so is 7. The children of 0 come in two groups.
TREE = (-1, -1, 0, 0, 1, 1, 0, -1, 2, 2, 2, 6, 6, 7, *[9] * 20, 13)
HEADS = {
    "v1": YOLOv1(num_classes=5, grid_size=(3, 5), boxes_per_cell=3),
    "v1 darknet": YOLOv1.darknet(grid_size=4),
    "v2": YOLOv2(),
    "v2 logistic": YOLOv2(num_classes=3, softmax=False),
    "v2 tree": YOLOv2(num_classes=len(TREE), tree=TREE, anchors=[(30, 40), (90, 70)], tree_threshold=0.3),
    "v3": YOLOv3(num_classes=35),
    "v3 codings": YOLOv3(num_classes=3, scale_x_y=(1.05, 2, 1), new_coords=(False, True, True)),
    "v5": YOLOv5(num_classes=9),
    "v5 one class": YOLOv5(num_classes=1),
    "v8": YOLOv8(num_classes=18),
    "v8 plain distances": YOLOv8(num_classes=1, reg_max=1),
    "yolox": YOLOX(num_classes=4),
}


def prediction(head, images, image_size, seed=0):
    """Random outputs, of which a fair share passes a threshold of 0.25."""
    generator = torch.Generator().manual_seed(seed)
    layout, channels = head.geometry(images, image_size), 5 + head.num_classes

    def logits(*shape):
        return torch.randn(images, *shape, generator=generator) * 1.5 - 1

    if isinstance(head, YOLOv1):
        return [logits(*head.encoded_shapes(layout)[0][1:]) / 3 + 0.7]
    if isinstance(head, YOLOv8):
        return [logits(4 * head.reg_max, layout.boxes) + 2, logits(head.num_classes, layout.boxes) - 2]
    if isinstance(head, YOLOv5):
        return [logits(*level, channels) for level in layout.levels]
    return [logits(level.anchors * channels, level.rows, level.columns) for level in layout.levels]


def reversed_memory(tensor):
    order = [0, *range(tensor.dim() - 1, 0, -1)]
    return tensor.permute(order).contiguous().permute(order)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(tensor):
    return torch.nn.functional.pad(tensor, (1, 2, 0, 1), value=9.0)[..., :-1, 1:-2]


@pytest.fixture
def run(backend, device):
    def call(pred, head, change=lambda tensor: tensor, **options):
        found = ops.detect([change(tensor.to(device)) for tensor in pred], head, backend=backend, **options)
        return Detections(*(field.cpu() for field in found))

    return call


@pytest.fixture
def size(backend, device):
    """Odd grids; smaller where the kernels are emulated or interpreted."""
    return (160, 224) if backend == "cpu" or device.type == "cuda" else (32, 96)


def assert_same(found, expected):
    """The same candidates. Scores within rounding of each other may come in either order."""
    assert torch.equal(found.counts, expected.counts)
    torch.testing.assert_close(found.scores, expected.scores, rtol=1e-5, atol=1e-7)

    def by_id(detections):
        order = (detections.indices * 2**20 + detections.labels).argsort(1)
        return [field[torch.arange(len(order))[:, None], order] for field in detections[:4]]

    torch.testing.assert_close(by_id(found), by_id(expected), rtol=1e-5, atol=1e-4, equal_nan=True)


@KERNELS
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("multi_label", [False, True])
def test_matches_the_reference(run, size, name, multi_label):
    head = HEADS[name]
    pred = prediction(head, 2, size)
    options = {
        "image_size": size,
        "multi_label": multi_label,
        "score_threshold": 0.05 if multi_label else 0.1,
    }
    expected = reference.detect(pred, head, **options)
    assert expected.counts.min() > 0
    assert_same(run(pred, head, **options), expected)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", ["v1", "v1 darknet", "v2", "v3", "v5", "v8", "yolox"])
@pytest.mark.parametrize(
    ("change", "dtype"),
    [(channels_last, torch.float32), (sliced, torch.float16), (reversed_memory, torch.bfloat16)],
)
def test_strides_and_types_change_no_bit(run, size, name, change, dtype):
    head = HEADS[name]
    pred = [tensor.to(dtype) for tensor in prediction(head, 1, size)]
    for multi_label in (False, True):
        options = {"image_size": size, "multi_label": multi_label, "score_threshold": 0.3}
        expected = run(pred, head, torch.Tensor.float, **options)
        assert all(map(torch.equal, run(pred, head, change, **options), expected))


@KERNELS
@pytest.mark.parametrize("name", HEADS)
def test_extreme_and_nan_outputs(run, size, name):
    head = HEADS[name]
    generator = torch.Generator().manual_seed(1)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 100.0, 50.0, -60.0])
    pred = [
        tensor.where(
            torch.rand(tensor.shape, generator=generator) > 0.02,
            odd[torch.randint(len(odd), tensor.shape, generator=generator)],
        )
        for tensor in prediction(head, 1, size)
    ]
    options = {"image_size": size, "iou_threshold": 1.0, "max_detections": 2500}
    for more in ({"score_threshold": -1.0}, {"score_threshold": 0.6, "multi_label": True}):
        found, expected = run(pred, head, **options, **more), reference.detect(pred, head, **options, **more)
        # A huge size leaves a corner no finer than its own rounding.
        assert_same(
            found._replace(boxes=found.boxes.isnan()), expected._replace(boxes=expected.boxes.isnan())
        )


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("logit", [-80.0, -7.0, 0.0, 0.3, 12.0, 16.0, 40.0])
def test_the_gate_lets_through_all_that_passes(run, logit):
    head = YOLOv8(num_classes=1, strides=[8], reg_max=1)
    pred = [torch.zeros(1, 4, 64), torch.full((1, 1, 64), logit)]
    options = {"image_size": (64, 64), "max_detections": 1}
    score = run(pred, head, score_threshold=-1.0, **options).scores[0, 0]
    assert run(pred, head, score_threshold=score.item(), **options).counts == 0
    assert run(pred, head, score_threshold=score.nextafter(score * 0).item(), **options).counts == 1


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["v2 tree", "v3", "v8"])
def test_more_candidates_than_a_shortlist(run, name):
    head, size = HEADS[name], (416, 416)
    pred = prediction(head, 1, size)
    options = {"image_size": size, "multi_label": True, "score_threshold": 1e-4, "class_agnostic": True}
    assert_same(
        run(pred, head, iou_threshold=0.2, **options),
        reference.detect(pred, head, iou_threshold=0.2, **options),
    )


def test_v1_takes_a_cells_most_confident_box(run):
    head = YOLOv1(num_classes=2, grid_size=(1, 2))
    cells = [
        [0.5, 0.5, 0.1, 0.2, 0.6, 0.5, 0.5, 0.3, 0.4, 0.8, 0.5, 0.9],
        [0.5, 0.5, 0.2, 0.2, 0.7, 0.1, 0.1, 0.1, 0.1, 0.7, 0.6, 0.6],
    ]
    pred, options = [torch.tensor([[cells]])], {"image_size": (100, 200), "iou_threshold": 1.0}
    found = run(pred, head, max_detections=3, **options)
    assert (found.indices.tolist(), found.labels.tolist()) == ([[2, 1, -1]], [[1, 0, -1]])
    torch.testing.assert_close(found.scores, torch.tensor([[0.72, 0.42, 0]]))
    torch.testing.assert_close(found.boxes[0, :2], torch.tensor([[20.0, 30, 80, 70], [130, 40, 170, 60]]))
    assert run(pred, head, multi_label=True, **options).counts == 8


@pytest.mark.parametrize(("threshold", "label"), [(0.95, 0), (0.7, 0), (0.6, 2), (0.2, 5)])
def test_a_tree_is_descended_while_it_is_certain(run, threshold, label):
    """The path 0, 2, 5 has the probabilities 0.9, 0.72 and 0.432, and the certainties 0.9, 0.648 and 0.28."""
    head = YOLOv2(num_classes=6, tree=[-1, -1, 0, 0, 2, 2], anchors=[(9, 9)], tree_threshold=threshold)
    pred = torch.cat([torch.zeros(5), torch.tensor([0.9, 0.1, 0.8, 0.2, 0.4, 0.6]).log()]).view(1, 11, 1, 1)
    found = run([pred], head, max_detections=1)
    assert (found.labels.item(), found.scores.item()) == (label, 0.5)


def test_v5_with_one_class_scores_by_objectness(run):
    head = YOLOv5(num_classes=1, anchors=[(8, 8)], masks=[[0]], strides=[8])
    found = run([torch.tensor([0.0, 0, 0, 0, 0, -9]).view(1, 1, 1, 1, 6)], head, max_detections=1)
    assert (found.scores.item(), found.boxes.tolist()) == (0.5, [[[0, 0, 8, 8]]])


@pytest.mark.parametrize("name", ["v1", "v3", "v8"])
def test_a_batch_of_no_images(run, name):
    found = run(prediction(HEADS[name], 0, (32, 32)), HEADS[name], image_size=(32, 32))
    assert found.boxes.shape == (0, 300, 4)


def test_bad_arguments():
    head = HEADS["v8"]
    pred = prediction(head, 1, (32, 32))
    with pytest.raises(ValueError, match="needs image_size"):
        ops.detect(pred, head)
    with pytest.raises(ValueError, match="pred for YOLOv8"):
        ops.detect(pred, head, image_size=(64, 32))
    with pytest.raises(ValueError, match="whole pixels"):
        ops.detect(pred, head, image_size=(32.0, 32.0))
    with pytest.raises(ValueError, match="classes must be"):
        ops.detect(pred, head, image_size=(32, 32), classes=[18])
    with pytest.raises(TypeError, match="pred must be"):
        ops.detect([tensor.long() for tensor in pred], head, image_size=(32, 32))
    with pytest.raises(TypeError, match="head must be"):
        ops.detect(pred, YOLOv8)


@pytest.mark.backends("cpu", "cuda", "reference")
def test_diou_is_measured_in_fractions_of_the_image(run):
    head, size, options = (
        HEADS["v3"],
        (32, 160),
        {"overlap": "diou", "iou_threshold": 0.05, "class_agnostic": True},
    )
    pred = prediction(head, 1, size)
    boxes, scores = ops.decode(pred, head)
    normalised = reference.multiclass_nms(boxes / torch.tensor([160, 32, 160, 32]), scores, **options).indices
    in_pixels = reference.multiclass_nms(boxes, scores, **options).indices
    assert not torch.equal(normalised, in_pixels)
    assert torch.equal(run(pred, head, **options).indices, normalised)
    assert torch.equal(run(pred, head, diou_size=(1, 1), **options).indices, in_pixels)


@pytest.mark.parametrize("detect", [ops.detect, reference.detect])
def test_a_score_threshold_in_per_cent_is_refused(detect):
    with pytest.raises(ValueError, match=r"score_threshold must be at most 1.*for 25%, use 0\.25"):
        detect(prediction(HEADS["v3"], 1, (32, 32)), HEADS["v3"], score_threshold=25)
