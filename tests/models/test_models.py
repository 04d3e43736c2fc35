import io
import json

import pytest
import torch
from doc_examples import run_examples
from torch import nn

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, geometry, models, ops
from yolo_fast.models import Network, zoo
from yolo_fast.models.layers import Conv, Linear, Mark, MaxPool, Output, Reorg, Route, Shape

TRUNK = [Conv(4, stride=2), MaxPool(), Conv(8, stride=2), zoo.BACKBONE, Mark("fine")]
TWO_LEVELS = {"strides": (8, 16), "num_classes": 3}
ANCHORS = {"anchors": ((4, 4), (8, 8), (16, 16), (30, 30)), "masks": ((0, 1), (2, 3))}


def two_levels(end):
    return [*TRUNK, *end, Route(("fine",)), Conv(8, stride=2), *end]


SMALL = {
    "v1": ([*TRUNK, *zoo.output()], YOLOv1(3, grid_size=(4, 6))),
    "v1 dense": ([*TRUNK, Linear("all", activation="linear"), Output()], YOLOv1(3, grid_size=2)),
    "v1 darknet": ([*TRUNK, Linear("all", activation="linear"), Output()], YOLOv1.darknet(num_classes=3)),
    "v2": ([*TRUNK, *zoo.output()], YOLOv2(3, stride=8)),
    "v3": (two_levels(zoo.output()), YOLOv3(**TWO_LEVELS, **ANCHORS)),
    "v5": (two_levels(zoo.output()), YOLOv5(**TWO_LEVELS, **ANCHORS)),
    "v8": (two_levels(zoo.decoupled([Conv(4)], [Conv(6)])), YOLOv8(**TWO_LEVELS, reg_max=4)),
    "yolox": (two_levels(zoo.decoupled([Conv(4)], [])), YOLOX(**TWO_LEVELS)),
}


def outline(make, *args, **options):
    with torch.device("meta"):
        return make(*args, **options)


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def run(model, seed=0):
    images = torch.rand(2, 3, *model.image_size, generator=torch.Generator().manual_seed(seed))
    return geometry.as_tensors(model(images))


@pytest.mark.parametrize(
    ("name", "classes", "floats"),
    [
        ("yolov1-tiny", 20, 27_099_950),
        ("yolov2", 80, 50_983_561),
        ("yolov2", 20, 50_676_061),
        ("yolov3", 80, 62_001_757),
        ("yolov3-tiny", 80, 8_858_734),
    ],
)
def test_sizes_are_darknets(name, classes, floats):
    state = outline(models.build, name, classes).state_dict()
    assert sum(tensor.numel() for tensor in state.values() if tensor.is_floating_point()) == floats


@pytest.mark.parametrize(("name", "convolutions", "linears"), [("yolov1", 24, 2), ("fast-yolo", 9, 3)])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_papers_networks(name, convolutions, linears, batch_norm):
    model = outline(models.build, name, batch_norm=batch_norm)
    counts = [count(model, kind) for kind in (nn.Conv2d, nn.Linear, nn.BatchNorm2d)]
    assert counts == [convolutions, linears, convolutions * batch_norm]
    assert (model.image_size, model.size_multiple, model.layers[-2].activation) == (
        (448, 448),
        None,
        "linear",
    )
    assert model(torch.empty(2, 3, 448, 448, device="meta")).shape == (2, 7, 7, 30)


@pytest.mark.parametrize("name", ["yolov2", "yolov2-tiny", "yolov3", "yolov3-tiny", "yolov8-small"])
def test_networks_from_v2_on_take_other_sizes(name):
    model = outline(models.build, name, 3)
    pred = geometry.as_tensors(model(torch.empty(2, 3, 64, 96, device="meta")))
    expected = model.head.shapes(model.head.geometry(2, (64, 96)))
    assert [tuple(p.shape) for p in pred] == list(map(tuple, expected))
    with pytest.raises(ValueError, match="multiples of 32"):
        model(torch.empty(2, 3, 64, 80, device="meta"))


@pytest.mark.parametrize(("name", "convolutions"), [("yolov1", 20), ("yolov2", 18), ("yolov3", 52)])
def test_classifier_forms(name, convolutions):
    model = outline(models.build_classifier, name, 10)
    assert (count(model, nn.Conv2d), count(model, nn.Linear)) == (convolutions, 1)
    assert model(torch.empty(2, 3, 448, 448, device="meta")).shape == (2, 10)


def test_a_classifiers_backbone_goes_to_its_detector():
    classifier, detector = models.build_classifier("yolov3-tiny", 5), models.build("yolov3-tiny", 2)
    classifier(torch.rand(2, 3, 32, 32))  # moves the running statistics
    assert detector.copy_weights(classifier) == 7
    end = detector.layers.index(zoo.BACKBONE)
    torch.testing.assert_close(detector.blocks[:end].state_dict(), classifier.blocks[:end].state_dict())
    with pytest.raises(ValueError, match="share no weights"):
        detector.copy_weights(Network(*SMALL["v2"], (32, 48)))


@pytest.mark.parametrize("name", SMALL)
def test_a_network_ends_in_any_head(name):
    model = Network(*SMALL[name], (32, 48))
    pred = run(model)
    assert model.head.geometry_of([p.shape for p in pred], (32, 48)).batch == 2
    sum(p.square().sum() for p in pred).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


@pytest.mark.parametrize("name", SMALL)
def test_a_checkpoint_of_plain_data_rebuilds_it(name):
    model, file = Network(*SMALL[name], (32, 48), epsilon=1e-2).eval(), io.BytesIO()
    torch.save({"model": model.describe(), "state": model.state_dict()}, file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    for description in (saved["model"], json.loads(json.dumps(saved["model"]))):
        rebuilt = Network.from_description(description).eval()
        rebuilt.load_state_dict(saved["state"])
        assert (rebuilt.head, rebuilt.layers) == (model.head, model.layers)
        torch.testing.assert_close(run(rebuilt), run(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "boxes"),
    [
        ("v1", lambda p: p[0][..., :10]),
        ("v3", lambda p: p[1].unflatten(1, (2, -1))[:, :, :5]),
        ("v5", lambda p: p[1][..., :5]),
        ("v8", lambda p: p[0]),
        ("yolox", lambda p: p[1][:, :5]),
    ],
)
def test_a_new_class_count_keeps_the_boxes(name, boxes):
    model = Network(*SMALL[name], (32, 48)).eval()
    tuned = model.with_head(num_classes=7)
    assert tuned.head.num_classes == 7
    torch.testing.assert_close(boxes(run(tuned)), boxes(run(model)))


def test_a_fresh_yolov8_head_gives_a_small_object_weight():
    torch.manual_seed(0)
    model, rows = (
        models.build("yolov8-small", 3).eval(),
        torch.tensor([[0, 1, 0.51, 0.51, 20 / 320, 20 / 320]]),
    )
    with torch.no_grad():
        _, weights = ops.assign(model(torch.rand(1, 3, 320, 320)), rows, model.head, image_size=(320, 320))
    assert weights.max() > 0.4  # under 0.01 if the boxes start 15 cells wide


def test_reorg_has_darknets_order():
    reorg = Reorg(2).build(Shape(4, 2, 2), Shape(16, 1, 1))
    x = torch.arange(16.0).view(1, 4, 2, 2)
    for layout in (torch.contiguous_format, torch.channels_last):
        found = reorg(x.contiguous(memory_format=layout)).flatten().tolist()
        assert found == [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (2, 1), (3, 1), (3, 2), (4, 2), (5, 1)])
def test_pooling_pads_as_darknet_does(size, stride):
    x, layer, before = -torch.rand(1, 1, 5, 6), MaxPool(size, stride), (size - 1) // 2
    windows = [[slice(max(i - before, 0), i - before + size) for i in range(0, n, stride)] for n in (5, 6)]
    expected = torch.tensor([[x[0, 0, rows, columns].max() for columns in windows[1]] for rows in windows[0]])
    shape = layer.shape([Shape(1, 5, 6)])
    assert shape[1:] == expected.shape
    assert torch.equal(layer.build(Shape(1, 5, 6), shape)(x)[0, 0], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.build("yolov9"), "choose from yolov1"),
        (lambda: models.build("yolov1", anchors=[(1, 2)]), "YOLOv1 has no anchors"),
        (lambda: models.build("yolov3-tiny", anchors=[(1, 2)] * 9), "takes 6 anchors, got 9"),
        (lambda: models.build("yolov2-tiny", image_size=(100, 128)), "multiples of 32"),
        (lambda: Network([Conv(4), Route(("p4",))], None, (8, 8)), r"layer 1 \(Route\).*'p4'"),
        (lambda: Network([*TRUNK, *zoo.output()], YOLOv2(1), (32, 32)), "30 x 1 x 1.*30 x 4 x 4"),
        (lambda: Network.from_description({"layers": [{"kind": "Attention"}]}), "Attention"),
    ],
)
def test_errors_say_what_is_wrong(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_examples_in_the_docs():
    variables = run_examples("models.md")
    assert [list(level.shape) for level in variables["pred"]] == [[2, 24, 13, 13], [2, 24, 26, 26]]
    assert len(variables["head"].anchors) == 5


def test_a_stage_coarser_than_the_head_decides_the_input_sizes():
    layers = models.NETWORKS["yolov8-small"].layers
    assert Network(layers[:-4], YOLOv8(**TWO_LEVELS), (64, 96)).size_multiple == 32
