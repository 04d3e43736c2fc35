"""``detect`` beside PyTorch code that filters the raw outputs first, and decodes only what passes."""

import functools
import itertools
import math
from functools import partial

import torch
from harness.cases import backend_of, cases, need
from harness.gpu import rotating
from harness.results import GRAPH, OURS, TRITON
from nms_peers import PREDICT, assert_nearly_same, rows_of

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops
from yolo_fast.samples import make_pred

HEADS = {head.kind: head for head in (YOLOv1(), YOLOv2(), YOLOv3(), YOLOv5(), YOLOv8(), YOLOX())}
SIDES = {"YOLOv2": 416, "YOLOv3": 416, "YOLOv5": 640, "YOLOv8": 640, "YOLOX": 640}
THRESHOLD = PREDICT["score_threshold"]
LOGIT = math.log(THRESHOLD / (1 - THRESHOLD))


@functools.lru_cache(maxsize=1)
def trained_output(kind, images, side, objects):
    """Random outputs in which the background scores low, and ``objects`` boxes per image score high."""
    head, generator = HEADS[kind], torch.Generator().manual_seed(2)
    pred = make_pred(head, images, (side, side))
    if kind == "YOLOv1":
        parts = [(pred[0][..., 4:10:5], pred[0][..., None, 10:].expand(-1, -1, -1, 2, -1))]
    elif kind == "YOLOv8":
        parts = [(pred[1].new_zeros(pred[1][:, 0].shape), pred[1].mT)]
    else:
        cells = (
            pred
            if kind == "YOLOv5"
            else [x.unflatten(1, (-1, 5 + head.num_classes)).movedim(2, -1) for x in pred]
        )
        parts = [(x[..., 4], x[..., 5:]) for x in cells]
    total = sum(objectness[0].numel() for objectness, _ in parts)
    chosen = torch.rand(images, total, generator=generator).argsort(1) < objects
    for (objectness, classes), here in zip(
        parts, chosen.split([x[0].numel() for x, _ in parts], 1), strict=True
    ):
        here = here.view(objectness.shape)
        where = here.nonzero(as_tuple=True)
        label = torch.randint(head.num_classes, where[0].shape, generator=generator)
        if kind == "YOLOv1":
            objectness.copy_(objectness * 0.1 + 0.8 * here)
        else:
            objectness += torch.where(here, 3, -7)
            classes -= 4
            classes[(*where, label)] = 2 + torch.rand(label.shape, generator=generator) * 3
    return pred


# Each of these prepares a head's filter: a function from ``pred`` to the image, index, corners and class
# scores of the boxes whose objectness passes. YOLOv8 has none, so its best class logit stands in.


def v1_filter(head, side, device):
    cells = head.grid_size

    def run(pred):
        confidence, best = pred[0][..., 4:10:5].max(3)
        image, row, column = (confidence > THRESHOLD).nonzero(as_tuple=True)
        x, best = pred[0][image, row, column], best[image, row, column]
        box = torch.where(best[:, None] == 0, x[:, :5], x[:, 5:10])
        centre = (box[:, :2] + torch.stack([column, row], 1)) * (side / cells)
        index = (best * cells + row) * cells + column
        return image, index, corners(centre, box[:, 2:4] * side), x[:, 10:] * box[:, 4:]

    return run


def objectness_filter(head, side, device):
    kind = head.kind
    strides = [head.stride] if kind == "YOLOv2" else head.strides
    if kind == "YOLOX":
        anchors = [[(stride, stride)] for stride in strides]
    else:
        anchors = [head.anchors] if kind == "YOLOv2" else [[head.anchors[i] for i in m] for m in head.masks]
    table = torch.tensor(  # for each box: its column, row, stride and anchor
        [
            (column, row, stride, *anchor)
            for stride, level in zip(strides, anchors, strict=True)
            for anchor, row, column in itertools.product(level, range(side // stride), range(side // stride))
        ],
        dtype=torch.float32,
        device=device,
    )

    def run(pred):
        parts, first = [], 0
        for x in pred:
            x = x if kind == "YOLOv5" else x.unflatten(1, (-1, 5 + head.num_classes)).movedim(2, -1)
            x = x.flatten(2, 3)
            image, anchor, cell = (x[..., 4] > LOGIT).nonzero(as_tuple=True)
            parts.append((image, first + anchor * x.shape[2] + cell, x[image, anchor, cell]))
            first += x.shape[1] * x.shape[2]
        image, index, x = map(torch.cat, zip(*parts, strict=True))
        (cell, stride, anchor), active = table[index].split([2, 1, 2], 1), x.sigmoid()
        if kind == "YOLOv5":
            offset, scale = 2 * active[:, :2] - 0.5, (2 * active[:, 2:4]).square()
        else:
            offset, scale = (x if kind == "YOLOX" else active)[:, :2], x[:, 2:4].exp()
        classes = x[:, 5:].softmax(1) if kind == "YOLOv2" else active[:, 5:]
        return image, index, corners((cell + offset) * stride, anchor * scale), classes * active[:, 4:5]

    return run


def v8_filter(head, side, device):
    points = [
        (column + 0.5, row + 0.5, stride)
        for stride in head.strides
        for row, column in itertools.product(range(side // stride), repeat=2)
    ]
    table, bins = torch.tensor(points, device=device), torch.arange(float(head.reg_max), device=device)

    def run(pred):
        image, index = (pred[1].amax(1) > LOGIT).nonzero(as_tuple=True)
        sides = pred[0][image, :, index].view(-1, 4, head.reg_max).softmax(2) @ bins
        point, stride = table[index].split([2, 1], 1)
        boxes = torch.cat([point - sides[:, :2], point + sides[:, 2:]], 1) * stride
        return image, index, boxes, pred[1][image, :, index].sigmoid()

    return run


def corners(centre, size):
    return torch.cat([centre - size / 2, centre + size / 2], 1)


def filter_and_suppress(filter_boxes, batched_nms, *pred):
    """For each image: its boxes, scores, classes and indices."""
    image, index, boxes, scores = filter_boxes(pred)
    score, label = scores.max(1)
    passing, found = score > THRESHOLD, []
    for number in range(len(pred[0])):
        mine = (passing & (image == number)).nonzero()[:, 0]
        kept = batched_nms(boxes[mine], score[mine], label[mine], PREDICT["iou_threshold"])
        kept = mine[kept[: PREDICT["max_detections"]]]
        found.append((boxes[kept], score[kept], label[kept], index[kept]))
    return found


@cases(
    "kind images side objects",
    [
        *(("YOLOv1", images, 448, 7) for images in (1, 16)),
        *(
            (kind, images, side, count)
            for kind, side in SIDES.items()
            for images, count in [(1, 7), (16, 300)]
        ),
        ("YOLOv8", 32, 640, 50),
    ],
    [TRITON, GRAPH, "PyTorch and torchvision"],
    small=[("YOLOv8", 1, 64, 3)],
)
def test_detect(measure, kind, images, side, objects, device, contender):
    head, pred = HEADS[kind], [tensor.to(device) for tensor in trained_output(kind, images, side, objects)]
    filter_boxes = {"YOLOv1": v1_filter, "YOLOv8": v8_filter}.get(kind, objectness_filter)(head, side, device)
    options = PREDICT | {"image_size": (side, side), "backend": backend_of(contender)}

    def ours(*pred):
        return partial(ops.detect, pred, head, **options)

    def theirs(*pred):
        return partial(filter_and_suppress, filter_boxes, need("torchvision.ops").batched_nms, *pred)

    expected = [
        (image, label, box)
        for image, (*_, labels, boxes) in enumerate(theirs(*pred)())
        for label, box in zip(labels.tolist(), boxes.tolist(), strict=True)
    ]
    assert len(expected) > images * objects / 2
    assert_nearly_same(rows_of(ours(*pred)()), expected)
    case = f"detect, {kind}, batch {images}, {objects} boxes per image"
    measure(case, contender, rotating(ours if contender.startswith(OURS) else theirs, pred))
