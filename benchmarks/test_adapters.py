"""Each adapter beside its library: the loss and NMS alone, and then whole steps, of which they are a part."""

import copy
from functools import partial

import libraries
import pytest
import torch
from harness.cases import cases, need
from harness.results import OURS
from nms_peers import assert_nearly_same, real_output

from yolo_fast.adapters import torchvision, ultralytics, yolov5
from yolo_fast.samples import make_rows

PREDICT, VALIDATE = {"conf_thres": 0.25}, {"conf_thres": 0.001, "multi_label": True}


def assert_same_rows(ours, theirs):
    """The libraries' class offsets and tie order may change a row in a hundred."""
    ours, theirs = (
        {(i, *row) for i, rows in enumerate(found) for row in rows.tolist()} for found in (ours, theirs)
    )
    assert_nearly_same(ours, theirs)


@cases(
    "images side classes boxes reg_max",
    [
        (16, 640, 80, 7, 1),
        (1, 32, 1, 0, 16),
        (2, 288, 1203, 7, 16),
        (256, 64, 1, 2, 16),
        (1, 640, 1, 3000, 16),
    ],
    ["Ultralytics"],
    small=[(1, 64, 2, 1, 16)],
)
def test_ultralytics_loss(measure, images, side, classes, boxes, reg_max, device, contender):
    """The usual shapes are with the other losses. These show that unusual ones are no slower."""
    need("ultralytics")
    model = libraries.ultralytics_model(classes, reg_max, device=device)
    preds = libraries.ultralytics_preds(model, images, (side, side))
    batch = libraries.ultralytics_batch(make_rows(images, boxes, classes, device))
    criterion = ultralytics.criterion(model) if contender == OURS else model.init_criterion()

    def step():
        losses = criterion(preds, batch)[0]
        return losses, torch.autograd.grad(losses.sum(), (preds["boxes"], preds["scores"]))

    case = f"criterion, batch {images}, {side} px, C = {classes:,}, {boxes:,} boxes per image"
    losses, _ = measure(case + ", no DFL" * (reg_max == 1), contender, step)
    if contender == OURS:
        torch.testing.assert_close(losses, model.init_criterion()(preds, batch)[0], rtol=1e-3, atol=1e-6)


def centred(data_dir, name, images):
    """Centre-size boxes and scores ``[N, A, 4 + C]`` of a trained detector."""
    boxes, scores = (part[:images].float() for part in real_output(data_dir, name))
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2], scores], 2)


SCENES = {
    "COCO, batch 16, validating": ("coco80_640", 16, VALIDATE),
    "COCO, batch 1, predicting": ("coco80_640", 1, PREDICT),
    "COCO, batch 1, nothing passes": ("coco80_640", 1, {"conf_thres": 1.0}),
    "21 boxes, 3 classes": ((1, 21, 3), 0, PREDICT),
    "batch 256, 84 boxes": ((256, 84, 3), 0, PREDICT),
    "batch 4, 32 mask channels": ((4, 2100, 3, 32), 0, {"conf_thres": 0.9, "nc": 3}),
}
ROWS = [(name,) for name in SCENES]


def scene(request, name):
    source, images, options = SCENES[name]
    if isinstance(source, str):
        return centred(request.getfixturevalue("data_dir"), source, images), dict(options)
    return libraries.crowded(*source).mT, dict(options)


@cases("name", ROWS, ["Ultralytics"])
def test_ultralytics_nms(measure, request, contender, device, name):
    need("torchvision")
    theirs = need("ultralytics.utils.nms").non_max_suppression
    prediction, options = scene(request, name)
    prediction, options = prediction.mT.contiguous().to(device), options | {"iou_thres": 0.7}
    assert_same_rows(ultralytics.non_max_suppression(prediction, **options), theirs(prediction, **options))
    nms = ultralytics.non_max_suppression if contender == OURS else theirs
    measure(f"Ultralytics' NMS, {name}", contender, lambda: nms(prediction, **options))


@cases("name", ROWS, ["its procedure in PyTorch and torchvision"])
def test_yolov5_nms(measure, request, contender, device, name):
    need("torchvision")
    x, options = scene(request, name)
    conf, classes = options.pop("conf_thres"), options.pop("nc", x.shape[2] - 4)
    objectness = x[..., 4 : 4 + classes].amax(2, keepdim=True)
    x = torch.cat([x[..., :4], objectness, x[..., 4:] / objectness.clamp(min=1e-9)], 2).to(device)
    options["nm"] = x.shape[2] - 5 - classes
    assert_same_rows(
        yolov5.non_max_suppression(x, conf, **options), libraries.plain_yolov5_nms(x, conf, **options)
    )
    nms = yolov5.non_max_suppression if contender == OURS else libraries.plain_yolov5_nms
    measure(f"YOLOv5's NMS, {name}", contender, lambda: nms(x, conf, **options))


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
def test_torchvision_image(measure_in_turns, device, name):
    size = 320
    need("torchvision")
    stock, images = (
        libraries.torchvision_model(name, size).to(device),
        [torch.rand(3, size, size, device=device)],
    )
    fast = torchvision.accelerate(copy.deepcopy(stock))
    assert_same_rows([fast(images)[0]["boxes"]], [stock(images)[0]["boxes"]])
    case = f"torchvision's detectors, {name}"
    measure_in_turns(case, lambda: fast(images), "torchvision", lambda: stock(images), 50)


def yolov8n(device, boxes):
    """The network, a batch of 4 at 640 pixels, our criterion and Ultralytics'."""
    images = libraries.smooth_images(4, 640)
    model = libraries.calibrated("yolov8n.yaml", images).model.to(device)
    model.args = need("ultralytics.cfg").get_cfg()
    batch = libraries.ultralytics_batch(make_rows(4, boxes, 80, device)) | {"img": images.to(device)}
    return model, batch, ultralytics.criterion(model), model.init_criterion()


@pytest.mark.parametrize("boxes", [pytest.param(7, marks=pytest.mark.headline), 300])
def test_training_step(measure_in_turns, tame_ultralytics, device, boxes):
    model, batch, ours, theirs = yolov8n(device, boxes)
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-5, momentum=0.9)

    def step(criterion):
        optimizer.zero_grad()
        criterion(model(batch["img"]), batch)[0].sum().backward()
        optimizer.step()

    case = f"Whole step, yolov8n, training, {boxes} boxes per image"
    measure_in_turns(case, lambda: step(ours), "Ultralytics", lambda: step(theirs), 5)


@pytest.mark.parametrize("boxes", [7, 300])
@torch.no_grad()
def test_validation_pass(measure_in_turns, tame_ultralytics, device, boxes):
    """The network, the loss and NMS, as after each epoch. 2,000 scores per image pass."""
    model, batch, ours, theirs = yolov8n(device, boxes)
    stock_nms = need("ultralytics.utils.nms").non_max_suppression
    threshold = model(batch["img"])[0][:, 4:].flatten().topk(4 * 2000).values[-1].item()

    def validate(criterion, nms):
        preds = model(batch["img"])
        criterion(preds, batch)
        return nms(preds, threshold, 0.7, multi_label=True)

    fast, stock = (
        partial(validate, ours, ultralytics.non_max_suppression),
        partial(validate, theirs, stock_nms),
    )
    case = f"Whole step, yolov8n, validating, {boxes} boxes per image"
    assert_same_rows(*measure_in_turns(case, fast, "Ultralytics", stock, 5))


@pytest.mark.parametrize("size", [64, 640])
def test_predicted_image(measure_in_turns, tame_ultralytics, device, size):
    """``model.predict`` from a tensor to its results. One box in a hundred passes."""
    images = libraries.smooth_images(2, size)
    stock, fast = (libraries.calibrated("yolov8n.yaml", images) for _ in range(2))
    ultralytics.accelerate(fast)
    with torch.no_grad():
        threshold = stock.model(images[:1])[0][0, 4:].amax(0).quantile(0.99).item()

    def predict(model):
        return [x.boxes.data for x in model.predict(images[:1], conf=threshold, device=device, verbose=False)]

    assert_same_rows(predict(fast), predict(stock))
    case = f"Whole step, yolov8n, predicting one image of {size} px"
    measure_in_turns(case, lambda: predict(fast), "Ultralytics", lambda: predict(stock), 25_000 // size)
