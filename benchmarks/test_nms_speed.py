"""``nms``, ``batched_nms``, ``multiclass_nms`` and ``detect`` beside other libraries."""

import functools
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from nms_peers import LIST_PEERS, OPERATORS, Prepared, batch_peer, need, passing
from nms_scenes import SCENES, batch, scene

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops, reference
from yolo_fast.samples import make_pred

OURS, TRITON, GRAPH, FLOOR = "yolo_fast", "triton", "yolo_fast, CUDA graph", "floor: reading the scores"
BOTH_PATHS = ["torchvision, by offsets", "torchvision, by class"]
INDEXED = ["lsnms", "powerboxes, R-tree"]
UNINDEXED = [*OPERATORS, "OpenCV", "powerboxes"]
CPU_ONLY = {*INDEXED, *UNINDEXED}

PREDICT = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_detections": 300, "multi_label": False}
VALIDATE = {"score_threshold": 0.001, "iou_threshold": 0.7, "max_detections": 300, "multi_label": True}
TASKS = {"predicting": PREDICT, "validating": VALIDATE}


def cases(names, table, contenders):
    """Each row of the table on each device, with each of ``contenders(on_gpu, *row)`` that runs there."""
    return pytest.mark.parametrize(
        (*names.split(), "device", "contender"),
        [
            pytest.param(*row, device, name, id="-".join(map(str, (*row, device, name))))
            for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
            for row in table
            for name in [OURS, *contenders(device == "cuda", *row)]
            if name not in (CPU_ONLY if device == "cuda" else (TRITON, GRAPH))
        ],
    )


def backend_of(contender):
    return "triton" if contender == TRITON else None


@functools.cache
def real_output(data_dir, name):
    with np.load(data_dir / "prenms" / f"{name}.npz") as file:
        return torch.from_numpy(file["boxes"]), torch.from_numpy(file["scores"])


def assert_nearly_same(found, expected):
    """Peers round and shift coordinates in their own ways, which changes a few decisions."""
    assert len(set(found) ^ set(expected)) <= 0.02 * len(expected)


def measure_lists(measure, case, contender, lists, threshold, exact=(TRITON, "eager")):
    """Time the contender on all of the (boxes, scores, groups), one after the other."""

    def prepare(name, boxes, scores, groups):
        if name in LIST_PEERS:
            return LIST_PEERS[name](boxes, scores, groups, threshold)
        if groups is None:
            return Prepared(partial(ops.nms, boxes, scores, threshold, backend=backend_of(name)))
        return Prepared(partial(ops.batched_nms, boxes, scores, groups, threshold, backend=backend_of(name)))

    def answer(name):
        kept = []
        for i, (boxes, scores, groups) in enumerate(lists):
            if contender not in exact:  # the same order without ties, which some peers sort unstably
                scores = 1 - scores.argsort(descending=True, stable=True).argsort() / len(scores)
            peer = prepare(name, boxes, scores, groups)
            kept += [(i, box) for box in peer.read(peer.call())]
        return kept

    if contender in exact:
        assert answer(contender) == answer(OURS)
    elif contender != OURS:
        assert_nearly_same(answer(contender), answer(OURS))
    calls = [prepare(contender, *inputs).call for inputs in lists]
    measure(case, contender, calls[0] if len(calls) == 1 else lambda: [call() for call in calls])


def nms_contenders(on_gpu, name, count):
    """A peer is left out where a call would take it seconds."""
    if on_gpu:
        return [TRITON, "torchvision"] * (count <= 100_000)
    return [
        *["torchvision"] * (count < 20_000),
        *["eager"] * (count <= 10_000),
        *(UNINDEXED if count < 20_000 else OPERATORS if name == "clustered" else []),
        *INDEXED[: 1 if count > 100_000 or (name == "mixed" and count > 10_000) else 2],
    ]


@cases(
    "name count",
    [
        *(("faces", count) for count in (10, 100, 1000, 5000, 17_640)),
        *itertools.product(SCENES, (1000, 10_000)),
        *((name, 30_000 if name == "mixed" else 100_000) for name in SCENES),
        ("scattered", 1_000_000),
    ],
    nms_contenders,
)
def test_nms(measure, request, name, count, device, contender):
    if name == "faces":
        boxes, scores = real_output(request.getfixturevalue("data_dir"), "faces_crowded")
        best = scores[0, :, 0].topk(count).indices.sort().values
        boxes, scores = boxes[0, best], scores[0, best, 0]
    else:
        boxes, scores = scene(name, count)
    lists = [(boxes.to(device), scores.to(device), None)]
    exact = [TRITON, "eager", *["torchvision"] * (device == "cpu")]  # its CUDA kernel rounds otherwise
    measure_lists(measure, f"nms, {name}, {count:,} boxes, {device}", contender, lists, 0.5, exact)


def batched_contenders(*_):
    return [TRITON, "torchvision", *BOTH_PATHS, *UNINDEXED, *INDEXED, "eager"]


@cases("task", [(task,) for task in TASKS], batched_contenders)
def test_batched_nms_on_real_output(measure, data_dir, task, device, contender):
    options, lists = TASKS[task], []
    for boxes, scores in zip(*real_output(data_dir, "coco80_640"), strict=True):
        index, label, score = passing(scores, options["score_threshold"], options["multi_label"])
        if len(index):
            lists.append((boxes[index].to(device), score.to(device), label.to(device)))
    count = sum(len(score) for _, score, _ in lists) // len(lists)
    case = f"batched_nms, COCO, {task}, {len(lists)} calls of about {count:,} boxes, {device}"
    measure_lists(measure, case, contender, lists, options["iou_threshold"])


@cases(
    "count classes",
    [(1000, 80), (10_000, 1), (10_000, 80), (10_000, 1203), (100_000, 80)],
    lambda on_gpu, count, _: (
        batched_contenders() if on_gpu or count < 100_000 else ["torchvision, by class", *INDEXED]
    ),
)
def test_batched_nms(measure, count, classes, device, contender):
    boxes, scores = scene("clustered", count)
    groups = torch.randint(classes, (count,), generator=torch.Generator().manual_seed(1))
    lists = [(boxes.to(device), scores.to(device), groups.to(device))]
    case = f"batched_nms, clustered, {count:,} boxes, C={classes}, {device}"
    measure_lists(measure, case, contender, lists, 0.5)


@functools.lru_cache(maxsize=1)
def batch_of(data_dir, source, images):
    if source in ("COCO", "faces"):
        boxes, scores = real_output(data_dir, {"COCO": "coco80_640", "faces": "faces_crowded"}[source])
        order = torch.arange(images) % len(scores)
        return boxes[order], scores[order]
    if source == "untrained":
        noise = torch.rand(images, 8400, 80, generator=torch.Generator().manual_seed(0))
        return scene(source, 8400)[0].repeat(images, 1, 1), 0.002 + 0.01 * noise
    return batch(images, 8400, int(source.removeprefix("C=")), passing=2e-5)


def rows_of(found):
    image, place = (found.labels >= 0).nonzero(as_tuple=True)
    return torch.stack([image, found.labels[image, place], found.indices[image, place]], 1).tolist()


def multiclass_contenders(_, source, images, task, layout, dtype):
    rivals = [TRITON, GRAPH, FLOOR, "ultralytics", *OPERATORS]
    every_peer = (source, layout, dtype) == ("COCO", "NAC", "float32") and images <= 32
    return rivals + [*BOTH_PATHS, "OpenCV", "powerboxes", *INDEXED, "eager"] * every_peer


@cases(
    "source images task layout dtype",
    [
        *itertools.product(["COCO"], (1, 32), TASKS, ("NAC", "NCA"), ["float32"]),
        *itertools.product(["COCO"], [32], TASKS, ["NCA"], ["float16"]),
        ("COCO", 64, "predicting", "NAC", "float32"),
        ("faces", 4, "predicting", "NAC", "float32"),
        ("C=1203", 1, "predicting", "NCA", "float32"),
        ("untrained", 1, "validating", "NCA", "float32"),
    ],
    multiclass_contenders,
)
def test_multiclass_nms(measure, request, source, images, task, layout, dtype, device, contender):
    data_dir = request.getfixturevalue("data_dir") if source in ("COCO", "faces") else None
    boxes, scores = batch_of(data_dir, source, images)
    boxes, scores, options = boxes.to(device), scores.to(device, getattr(torch, dtype)), TASKS[task]
    stored = scores.mT.contiguous() if layout == "NCA" else scores
    scores = stored.mT if layout == "NCA" else stored
    case = f"multiclass_nms, {source} {list(scores.shape)}, {task}, {layout}, {dtype}, {device}"
    if contender == FLOOR:
        return measure(case, contender, stored.view(torch.float32).sum)

    if contender == "eager":
        peer = Prepared(partial(reference.multiclass_nms, boxes, scores, **options), rows_of)
    elif contender in (OURS, TRITON, GRAPH):
        call = partial(ops.multiclass_nms, boxes, scores, backend=backend_of(contender), **options)
        peer = Prepared(call, rows_of)
    else:
        peer = batch_peer(contender, boxes, scores, **options)
    oracle = reference.multiclass_nms if contender == OURS else ops.multiclass_nms
    expected = rows_of(
        oracle(boxes, scores, **options | {"multi_label": True} if contender in OPERATORS else options)
    )
    found = peer.read(peer.call())
    if peer.read is rows_of:
        assert found == expected
    assert_nearly_same([*map(tuple, found)], [*map(tuple, expected)])
    measure(case, contender, peer.call, graph=contender == GRAPH)


HEADS = {
    head.kind: (head, side)
    for head, side in [
        (YOLOv1(), 448),
        (YOLOv2(), 416),
        (YOLOv3(), 416),
        (YOLOv5(), 640),
        (YOLOv8(), 640),
        (YOLOX(), 640),
    ]
}


@functools.lru_cache(maxsize=1)
def trained_output(kind, images, objects):
    """Random outputs in which the background scores low, and ``objects`` boxes an image score high."""
    (head, side), generator = HEADS[kind], torch.Generator().manual_seed(2)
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


def decode_and_suppress(pred, head, image_size, score_threshold, iou_threshold, max_detections, multi_label):
    batched_nms, found = need("torchvision.ops").batched_nms, []
    for boxes, scores in zip(*ops.decode(pred, head, image_size=image_size), strict=True):
        index, label, score = passing(scores, score_threshold, multi_label)
        kept = batched_nms(boxes[index], score, label, iou_threshold)[:max_detections]
        found.append((boxes[index[kept]], score[kept], label[kept], index[kept]))
    return found


@cases(
    "kind images objects",
    [
        *itertools.product(["YOLOv1"], (1, 16), [7]),
        *itertools.product(list(HEADS)[1:], (1, 16), (7, 300)),
    ],
    lambda *_: [TRITON, GRAPH, "PyTorch and torchvision"],
)
def test_detect(measure, kind, images, objects, device, contender):
    head, side = HEADS[kind]
    pred = [tensor.to(device) for tensor in trained_output(kind, images, objects)]
    # YOLOv1's one label a cell is a rule that ``decode`` does not apply.
    options = PREDICT | {"image_size": (side, side), "multi_label": kind == "YOLOv1"}
    ours = partial(ops.detect, pred, head, backend=backend_of(contender), **options)
    theirs = partial(decode_and_suppress, pred, head, **options)
    expected = [
        (image, label, box)
        for image, (*_, labels, boxes) in enumerate(theirs())
        for label, box in zip(labels.tolist(), boxes.tolist(), strict=True)
    ]
    assert len(expected) > images * objects / 2
    assert_nearly_same([*map(tuple, rows_of(ours()))], expected)
    case = f"{kind} detect, batch {images}, {side} px, {objects} boxes an image, {device}"
    measure(case, contender, ours if contender in (OURS, TRITON, GRAPH) else theirs, graph=contender == GRAPH)
