"""Seeded random calls of the loss, assignment and encoding. Bad input may raise, but nothing may crash."""

import contextlib
import math
import random

import loss_cases
import torch
from loss_cases import assert_close, exact, poisoned_memory
from task_cases import task_case

from yolo_fast import (
    YOLOX,
    YOLOv1,
    YOLOv2,
    YOLOv3,
    YOLOv5,
    YOLOv8,
    YOLOv8OBB,
    YOLOv8Pose,
    backends,
    geometry,
    ops,
)

OPS = torch.ops.yolo_fast
FLOATS = [torch.float32, torch.float32, torch.float16, torch.bfloat16]
EXTREMES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 1e-20, 3e38, -3e38, 100, -100, 30, 1, -1, 0.5]
EDGES = [-1, -1e-45, 0, 1e-45, 1e-20, 1e-7, 0.125, 0.25, 0.5, 1 - 2**-24, 1, 2]  # that a row may hold
INTEGERS = [-(2**31), -(2**30), -5, -2, -1, 0, 1, 2, 3, 5, 13, 14, 41, 2**20, 2**29, 2**31 - 1]


def random_head(rng):
    """Its counts lie on both sides of the lanes of every device."""
    classes = rng.choice([1, 1, 2, 3, 5, 8, 17, 33])
    anchors = [(rng.uniform(2, 70), rng.uniform(2, 70)) for _ in range(rng.choice([1, 2, 3, 9, 64]))]
    strides = [rng.choice([7, 8, 16, 32]) for _ in range(rng.choice([1, 1, 2, 3, 5]))]
    masks = [rng.sample(range(len(anchors)), rng.randint(1, min(len(anchors), 3))) for _ in strides]
    tree = sorted(rng.randrange(-1, node) for node in range(classes))
    tree = rng.choice([None, None, tree, [rng.randrange(-1, node) for node in range(classes)]])
    flag, top_k = (lambda: rng.random() < 0.5), rng.choice([1, 2, 10, 17, 33])
    grid, layout = (rng.randint(1, 5), rng.choice([1, 2, 7, 17])), rng.choice(["cells", "darknet"])
    weights = [rng.uniform(0, 2) for _ in range(classes)] if flag() else None
    top_k2 = rng.choice([None, 1, 3])
    codings = [[rng.choice([1, 1.05, 2]) for _ in strides], [flag() for _ in strides]] if flag() else []
    aligned = [classes, strides, rng.choice([1, 2, 16]), top_k, top_k2]
    sigmas = [rng.uniform(0.3, 1.5) for _ in range(rng.choice([1, 3, 4, 5, 17]))]
    pose = {"num_keypoints": len(sigmas), "keypoint_dims": rng.choice([2, 3]), "oks_sigmas": sigmas}
    pose |= {"from_centre": flag(), "assign_by_oks": flag(), "assign_by_size": flag()}
    return rng.choice([
        YOLOv1(classes, grid, rng.choice([1, 2, 3, 9]), layout, rescore=flag(), predicts_sqrt=flag()),
        YOLOv2(classes, anchors[:5], strides[0], tree, rng.random(), softmax=bool(tree) or flag()),
        YOLOv3(classes, anchors, masks, strides, rng.random(), rng.choice([1, rng.random()]), *codings),
        YOLOv5(classes, anchors, masks, strides, rng.choice([2, 4, 99]), focal_gamma=rng.choice([0, 1.5])),
        YOLOv8(*aligned, class_weights=weights),
        YOLOv8Pose(*aligned, class_weights=weights, **pose),
        YOLOv8OBB(*aligned, class_weights=weights, min_side=rng.choice([0, 2, 9])),
        YOLOX(classes, strides, flag(), rng.choice([0.3, 1.5, 2.5]), top_k),
    ])  # fmt: skip


def random_case(rng):
    """A head, an image size, a prediction, rows and extra targets that fit each other."""
    head, seed = random_head(rng), rng.randrange(2**30)
    size = rng.choice([(1, 1), (8, 300), (64, 64), (rng.randint(1, 90), rng.randint(1, 90))])
    batch = rng.choice([0, 1, 1, 1, 2, 2, 3])
    count = rng.choice([0, 1, 3, 13, 13, 40]) if batch else 0
    pred, rows, extras = task_case(head, count, batch, size, seed)
    if extras and rng.random() < 0.3:  # without flags, and with the scales that only the flow term reads
        extras["keypoints"] = extras["keypoints"][..., :2]
        pred.append(pred[2][:, : 2 * head.num_keypoints].clone())
    return head, size, pred, rows, extras


def relaid(tensor, rng):
    """The same values with other strides, in memory that begins or ends where they do."""
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.6 else range(tensor.dim())
    strides, extent = [0] * tensor.dim(), 1
    for dim in reversed(order):
        strides[dim] = extent * rng.choice([1, 1, 1, 1, 1, 2])
        extent = max(tensor.shape[dim], 1) * strides[dim] + rng.choice([0, 0, 0, 0, 0, 1])
    offset = rng.choice([0, 0, 1, 3])
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory = tensor.new_zeros(last + 1 if tensor.numel() else offset)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def sprinkled(tensor, values, rng):
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    picked = torch.tensor(values)[torch.randint(len(values), tensor.shape, generator=generator)]
    chosen = torch.rand(tensor.shape, generator=generator) < rng.choice([0.01, 0.2, 1])
    return picked.to(tensor).where(chosen.to(tensor.device), tensor)


def _misfit(value, rng):
    """Something like an op's argument, but probably wrong."""
    if isinstance(value, list) and value and rng.random() < 0.8:
        place = rng.randrange(len(value))
        return [*value[:place], _misfit(value[place], rng), *value[place + 1 :]]
    if isinstance(value, list):
        return rng.choice([value[1:], value * 2, value[::-1], []])
    if isinstance(value, int):
        return rng.choice([-1, 0, value - 1, value + 1, value + 40, 2**62])
    if isinstance(value, float):
        return rng.choice([*EXTREMES, 1e300])
    if isinstance(value, str):
        place = rng.choice([place for place, letter in enumerate(value) if letter.isdigit()])
        changed = value[:place] + rng.choice(["0", "1", "7", "-1", "1e9", "]"]) + value[place + 1 :]
        return rng.choice([changed, changed, random_head(rng).spec, ""])
    if value is None:
        return torch.zeros(rng.choice([(), (4,)]), dtype=rng.choice([torch.float32, torch.int64]))
    value = torch.atleast_1d(value.detach())
    dim = rng.randrange(value.dim())
    shorter, single = (value[(slice(None),) * dim + (slice(end),)] for end in (-1, 1))
    return rng.choice([
        None, shorter.clone(), single.clone().expand_as(value), torch.cat([value, value], dim),
        value.transpose(0, dim), value[None], value[None, None, None], value.flatten(), value.to("meta"),
        value.to(rng.choice([torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8])),
    ])  # fmt: skip


def _maybe_refused():
    """The dispatcher lets None through for a tensor, which then lacks an attribute."""
    return contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError)


def call_wrongly(op, arguments, rng):
    for name in rng.sample([name for name in arguments if name != "backend"], 3):
        wrong = _misfit(arguments[name], rng)
        with _maybe_refused():
            op(**arguments | {name: wrong})


def _fuzz_encoding(head, size, rows, batch, backend, rng):
    """Gives an encoding, or something of its shapes."""
    encoded = ops.encode_targets(rows, head, batch_size=batch, image_size=size, backend=backend)
    arguments = {"targets": rows, "head": head.spec, "batch_size": batch, "image_size": list(size)}
    call_wrongly(OPS.encode_targets, arguments | {"backend": backend}, rng)
    encoded = geometry.as_tensors(encoded)
    assert not any(level.isnan().any() for level in encoded)
    encoded = [sprinkled(level, EXTREMES, rng) if rng.random() < 0.5 else level for level in encoded]
    encoded = [relaid(level.to(rng.choice([*FLOATS, torch.float64])), rng) for level in encoded]
    return [rows] if encoded[0].shape[1:] == (6,) else encoded  # which would be taken for rows


def _fuzz_ops(head, size, pred, targets, encoded, backend, rng):
    one = pred[0].new_ones(1, dtype=torch.float32)
    forward = {"pred": pred, "targets": targets, "seen": rng.choice([None, one[0].long()])}
    forward |= {"head": head.spec, "image_size": list(size), "mean": rng.random() < 0.5, "backend": backend}
    _, terms, _, saved = OPS.yolo_loss(**forward)
    if encoded and rng.random() < 0.5:
        forward["targets"] = encoded
        with contextlib.suppress(ValueError):  # it may be no encoding of this head
            OPS.yolo_loss(**forward)
    backward = {"grad_loss": one[0] * rng.choice(EXTREMES), **forward}
    backward["grad_terms"] = rng.choice([None, relaid(one.repeat(len(terms)), rng), one.expand_as(terms)])
    backward["saved"] = sprinkled(saved, INTEGERS, rng)
    grads = OPS.yolo_loss_backward(**backward)
    assert [tuple(grad.shape) for grad in grads] == [tuple(tensor.shape) for tensor in pred]
    call_wrongly(OPS.yolo_loss, forward, rng)
    call_wrongly(OPS.yolo_loss_backward, backward, rng)

    # Only forward refuses bad rows, and only on the CPU, so backward shows what a GPU would make of them.
    _, rows, extras = task_case(head, rng.choice([1, 13]), len(pred[0]), size)
    bad = [sprinkled(tensor, [*EXTREMES, *INTEGERS], rng) for tensor in (rows, *extras.values())]
    bad = [tensor.to(rng.choice([tensor.device, one.device])) for tensor in bad]
    OPS.yolo_loss_backward(**backward | {"targets": bad})
    with _maybe_refused():
        OPS.yolo_loss(**forward | {"targets": bad})


def _fuzz_assign(head, size, pred, targets, backend, rng):
    arguments = {"pred": pred, "targets": targets, "head": head.spec, "image_size": list(size)}
    matches, weights = OPS.assign(**arguments, backend=backend)
    image, point = (matches >= 0).nonzero().unbind(1)
    assert torch.equal(targets[0][matches[image, point], 0].long(), image)
    assert not weights[matches < 0].any()
    call_wrongly(OPS.assign, arguments | {"backend": backend}, rng)


def _compare(result, pred, rows, head, options):
    """With float64; or, where rounding decides an assignment, with the reference in float32."""
    tolerance = max(1e-3, *(torch.finfo(tensor.dtype).eps for tensor in pred))
    try:
        assert_close(result, exact(pred, rows, head, **options), tolerance)
    except AssertionError:
        assert_close(result, loss_cases.run(pred, rows, head, "reference", "cpu", **options), tolerance)


def _round(backend, device, rng):
    head, size, pred, rows, extras = random_case(rng)
    if not backends.supports(backend, "yolo_loss", head.spec):
        return
    ordinary = rng.random() < 0.3
    if not ordinary:
        pred = [sprinkled(tensor, EXTREMES, rng) for tensor in pred]
        rows[:, 2:] = sprinkled(rows[:, 2:], EDGES, rng)
        rows[:, 6:] = sprinkled(rows[:, 6:], [x for x in EXTREMES if math.isfinite(x)], rng)
        extras = {name: sprinkled(tensor, EDGES, rng) for name, tensor in extras.items()}
    pred = [relaid(tensor.to(device, rng.choice(FLOATS)), rng) for tensor in pred]
    targets = [
        tensor.to(device, rng.choice([torch.float32, torch.float64])) for tensor in (rows, *extras.values())
    ]
    targets = [relaid(tensor, rng) for tensor in targets]

    options = {"image_size": size, "seen": 0, **dict(zip(extras, targets[1:], strict=True))}
    result = loss_cases.run(pred, targets[0], head, backend, device, **options)
    if backend == "cpu":  # the third call runs both passes as one
        fused = [loss_cases.run(pred, targets[0], head, backend, device, **options) for _ in range(2)][1]
        torch.testing.assert_close(tuple(fused), tuple(result), rtol=0, atol=0, equal_nan=True)
    if ordinary:
        _compare(result, pred, targets[0], head, options)
    with poisoned_memory(backend):
        _fuzz_other_calls(head, size, pred, targets, backend, rng)


def _fuzz_other_calls(head, size, pred, targets, backend, rng):
    if head.has_assignment:
        _fuzz_assign(head, size, pred, targets, backend, rng)
    encoded = None
    if isinstance(head, YOLOv1 | YOLOv2) or getattr(head, "truth_threshold", None) == 1:
        encoded = _fuzz_encoding(head, size, targets[0], len(pred[0]), backend, rng)
    _fuzz_ops(head, size, pred, targets, encoded, backend, rng)


def run(backend, seed, rounds):
    """A failure's note says how to repeat its round alone."""
    device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    for number in range(seed, seed + rounds):
        try:
            _round(backend, device, random.Random(number))
        except Exception as error:
            error.add_note(f"fuzz_loss.run({backend!r}, {number}, 1)")
            raise
