"""Each adapter beside its library: the loss and NMS alone, and then whole steps, of which they are a part."""

import copy
from functools import partial

import libraries
import numpy as np
import pytest
import torch

from yolo_fast import YOLOv5, reference
from yolo_fast.adapters import torchvision, ultralytics, yolov5
from yolo_fast.samples import make_rows

OURS = "yolo_fast"
PREDICT, VALIDATE = {"conf_thres": 0.25}, {"conf_thres": 0.001, "multi_label": True}


def beside(library):
    return pytest.mark.parametrize("contender", [OURS, library])


def assert_same_rows(ours, theirs):
    """The libraries' class offsets and tie order may change a row in a hundred."""
    ours, theirs = (
        {(i, *row) for i, rows in enumerate(found) for row in rows.tolist()} for found in (ours, theirs)
    )
    assert len(ours ^ theirs) <= 0.02 * len(theirs)


@beside("ultralytics")
@pytest.mark.parametrize(
    ("images", "size", "classes", "boxes", "reg_max"),
    [
        (16, (640, 640), 80, 7, 16),
        (16, (640, 640), 80, 300, 16),
        (16, (640, 640), 80, 7, 1),
        (1, (32, 32), 1, 0, 16),
        (1, (96, 160), 3, 1, 16),
        (2, (224, 352), 1203, 7, 16),
        (256, (64, 64), 1, 2, 16),
        (1, (640, 640), 1, 5000, 16),
    ],
    ids=str,
)
def test_ultralytics_loss(measure, contender, device, images, size, classes, boxes, reg_max):
    library = pytest.importorskip("ultralytics.utils.loss")
    model = libraries.ultralytics_model(classes, reg_max, device=device)
    preds = libraries.ultralytics_preds(model, images, size)
    batch = libraries.ultralytics_batch(make_rows(images, boxes, classes, device))
    ours, theirs = ultralytics.DetectionLoss(model), library.v8DetectionLoss(model)
    criterion = ours if contender == OURS else theirs
    if contender == OURS:
        with torch.no_grad():
            torch.testing.assert_close(ours(preds, batch), theirs(preds, batch), rtol=1e-3, atol=1e-6)
    measure(
        f"DetectionLoss and backward, {device}, {images} x {size}, C={classes}, R={reg_max}, {boxes} boxes",
        contender,
        lambda: torch.autograd.grad(criterion(preds, batch)[0].sum(), (preds["boxes"], preds["scores"])),
    )


@beside("eager PyTorch")
@pytest.mark.parametrize(
    ("images", "size", "classes", "boxes"),
    [(16, 640, 80, 7), (16, 640, 80, 300), (1, 32, 1, 0), (2, 96, 1203, 1)],
)
def test_yolov5_loss(measure, contender, device, images, size, classes, boxes):
    head, targets = YOLOv5(classes), make_rows(images, boxes, classes, device)
    pred = [
        torch.randn(images, 3, size // s, size // s, 5 + classes, device=device).requires_grad_()
        for s in head.strides
    ]
    criterion = yolov5.ComputeLoss(libraries.yolov5_model(head))
    losses = {
        OURS: lambda: criterion(pred, targets)[0],
        "eager PyTorch": lambda: reference.yolo_loss(pred, targets, head, reduction="sum")[None],
    }
    torch.testing.assert_close(*(loss() for loss in losses.values()), rtol=1e-4, atol=0)
    case = f"ComputeLoss and backward, {device}, {images} x {size}, {classes} classes, {boxes} boxes"
    measure(case, contender, lambda: torch.autograd.grad(losses[contender](), pred))


def real_output(data_dir, name, images):
    """Centre-size boxes and scores ``[N, A, 4 + C]`` of a trained detector."""
    with np.load(next((data_dir / "prenms").glob(f"*{name}*.npz"))) as file:
        boxes, scores = (torch.from_numpy(file[key][:images]).float() for key in ("boxes", "scores"))
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2], scores], 2)


SCENES = {
    "COCO, batch 16, predicting": ("coco", 16, PREDICT),
    "COCO, batch 16, validating": ("coco", 16, VALIDATE),
    "COCO, batch 1, predicting": ("coco", 1, PREDICT),
    "COCO, batch 1, nothing passes": ("coco", 1, {"conf_thres": 1.0}),
    "faces, batch 1, predicting": ("face", 1, PREDICT),
    "faces, batch 4, nothing passes": ("face", 4, {"conf_thres": 1.0}),
    "21 boxes, 3 classes": ((1, 21, 3), 0, PREDICT),
    "21 boxes, nothing passes": ((1, 21, 1), 0, {"conf_thres": 1.0}),
    "batch 256, 84 boxes": ((256, 84, 3), 0, PREDICT),
    "1,203 classes": ((1, 2100, 1203), 0, {"conf_thres": 0.999}),
    "32 mask channels": ((4, 2100, 3, 32), 0, {"conf_thres": 0.9, "nc": 3}),
}


def scene(request, name):
    source, images, options = SCENES[name]
    if isinstance(source, str):
        return real_output(request.getfixturevalue("data_dir"), source, images), dict(options)
    return libraries.crowded(*source).mT, dict(options)


@beside("ultralytics")
@pytest.mark.parametrize("name", SCENES)
def test_ultralytics_nms(measure, request, contender, device, name):
    pytest.importorskip("torchvision")
    theirs = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    prediction, options = scene(request, name)
    prediction, options = prediction.mT.contiguous().to(device), options | {"iou_thres": 0.7}
    assert_same_rows(ultralytics.non_max_suppression(prediction, **options), theirs(prediction, **options))
    nms = ultralytics.non_max_suppression if contender == OURS else theirs
    measure(f"ultralytics NMS, {device}, {name}", contender, lambda: nms(prediction, **options))


@beside("ultralytics")
@pytest.mark.parametrize("images", [1, 32])
def test_ultralytics_finished_rows(measure, contender, device, images):
    theirs = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    rows = torch.rand(images, 300, 6, device=device)
    torch.testing.assert_close(
        ultralytics.non_max_suppression(rows, end2end=True), theirs(rows, end2end=True)
    )
    nms = ultralytics.non_max_suppression if contender == OURS else theirs
    measure(f"ultralytics NMS, {device}, batch {images}, end2end", contender, lambda: nms(rows, end2end=True))


@beside("PyTorch and torchvision")
@pytest.mark.parametrize("name", SCENES)
def test_yolov5_nms(measure, request, contender, device, name):
    pytest.importorskip("torchvision")
    x, options = scene(request, name)
    conf, classes = options.pop("conf_thres"), options.pop("nc", x.shape[2] - 4)
    objectness = x[..., 4 : 4 + classes].amax(2, keepdim=True)
    x = torch.cat([x[..., :4], objectness, x[..., 4:] / objectness.clamp(min=1e-9)], 2).to(device)
    options["nm"] = x.shape[2] - 5 - classes
    assert_same_rows(
        yolov5.non_max_suppression(x, conf, **options), libraries.plain_yolov5_nms(x, conf, **options)
    )
    nms = yolov5.non_max_suppression if contender == OURS else libraries.plain_yolov5_nms
    measure(f"YOLOv5 NMS, {device}, {name}", contender, lambda: nms(x, conf, **options))


@pytest.mark.parametrize("size", [32, 320])
@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
def test_torchvision_image(measure_in_turns, device, name, size):
    pytest.importorskip("torchvision")
    stock, images = (
        libraries.torchvision_model(name, size).to(device),
        [torch.rand(3, size, size, device=device)],
    )
    fast = torchvision.accelerate(copy.deepcopy(stock))
    assert_same_rows([fast(images)[0]["boxes"]], [stock(images)[0]["boxes"]])
    case = f"{name} on a one-layer backbone, {device}, one image of {size}"
    measure_in_turns(case, lambda: fast(images), "torchvision", lambda: stock(images), 8000 // size)


def smooth_images(count, size):
    noise = torch.rand(count, 3, size // 8, size // 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(noise, size, mode="bilinear")


def yolov8n(device, boxes):
    """The network, a batch of 8 at 640 pixels, our criterion and Ultralytics'."""
    images = smooth_images(8, 640)
    model = libraries.calibrated("yolov8n.yaml", images).model.to(device)
    model.args = pytest.importorskip("ultralytics.cfg").get_cfg()
    batch = libraries.ultralytics_batch(make_rows(8, boxes, 80, device)) | {"img": images.to(device)}
    return model, batch, ultralytics.DetectionLoss(model), model.init_criterion()


@pytest.mark.parametrize("boxes", [7, 300])
def test_training_step(measure_in_turns, tame_ultralytics, device, boxes):
    model, batch, ours, theirs = yolov8n(device, boxes)
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-5, momentum=0.9)

    def step(criterion):
        optimizer.zero_grad()
        criterion(model(batch["img"]), batch)[0].sum().backward()
        optimizer.step()

    case = f"yolov8n training step, {device}, 8 x 640, {boxes} boxes"
    measure_in_turns(case, lambda: step(ours), "ultralytics", lambda: step(theirs), 7)


@pytest.mark.parametrize("boxes", [7, 300])
@torch.no_grad()
def test_validation_pass(measure_in_turns, tame_ultralytics, device, boxes):
    """The network, the loss and NMS, as after each epoch. 2,000 scores an image pass."""
    model, batch, ours, theirs = yolov8n(device, boxes)
    stock_nms = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    threshold = model(batch["img"])[0][:, 4:].flatten().topk(8 * 2000).values[-1].item()

    def validate(criterion, nms):
        preds = model(batch["img"])
        criterion(preds, batch)
        return nms(preds, threshold, 0.7, multi_label=True)

    fast, stock = (
        partial(validate, ours, ultralytics.non_max_suppression),
        partial(validate, theirs, stock_nms),
    )
    assert_same_rows(fast(), stock())
    case = f"yolov8n validation pass, {device}, 8 x 640, {boxes} boxes"
    measure_in_turns(case, fast, "ultralytics", stock, 7)


@pytest.mark.parametrize("size", [64, 640])
def test_predicted_image(measure_in_turns, tame_ultralytics, device, size):
    """``model.predict`` from a tensor to its results. One box in a hundred passes."""
    images = smooth_images(2, size)
    stock, fast = (libraries.calibrated("yolov8n.yaml", images) for _ in range(2))
    ultralytics.accelerate(fast)
    with torch.no_grad():
        threshold = stock.model(images[:1])[0][0, 4:].amax(0).quantile(0.99).item()

    def predict(model):
        return [x.boxes.data for x in model.predict(images[:1], conf=threshold, device=device, verbose=False)]

    assert_same_rows(predict(fast), predict(stock))
    case = f"yolov8n predict, {device}, one image of {size}"
    measure_in_turns(case, lambda: predict(fast), "ultralytics", lambda: predict(stock), 20_000 // size)
