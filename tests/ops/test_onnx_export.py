"""``torch.onnx.export`` of the NMS ops gives standard ONNX with the same detections."""

import io
import math

import pytest
import torch
from torch.export import Dim

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops
from yolo_fast.inference.runtimes import import_runtime
from yolo_fast.samples import make_pred

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "tracing"])


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(self.function(*inputs))


def exported(function, inputs, dynamo, axes=(0,)):
    """The function as onnxruntime runs it, for any length along these axes."""
    names, module = [f"x{i}" for i in range(len(inputs))], Call(function).eval()
    if dynamo:
        shapes = (tuple(dict.fromkeys(axes, Dim.DYNAMIC) for _ in inputs),)
        model = torch.onnx.export(
            module, tuple(inputs), input_names=names, dynamic_shapes=shapes, verbose=False
        ).model_proto
    else:
        file, shapes = io.BytesIO(), {name: list(axes) for name in names}
        torch.onnx.export(module, tuple(inputs), file, input_names=names, dynamic_axes=shapes, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = import_runtime("onnxruntime").InferenceSession(model.SerializeToString())

    def run(*tensors):
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(names, tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


def scene(seed, *shape):
    """Boxes on a small grid, so that IoUs meet thresholds, with tied scores and some hopeless values."""
    torch.manual_seed(seed)
    corners = torch.randint(0, 6, (*shape[:2][: max(1, len(shape) - 1)], 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(-1, 7, corners.shape)], -1)
    scores = torch.randint(-1, 9, shape) / 8
    for values, bad in [
        (boxes, math.nan),
        (boxes, math.inf),
        *[(scores, x) for x in (math.nan, math.inf, -math.inf)],
    ]:
        values[torch.rand(values.shape) < 0.02] = bad
    return boxes, scores


@exporters
def test_nms_and_batched_nms(dynamo):
    def function(boxes, scores, idxs, floats):
        grouped = [ops.batched_nms(boxes, scores, groups, 1 / 3) for groups in (idxs, floats)]
        return ops.nms(boxes, scores, 0.5), ops.nms(boxes, scores, 0.2, backend="reference"), *grouped

    def inputs(seed, count):
        boxes, scores = scene(seed, count)
        groups = torch.randint(0, 3, (count,))
        return (
            boxes,
            scores,
            torch.tensor([-5, 2**40, 2**40 + 1])[groups],
            torch.tensor([0, 0.5, math.nan])[groups],
        )

    run = exported(function, inputs(0, 9), dynamo)
    for seed, count in enumerate([0, 1, 2, *[40, 300] * 10]):
        torch.testing.assert_close(run(*inputs(seed, count)), function(*inputs(seed, count)), **EXACT)


@exporters
def test_multiclass_nms(dynamo):
    cases = [
        {"multi_label": multi_label, "class_agnostic": agnostic, "iou_threshold": 1 / 3} | others
        for multi_label in (False, True)
        for agnostic, others in [
            (False, {"max_detections": 7, "classes": [0, 2]}),
            (True, {"score_threshold": -1.0}),
        ]
    ]

    def function(boxes, scores):
        return tuple(field for case in cases for field in ops.multiclass_nms(boxes, scores, **case))

    run = exported(function, scene(0, 2, 9, 4), dynamo, axes=(0, 1))
    for seed, shape in enumerate([(1, 1), (3, 2), *[(1, 40), (3, 200)] * 10]):
        inputs = scene(seed, *shape, 4)
        torch.testing.assert_close(run(*inputs), function(*inputs), **EXACT)
    nothing = inputs[0], torch.full_like(inputs[1], -2)
    torch.testing.assert_close(run(*nothing), function(*nothing), **EXACT)


def test_diou():
    cases = [
        {"max_detections": 7, "diou_size": (1, 3)},
        {"multi_label": True, "diou_beta": 1.0, "classes": [0, 2]},
        {"multi_label": True, "class_agnostic": True},
    ]

    def function(boxes, scores, overlap="diou"):
        found = [
            ops.multiclass_nms(boxes, scores, overlap=overlap, iou_threshold=0.21, **case) for case in cases
        ]
        return tuple(field for each in found for field in each)

    run = exported(function, scene(0, 2, 9, 4), dynamo=True, axes=(0, 1))
    for seed, shape in enumerate([(1, 1), *[(1, 40), (3, 100)] * 5]):
        inputs = scene(seed, *shape, 4)
        torch.testing.assert_close(run(*inputs), function(*inputs), **EXACT)
    assert not torch.equal(run(*inputs)[8], function(*inputs, overlap="iou")[8])
    nothing = inputs[0], torch.zeros_like(inputs[1])
    torch.testing.assert_close(run(*nothing), function(*nothing), **EXACT)


HEADS = {
    "v1": YOLOv1(num_classes=3),
    "v1 darknet": YOLOv1.darknet(num_classes=3),
    "v2": YOLOv2(num_classes=3),
    "9000": YOLOv2(num_classes=5, tree=(-1, -1, 0, 0, 1)),
    "v3": YOLOv3(num_classes=3),
    "v7": YOLOv3(num_classes=3, scale_x_y=2, new_coords=True),
    "v5": YOLOv5(num_classes=3),
    "v8": YOLOv8(num_classes=3),
    "x": YOLOX(num_classes=3),
}


@pytest.mark.parametrize(
    ("name", "dynamo"),  # the tracing exporter refuses a WordTree's softmax
    [(name, dynamo) for name in HEADS for dynamo in (True, False) if dynamo or name != "9000"],
)
def test_detect(name, dynamo):
    head, size = HEADS[name], (64, 96)

    def function(*pred):
        return tuple(ops.detect(list(pred), head, image_size=size, max_detections=20))

    def inputs(batch):
        torch.manual_seed(batch)
        return [torch.randn_like(tensor) for tensor in make_pred(head, batch, size, torch.device("cpu"))]

    run = exported(function, inputs(2), dynamo)
    for batch in (1, 3):
        expected = function(*inputs(batch))
        assert expected[4].all()
        torch.testing.assert_close(run(*inputs(batch)), expected, rtol=1e-4, atol=1e-3)


@exporters
@pytest.mark.parametrize(
    "function",
    [
        lambda boxes, scores: [ops.nms_rotated(boxes, scores, 0.5)],
        lambda boxes, scores: ops.multiclass_nms(boxes[None], scores[None, :, None], overlap="probiou"),
        lambda boxes, scores: ops.soft_nms(boxes[:, :4], scores),
    ],
    ids=["nms_rotated", "probiou", "soft_nms"],
)
def test_what_onnx_has_no_operator_for_is_refused(function, dynamo):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match="cannot be exported to ONNX"):
        exported(function, [torch.rand(9, 5), torch.rand(9)], dynamo)
