"""Seeded random calls of NMS and ``detect``. Bad input may raise, but nothing may crash."""

import math
import random
from functools import partial

import torch
from fuzz_loss import EXTREMES, FLOATS, call_wrongly, random_case, relaid, sprinkled
from loss_cases import poisoned_memory
from nms_scenes import SCENES, hostile, rotate, scene

from yolo_fast import ops, reference
from yolo_fast.ops.nms_rotated import fast_nms_rotated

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


def _call_wrongly(op, arguments, rng):
    words = {name: arguments[name] for name in ("overlap", "method") if name in arguments}
    call_wrongly(
        partial(op, **words), {name: arguments[name] for name in arguments if name not in words}, rng
    )


def _list(most, rng, rotated=False):
    count = rng.choice([0, 1, 15, 16, 17, 64, 65, 257, rng.randrange(most)])
    boxes = sprinkled(rotate(_boxes(count, rng)), EXTREMES, rng) if rotated else _boxes(count, rng)
    arguments = {"boxes": _stored(boxes, rng), "scores": _stored(_scores([count], rng), rng)}
    if rng.random() < 0.5:
        groups = torch.tensor(rng.choices(range(rng.choice([1, 2, 80])), k=count)) * rng.choice([1, -(2**32)])
        arguments["idxs"] = relaid(groups.to(rng.choice([torch.int64, torch.int32, torch.float32])), rng)
    return arguments | {"iou_threshold": rng.choice(IOU_THRESHOLDS)}


def _fuzz_list(backend, rng):
    arguments = _list(2500 if backend == "cpu" else 1200, rng)
    name = "batched_nms" if "idxs" in arguments else "nms"
    kept = getattr(rng.choice([ops, OPS]), name)(**arguments, backend=backend)
    assert torch.equal(kept, getattr(reference, name)(**arguments))
    _call_wrongly(getattr(OPS, name), arguments | {"backend": backend}, rng)


def _fuzz_rotated(backend, rng):
    """Rounding decides some of these pairs, so this checks what holds whatever it decides."""
    arguments = _list(1200, rng, rotated=True) | {
        "overlap": rng.choice(["iou", "probiou"]),
        "backend": backend,
    }
    kept = ops.nms_rotated(**arguments)
    assert set(fast_nms_rotated(**arguments).tolist()) <= set(kept.tolist())
    survivors = {name: value[kept] if torch.is_tensor(value) else value for name, value in arguments.items()}
    assert torch.equal(fast_nms_rotated(**survivors), torch.arange(len(kept)))
    _call_wrongly(OPS.nms_rotated, arguments, rng)


def _fuzz_soft(backend, rng):
    arguments = _list(1200 if backend == "cpu" else 100, rng) | {
        "method": rng.choice(["linear", "gaussian"]),
        "sigma": rng.choice([0.5, 0.5, 1e-30, 1e30]),
        "score_threshold": rng.choice([0.0, 0.001, 0.5, math.inf]),
        "backend": backend,
    }
    kept, scores = ops.soft_nms(**arguments)
    assert len(kept.unique()) == len(kept)
    assert (scores[:-1] >= scores[1:]).all()
    assert ((scores >= arguments["score_threshold"]) & (scores <= arguments["scores"][kept])).all()
    _call_wrongly(OPS.soft_nms, arguments, rng)


def _fuzz_other_overlaps(backend, rng):
    count, classes = rng.choice([0, 1, 33, rng.randrange(300)]), rng.choice([1, 3])
    rotated = rng.random() < 0.6
    boxes = _stored((rotate if rotated else torch.clone)(_boxes(2 * count, rng).view(2, count, 4)), rng)
    arguments = {
        "boxes": boxes,
        "scores": _stored(_scores([2, count, classes], rng), rng),
        "backend": backend,
    }
    arguments |= _options(classes, rng) | {"overlap": rng.choice(["iou", "probiou"]) if rotated else "diou"}
    arguments |= {
        "diou_beta": rng.choice([0.6, 1.0, 1e-30, 1e30]),
        "diou_size": rng.choice([None, [1, 2**40]]),
    }
    found = ops.multiclass_nms(**arguments)
    for image, kept in enumerate(found.counts):
        expected = boxes[image, found.indices[image, :kept]].float()
        torch.testing.assert_close(found.boxes[image, :kept], expected, rtol=0, atol=0, equal_nan=True)
    _call_wrongly(OPS.multiclass_nms, arguments, rng)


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
    _call_wrongly(OPS.multiclass_nms, {"boxes": boxes, "scores": scores, **options, "backend": backend}, rng)


def _fuzz_detect(backend, rng):
    head, size, pred, *_ = random_case(rng)
    if head.box_columns == 5 and backend == "triton":
        return
    pred = [_stored(sprinkled(level, EXTREMES, rng) if rng.random() < 0.5 else level, rng) for level in pred]
    options = _options(head.num_classes, rng) | {"backend": backend}
    if head.box_columns == 5:
        options["overlap"] = rng.choice(["iou", "probiou"])
    elif backend != "triton" and rng.random() < 0.3:
        options["overlap"] = "diou"
    found = ops.detect(pred, head, image_size=size, **options)
    is_detection = torch.arange(options["max_detections"]) < found.counts[:, None]
    assert torch.equal(found.indices >= 0, is_detection)
    assert (found.scores[is_detection] > options["score_threshold"]).all()
    arguments = {"pred": pred, "head": head.spec, "image_size": list(size), **options}
    plain = OPS.detect(**arguments | {"pred": [level.float().contiguous() for level in pred]})
    assert backend == "triton" or torch.equal(plain[3], found.indices)  # PyTorch's rounding varies by layout
    _call_wrongly(OPS.detect, arguments, rng)


def run(backend, seed, rounds):
    """On CPU tensors. A failure's note says how to repeat its round alone."""
    fuzzers = [_fuzz_list, _fuzz_batch, _fuzz_detect]
    if backend != "triton":
        fuzzers += [*fuzzers, _fuzz_rotated, _fuzz_soft, _fuzz_other_overlaps]
    for number in range(seed, seed + rounds):
        try:
            with poisoned_memory(backend):
                fuzzers[number % len(fuzzers)](backend, random.Random(number))
        except Exception as error:
            error.add_note(f"fuzz_nms.run({backend!r}, {number}, 1)")
            raise
