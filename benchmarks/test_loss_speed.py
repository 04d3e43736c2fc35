"""The losses with their backward pass, and the target encoding."""

from functools import partial

import pytest
import torch
from batches import assert_same_step, training_step, ultralytics_loss, zeroing

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops, reference
from yolo_fast.samples import make_pred, make_rows

ON_A_GPU = ["triton", "yolo_fast, CUDA graph"]
DARKNET = ["yolo_fast", "eager", "torch.compile", "floor", *ON_A_GPU]
# torch.compile cannot trace the assignment of YOLOv8 or YOLOX, whose shapes depend on the data.
LOSSES = [
    *((YOLOv1(), batch, 448, 3, DARKNET) for batch in (1, 64, 1024)),
    *((head, 16, 416, boxes, DARKNET) for head in (YOLOv2(), YOLOv3()) for boxes in (7, 300)),
    *(
        (YOLOv5(), 16, 640, boxes, ["yolo_fast", "eager", "torch.compile", "floor", ON_A_GPU[1]])
        for boxes in (7, 300)
    ),
    *(
        (YOLOv8(), 16, 640, boxes, ["yolo_fast", "ultralytics", "eager", "floor", ON_A_GPU[1]])
        for boxes in (7, 50, 300)
    ),
    *((YOLOX(), 16, 640, boxes, ["yolo_fast", "eager", "floor", ON_A_GPU[1]]) for boxes in (7, 300)),
]
ENCODINGS = [
    (YOLOv1(), 64, 448, 3, DARKNET),
    (YOLOv2(), 64, 416, 7, DARKNET),
    (YOLOv3(), 64, 416, 7, DARKNET),
]


def cases(table):
    return pytest.mark.parametrize(
        ("head", "batch", "side", "boxes", "contender"),
        [
            pytest.param(head, batch, side, boxes, name, id=f"{head.kind}-batch{batch}-{boxes}boxes-{name}")
            for head, batch, side, boxes, names in table
            for name in names
            if torch.cuda.is_available() or name not in ON_A_GPU
        ],
    )


def implementation(contender, op, twin, device):
    if contender in ON_A_GPU and device.type != "cuda":
        pytest.skip("runs on a GPU")
    if contender == "torch.compile":
        torch.compiler.reset()
        return torch.compile(twin, fullgraph=True, dynamic=False)
    return {"eager": twin, "triton": partial(op, backend="triton")}.get(contender, op)


@cases(LOSSES)
def test_loss(measure, device, head, batch, side, boxes, contender):
    case = f"{head.kind} loss and backward, batch {batch}, {side} px, {boxes} boxes an image, {device}"
    pred, rows = (
        make_pred(head, batch, (side, side), device),
        make_rows(batch, boxes, head.num_classes, device),
    )
    if contender == "floor":
        return measure(case, "floor: zeroing the gradient", zeroing(pred), memory_on=device)

    def step_of(loss):
        return training_step(
            lambda pred: loss(pred, rows, head, image_size=(side, side), reduction="sum"), pred
        )

    if contender == "ultralytics":
        step = training_step(ultralytics_loss(head, rows, (side, side)), pred)
    else:
        step = step_of(implementation(contender, ops.yolo_loss, reference.yolo_loss, device))
    assert_same_step(step(), step_of(reference.yolo_loss if contender == "yolo_fast" else ops.yolo_loss)())
    measure(case, contender, step, graph=contender.endswith("graph"), memory_on=device)


@cases(ENCODINGS)
def test_encode(measure, device, head, batch, side, boxes, contender):
    case = f"{head.kind} encoding, batch {batch}, {side} px, {boxes} boxes an image, {device}"
    rows = make_rows(batch, boxes, head.num_classes, device)
    expected = reference.encode_targets(rows, head, batch_size=batch, image_size=(side, side))
    if contender == "floor":
        return measure(
            case, "floor: zeroing the output", zeroing(expected if isinstance(expected, list) else [expected])
        )
    encode = implementation(contender, ops.encode_targets, reference.encode_targets, device)

    def call():
        return encode(rows, head, batch_size=batch, image_size=(side, side))

    torch.testing.assert_close(call(), expected)
    measure(case, contender, call, graph=contender.endswith("graph"))
