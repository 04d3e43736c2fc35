"""Seeded random calls of the mask kernels. Bad input may raise, but nothing may crash."""

import random

import torch
from fuzz_loss import EDGES, EXTREMES, FLOATS, INTEGERS, OPS, call_wrongly, relaid, sprinkled
from loss_cases import poisoned_memory, random_pred, random_rows
from task_cases import mask_case

from yolo_fast import YOLOv8Seg

MASK_TYPES = [torch.uint8, torch.bool, torch.int32, torch.int64, torch.float32]


def _size(rng):
    return rng.choice([(1, 1), (4, 8), (3, 70), (rng.randint(1, 20), rng.randint(1, 20))])


def _masks(shape, highest, device, rng):
    values = torch.randint(highest + 1, shape, generator=torch.Generator().manual_seed(rng.randrange(2**30)))
    values = values.to(device, rng.choice(MASK_TYPES))
    if rng.random() < 0.3:
        values = sprinkled(values, EXTREMES if values.is_floating_point() else INTEGERS, rng)
    return relaid(values, rng)


def _fuzz_loss(backend, device, rng):
    head = YOLOv8Seg(
        rng.choice([1, 3]), rng.choice([(8,), (7, 16)]), 1, rng.choice([1, 2, 10, 17]), rng.choice([None, 1]),
        num_prototypes=rng.choice([1, 2, 5, 32, 33]), assign_by_mask=rng.random() < 0.5, semantic=True,
    )  # fmt: skip
    size, batch, seed = (
        (rng.randint(1, 60), rng.randint(1, 60)),
        rng.choice([0, 1, 1, 2]),
        rng.randrange(2**30),
    )
    rows = random_rows(head, rng.choice([0, 1, 3, 13]) if batch else 0, batch, seed)
    pred, generator = random_pred(head, batch, size, seed), torch.Generator().manual_seed(seed)
    pred[3:] = [
        torch.randn(*x.shape[:2], *_size(rng), generator=generator) for x in pred[3 : rng.choice([4, 5])]
    ]
    sides = rng.choice([pred[3].shape[2:], _size(rng)])
    masks = _masks(*rng.choice([((len(rows), *sides), 1), ((batch, 1, *sides), len(rows))]), device, rng)
    ordinary = rng.random() < 0.4
    if not ordinary:
        pred = [sprinkled(x, EXTREMES, rng) if rng.random() < 0.5 else x for x in pred]
        rows[:, 2:] = sprinkled(rows[:, 2:], EDGES, rng) if rng.random() < 0.5 else rows[:, 2:]
    pred = [relaid(x.to(device, rng.choice(FLOATS)), rng) for x in pred]

    forward = {
        "pred": pred,
        "targets": [relaid(rows.to(device), rng), masks],
        "seen": None,
        "head": head.spec,
    }
    forward |= {"image_size": list(size), "mean": True, "backend": backend}
    loss, _, _, saved = OPS.yolo_loss(**forward)
    backward = {"grad_loss": torch.ones_like(loss), "grad_terms": None, "saved": saved, **forward}
    results = [loss, *OPS.yolo_loss_backward(**backward)]
    assert not ordinary or all(result.isfinite().all() for result in results)
    backward["saved"] = sprinkled(saved, INTEGERS, rng)
    if rng.random() < 0.3:  # only forward refuses bad rows
        backward["targets"] = [sprinkled(rows, [*EXTREMES, *INTEGERS], rng).to(device), masks]
    OPS.yolo_loss_backward(**backward)
    call_wrongly(*rng.choice([(OPS.yolo_loss, forward), (OPS.yolo_loss_backward, backward)]), rng)


def _fuzz_assembly(backend, device, rng):
    size, prototypes = _size(rng), (rng.choice([1, 5, 16, 33]), *_size(rng))
    pred, found, head = mask_case(
        prototypes, size, rng.choice([0, 1, 2]), rng.choice([0, 3]), rng.randrange(2**30)
    )
    arguments = {
        "pred": [relaid(sprinkled(x, EXTREMES, rng).to(device, rng.choice(FLOATS)), rng) for x in pred],
        "boxes": relaid(sprinkled(found.boxes, EXTREMES, rng).to(device), rng),
        "indices": relaid(found.indices.to(device), rng),
    }
    arguments |= {
        "head": head.spec,
        "image_size": list(size),
        "upsample": rng.random() < 0.7,
        "backend": backend,
    }
    assert (OPS.masks(**arguments) <= 1).all()
    call_wrongly(OPS.masks, arguments, rng)


def _fuzz_iou(backend, device, rng):
    size = _size(rng)
    masks, others = (_masks((rng.choice([0, 1, 3]), *size), 1, device, rng) for _ in range(2))
    iou = OPS.mask_iou(masks, others, backend)
    assert ((iou >= 0) & (iou <= 1)).all()


def run(backend, seed, rounds):
    """These rounds are long, so it runs a quarter of them. A failure's note says how to repeat one."""
    device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    for number in range(seed, seed + (rounds + 3) // 4):
        try:
            with poisoned_memory(backend):
                for fuzz in (_fuzz_loss, _fuzz_assembly, _fuzz_iou):
                    fuzz(backend, device, random.Random(number))
        except Exception as error:
            error.add_note(f"fuzz_masks.run({backend!r}, {number}, 1)")
            raise
