"""``nms``, ``batched_nms`` and ``multiclass_nms`` beside other libraries."""

import functools
import itertools
from functools import partial

import torch
from harness.cases import backend_of, cases
from harness.gpu import rotating
from harness.results import FLOOR, GRAPH, OURS, TRITON
from nms_peers import (
    LIST_PEERS,
    OPERATORS,
    PREDICT,
    VALIDATE,
    Prepared,
    assert_nearly_same,
    batch_peer,
    passing,
    real_output,
    rows_of,
)
from nms_scenes import SCENES, batch, scene

from yolo_fast import ops

BOTH_PATHS = ["torchvision, by offsets", "torchvision, by class"]
INDEXED = ["lsnms", "powerboxes, R-tree"]
UNINDEXED = [*OPERATORS, "OpenCV", "powerboxes"]
CPU_ONLY = {*INDEXED, *UNINDEXED}
TASKS = {"predicting": PREDICT, "validating": VALIDATE}


def measure_lists(measure, case, contender, lists, threshold):
    """Time the contender on all of the (boxes, scores, groups), one after the other."""

    def prepare(name, boxes, scores, groups):
        if name in LIST_PEERS:
            return LIST_PEERS[name](boxes, scores, groups, threshold)
        if groups is None:
            return Prepared(partial(ops.nms, boxes, scores, threshold, backend=backend_of(name)))
        return Prepared(partial(ops.batched_nms, boxes, scores, groups, threshold, backend=backend_of(name)))

    peers = [prepare(contender, *inputs) for inputs in lists]
    calls = [peer.call for peer in peers]
    call = calls[0] if len(calls) == 1 else lambda: [call() for call in calls]
    # lsnms compiles on its first call, so that cannot stand for the warm-up.
    slow = contender in LIST_PEERS and contender != "lsnms" and len(lists[0][1]) > 10_000
    results = measure(case, contender, call, slow=slow)
    results = zip(peers, [results] if len(calls) == 1 else results, strict=True)
    found = [(i, box) for i, (peer, result) in enumerate(results) for box in peer.read(result)]
    expected = [(i, box) for i, inputs in enumerate(lists) for box in prepare(OURS, *inputs).call().tolist()]
    if contender == TRITON or (contender == "torchvision" and lists[0][0].is_cpu):
        assert found == expected
    assert_nearly_same(found, expected)


def without_ties(scores):
    """Equal scores moved a rounding step apart, since some peers sort them in no fixed order."""
    ranked, order = scores.sort(descending=True, stable=True)
    rank = torch.arange(len(scores), dtype=torch.int32)
    falling = (ranked.view(torch.int32) + rank).cummin(0).values - rank
    return scores.scatter(0, order, falling.view(torch.float32))


def nms_contenders(on_gpu, name, count):
    """On the largest scenes, the CPU's peers are those that need no more than seconds."""
    if on_gpu:
        return [TRITON, "torchvision"]
    return ["torchvision", *UNINDEXED, *INDEXED] if count < 20_000 else ["OpenVINO", *INDEXED]


@cases(
    "name count",
    [
        *(("faces", count) for count in (10, 100, 1000, 5000, 17_640)),
        *itertools.product(SCENES, (1000, 10_000)),
        *((name, 30_000 if name == "mixed" else 100_000) for name in SCENES),
    ],
    nms_contenders,
    headline=[("faces", 5000)],
    small=[("clustered", 100)],
)
def test_nms(measure, request, name, count, device, contender):
    if name == "faces":
        boxes, scores = real_output(request.getfixturevalue("data_dir"), "faces_crowded")
        best = scores[0, :, 0].topk(count).indices.sort().values
        boxes, scores = boxes[0, best], without_ties(scores[0, best, 0])
    else:
        boxes, scores = scene(name, count)
    lists = [(boxes.to(device), scores.to(device), None)]
    measure_lists(measure, f"nms, {name}, {count:,} boxes", contender, lists, 0.5)


BATCHED = [TRITON, *BOTH_PATHS, *UNINDEXED, *INDEXED]


@cases("task", [(task,) for task in TASKS], BATCHED, cpu_only=CPU_ONLY)
def test_batched_nms_on_real_output(measure, data_dir, task, device, contender):
    options, lists = TASKS[task], []
    for boxes, scores in zip(*real_output(data_dir, "coco80_640"), strict=True):
        index, label, score = passing(scores, options["score_threshold"], options["multi_label"])
        if len(index):
            lists.append((boxes[index].to(device), score.to(device), label.to(device)))
    count = sum(len(score) for _, score, _ in lists) // len(lists)
    case = f"batched_nms, COCO, {task}, {len(lists)} calls of about {count:,} boxes"
    measure_lists(measure, case, contender, lists, options["iou_threshold"])


@cases(
    "count classes",
    [(1000, 80), (10_000, 80), (10_000, 1203), (100_000, 80)],
    lambda on_gpu, count, _: BATCHED if on_gpu or count < 100_000 else [BOTH_PATHS[1], "OpenVINO", *INDEXED],
    small=[(100, 3)],
    cpu_only=CPU_ONLY,
)
def test_batched_nms(measure, count, classes, device, contender):
    boxes, scores = scene("clustered", count)
    groups = torch.randint(classes, (count,), generator=torch.Generator().manual_seed(1))
    lists = [(boxes.to(device), scores.to(device), groups.to(device))]
    measure_lists(
        measure, f"batched_nms, clustered, {count:,} boxes, {classes:,} classes", contender, lists, 0.5
    )


@functools.lru_cache(maxsize=1)
def batch_of(data_dir, source, images):
    if source in ("COCO", "faces"):
        boxes, scores = real_output(data_dir, {"COCO": "coco80_640", "faces": "faces_crowded"}[source])
        order = torch.arange(images) % len(scores)
        return boxes[order], scores[order]
    if source == "untrained":
        noise = torch.rand(images, 8400, 80, generator=torch.Generator().manual_seed(0))
        return scene(source, 8400)[0].repeat(images, 1, 1), 0.002 + 0.01 * noise
    return batch(images, 64, 3) if source == "small" else batch(images, 8400, 1203, passing=2e-5)


def multiclass_contenders(_, source, images, task, layout, dtype):
    every_peer = (source, layout, dtype) == ("COCO", "NAC", "float32")
    return [
        TRITON,
        GRAPH,
        FLOOR,
        "Ultralytics",
        *OPERATORS,
        *[*BOTH_PATHS, "OpenCV", "powerboxes"] * every_peer,
    ]


@cases(
    "source images task layout dtype",
    [
        *itertools.product(["COCO"], (1, 32), TASKS, ("NAC", "NCA"), ["float32"]),
        *itertools.product(["COCO"], [32], TASKS, ["NCA"], ["float16"]),
        ("faces", 4, "predicting", "NAC", "float32"),
        ("random", 1, "predicting", "NCA", "float32"),
        ("untrained", 1, "validating", "NCA", "float32"),
    ],
    multiclass_contenders,
    headline=[("COCO", 32, task, "NAC", "float32") for task in TASKS],
    small=[("small", 2, "validating", "NCA", "float32")],
    cpu_only=CPU_ONLY,
)
def test_multiclass_nms(measure, request, source, images, task, layout, dtype, device, contender):
    data_dir = request.getfixturevalue("data_dir") if source in ("COCO", "faces") else None
    boxes, scores = batch_of(data_dir, source, images)
    boxes, scores, options = boxes.to(device), scores.to(device, getattr(torch, dtype)), TASKS[task]
    stored = scores.mT.contiguous() if layout == "NCA" else scores
    scores = stored.mT if layout == "NCA" else stored
    notes = [task, *["transposed"] * (layout == "NCA"), *[dtype] * (dtype != "float32")]
    case = f"multiclass_nms, {source} `{list(scores.shape)}`, {', '.join(notes)}"
    if contender == FLOOR:
        measure(case, f"{FLOOR}: reading the scores", rotating(lambda x: x.view(torch.float32).sum, [stored]))
        return

    def prepare(boxes, scores):
        if not contender.startswith(OURS):
            return batch_peer(contender, boxes, scores, **options)
        call = partial(ops.multiclass_nms, boxes, scores, backend=backend_of(contender), **options)
        return Prepared(call, rows_of)

    peer = prepare(boxes, scores)
    call = peer.call if boxes.is_cpu else rotating(lambda *x: prepare(*x).call, [boxes, scores])
    found = [*map(tuple, peer.read(measure(case, contender, call)))]
    like_the_peer = options | {"multi_label": True} if contender in OPERATORS else options
    expected = rows_of(ops.multiclass_nms(boxes, scores, **like_the_peer))
    assert found == expected or not contender.startswith(OURS)
    assert_nearly_same(found, expected)
