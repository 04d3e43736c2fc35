"""The losses with their backward pass, and the target encoding."""

import functools
from functools import partial

import torch
from harness.cases import backend_of, cases
from harness.results import FLOOR, GRAPH, OURS, TRITON
from loss_peers import assert_same_step, dense_v1_loss, training_step, ultralytics_loss, zeroing

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops, reference
from yolo_fast.samples import make_pred, make_rows

EAGER, COMPILED = "our reference", "our reference, compiled"
DENSE, DENSE_COMPILED = "dense-target loss", "dense-target loss, compiled"
HEADS = {head.kind: head for head in (YOLOv1(), YOLOv2(), YOLOv3(), YOLOv5(), YOLOv8(), YOLOX())}
# The reference's assignment for YOLOv8 and YOLOX has shapes that depend on the data, so it is not compiled.
PEERS = {
    "YOLOv1": [TRITON, EAGER, DENSE, DENSE_COMPILED],
    "YOLOv2": [TRITON, EAGER, COMPILED],
    "YOLOv3": [TRITON, EAGER, COMPILED],
    "YOLOv5": [EAGER, COMPILED],
    "YOLOv8": ["Ultralytics", EAGER],
    "YOLOX": [EAGER],
}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def implementation(contender, name):
    """The op of this name, or its reference."""
    if contender.startswith(OURS):
        return partial(getattr(ops, name), backend=backend_of(contender))
    return compiled(getattr(reference, name)) if contender == COMPILED else getattr(reference, name)


@functools.lru_cache(maxsize=1)
def inputs(kind, batch, side, boxes, device):
    """``pred``, the rows, and our own loss and gradients, with which every contender must agree."""
    head = HEADS[kind]
    pred, rows = (
        make_pred(head, batch, (side, side), device),
        make_rows(batch, boxes, head.num_classes, device),
    )
    loss = partial(ops.yolo_loss, targets=rows, head=head, image_size=(side, side), reduction="sum")
    return pred, rows, training_step(loss, pred)()


@cases(
    "kind batch side boxes",
    [
        *(("YOLOv1", batch, 448, 3) for batch in (1, 64, 1024)),
        *((kind, 16, 416, boxes) for kind in ("YOLOv2", "YOLOv3") for boxes in (7, 300)),
        *((kind, 16, 640, boxes) for kind in ("YOLOv5", "YOLOX") for boxes in (7, 300)),
        *(("YOLOv8", 16, 640, boxes) for boxes in (7, 50, 300)),
    ],
    lambda _, kind, batch, side, boxes: [
        GRAPH,
        FLOOR,
        *(name for name in PEERS[kind] if side > 64 or "compiled" not in name),
    ],
    headline=[("YOLOv1", 64, 448, 3), ("YOLOv8", 16, 640, 7), ("YOLOv8", 16, 640, 300)],
    small=[("YOLOv1", 2, 64, 2), ("YOLOv8", 1, 64, 2)],
)
def test_loss(measure, kind, batch, side, boxes, device, contender):
    case, head = f"Loss and backward, {kind}, batch {batch}, {boxes} boxes per image", HEADS[kind]
    pred, rows, expected = inputs(kind, batch, side, boxes, device)
    if contender == FLOOR:
        measure(case, f"{FLOOR}: zeroing the gradient", zeroing(pred))
        return
    if contender == "Ultralytics":
        loss_of = ultralytics_loss(head, rows, (side, side))
    elif contender in (DENSE, DENSE_COMPILED):
        target = ops.encode_targets(rows, head, batch_size=batch)
        dense = dense_v1_loss if contender == DENSE else compiled(dense_v1_loss)

        def loss_of(pred):
            return dense(pred[0], target, head)
    else:
        loss = implementation(contender, "yolo_loss")

        def loss_of(pred):
            return loss(pred, rows, head, image_size=(side, side), reduction="sum")

    is_large = sum(tensor.nbytes for tensor in pred) > 2**25
    assert_same_step(measure(case, contender, training_step(loss_of, pred), peak=is_large), expected)


@cases(
    "kind batch side boxes",
    [("YOLOv1", 64, 448, 3), ("YOLOv2", 64, 416, 7), ("YOLOv3", 64, 416, 7)],
    lambda _, kind, batch, side, boxes: [TRITON, GRAPH, FLOOR, EAGER, *[COMPILED] * (side > 64)],
    small=[("YOLOv2", 1, 64, 2)],
)
def test_encode(measure, kind, batch, side, boxes, device, contender):
    case, head = f"Encoding, {kind}, batch {batch}, {boxes} boxes per image", HEADS[kind]
    rows, options = make_rows(batch, boxes, head.num_classes, device), {"image_size": (side, side)}
    expected = reference.encode_targets(rows, head, batch_size=batch, **options)
    if contender == FLOOR:
        outputs = expected if isinstance(expected, list) else [expected]
        measure(case, f"{FLOOR}: zeroing the output", zeroing(outputs))
        return
    call = partial(implementation(contender, "encode_targets"), rows, head, batch_size=batch, **options)
    torch.testing.assert_close(measure(case, contender, call), expected)
