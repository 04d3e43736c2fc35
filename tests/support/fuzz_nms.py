"""Seeded random calls of NMS and ``detect``. Bad input may raise, but nothing may crash."""

import math
import random

import torch
from fuzz_loss import EXTREMES, FLOATS, call_wrongly, random_case, relaid, sprinkled
from loss_cases import poisoned_memory
from nms_scenes import SCENES, hostile, scene

from yolo_fast import ops, reference

OPS = torch.ops.yolo_fast
IOU_THRESHOLDS = [0.0, 1e-7, 0.1, 1 / 3, 0.5, 0.7, 0.999999, 1.0]


def _boxes(count, rng):
    seed = rng.randrange(2**30)
    boxes = hostile(count, seed)[0] if rng.random() < 0.4 else scene(rng.choice(list(SCENES)), count, seed)[0]
    boxes = boxes * rng.choice([1, 1, 1, 2**-10, 2**12]) - rng.choice([0, 0, 300, 2**22])
    return sprinkled(boxes, EXTREMES, rng) if rng.random() < 0.1 else boxes


def _scores(shape, rng):
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    scores = torch.rand(shape, generator=generator) ** rng.choice([0, 1, 1, 200])
    return sprinkled(scores, EXTREMES, rng) if rng.random() < 0.5 else scores


def _stored(tensor, rng):
    return relaid(tensor.to(rng.choice(FLOATS)), rng)


def _options(num_classes, rng):
    return {
        "score_threshold": rng.choice([0.25, 0.25, 0.001, 0.0, -1.0, 1.0, math.inf, -math.inf]),
        "iou_threshold": rng.choice(IOU_THRESHOLDS),
        "max_detections": rng.choice([0, 1, 7, 64, 300, 300, 1500]),
        "multi_label": rng.random() < 0.5,
        "class_agnostic": rng.random() < 0.3,
        "classes": rng.choice([None, None, rng.choices(range(num_classes), k=rng.choice([0, 1, 9]))]),
    }


def _fuzz_list(backend, rng):
    count = rng.choice([0, 1, 15, 16, 17, 64, 65, 257, rng.randrange(2500 if backend == "cpu" else 600)])
    arguments = {"boxes": _stored(_boxes(count, rng), rng), "scores": _stored(_scores([count], rng), rng)}
    if rng.random() < 0.5:
        groups = torch.tensor(rng.choices(range(rng.choice([1, 2, 80])), k=count)) * rng.choice([1, -(2**32)])
        arguments["idxs"] = relaid(groups.to(rng.choice([torch.int64, torch.int32, torch.float32])), rng)
    name = "batched_nms" if "idxs" in arguments else "nms"
    arguments["iou_threshold"] = rng.choice(IOU_THRESHOLDS)
    kept = getattr(rng.choice([ops, OPS]), name)(**arguments, backend=backend)
    assert torch.equal(kept, getattr(reference, name)(**arguments))
    call_wrongly(getattr(OPS, name), arguments | {"backend": backend}, rng)


def _fuzz_batch(backend, rng):
    batch, classes = rng.choice([0, 1, 1, 2, 3]), rng.choice([1, 1, 2, 7, 16, 33, 80, 130])
    most = (200_000 if rng.random() < 0.1 else 9000) if backend == "cpu" else 1500
    count = rng.choice([0, 1, 32, 64, rng.randrange(min(most // classes, 2200))])
    boxes = _stored(_boxes(batch * count, rng).view(batch, count, 4), rng)
    scores, options = _stored(_scores([batch, count, classes], rng), rng), _options(classes, rng)
    if count * classes > 9000:  # the reference is slow where it cannot stop early
        options["max_detections"] = 7
    found = rng.choice([ops, OPS]).multiclass_nms(boxes, scores, **options, backend=backend)
    expected = reference.multiclass_nms(boxes, scores, **options)
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, equal_nan=True)
    call_wrongly(OPS.multiclass_nms, {"boxes": boxes, "scores": scores, **options, "backend": backend}, rng)


def _fuzz_detect(backend, rng):
    head, size, pred, _ = random_case(rng)
    pred = [_stored(sprinkled(level, EXTREMES, rng) if rng.random() < 0.5 else level, rng) for level in pred]
    options = _options(head.num_classes, rng) | {"backend": backend}
    found = ops.detect(pred, head, image_size=size, **options)
    is_detection = torch.arange(options["max_detections"]) < found.counts[:, None]
    assert torch.equal(found.indices >= 0, is_detection)
    assert (found.scores[is_detection] > options["score_threshold"]).all()
    arguments = {"pred": pred, "head": head.spec, "image_size": list(size), **options}
    plain = OPS.detect(**arguments | {"pred": [level.float().contiguous() for level in pred]})
    assert backend == "triton" or torch.equal(plain[3], found.indices)  # PyTorch's rounding varies by layout
    call_wrongly(OPS.detect, arguments, rng)


def run(backend, seed, rounds):
    """On CPU tensors. A failure's note says how to repeat its round alone."""
    for number in range(seed, seed + rounds):
        try:
            with poisoned_memory(backend):
                (_fuzz_list, _fuzz_batch, _fuzz_detect)[number % 3](backend, random.Random(number))
        except Exception as error:
            error.add_note(f"fuzz_nms.run({backend!r}, {number}, 1)")
            raise
