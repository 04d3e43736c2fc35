"""``yolo-fast check``: which backends run on this machine, and whether each agrees with the reference."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from yolo_fast import backends, ops
from yolo_fast.backends import native
from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8
from yolo_fast.samples import make_pred, make_rows

_SIZE = (96, 128)
_BATCH = 2
_HEADS = [head(num_classes=5) for head in (YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, YOLOX)]

Job = Callable[..., Any]  # takes backend=


def run() -> int:
    """Print a line a backend, and give the exit status: 1 if a backend that loads fails or disagrees."""
    print(f"torch {torch.__version__}")
    faults = _report("cpu", torch.device("cpu"), native.instruction_sets()[-1])
    for name in ("cuda", "triton"):
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without GPU support"
            print(f"{name}: missing, because torch {cause}")
            continue
        for index in range(torch.cuda.device_count()):
            faults += _report(name, torch.device("cuda", index), torch.cuda.get_device_name(index))
    print("reference: runs wherever torch does")
    return int(faults > 0)


def _report(backend: str, device: torch.device, hardware: str) -> int:
    """The number of faults."""
    try:
        backends.load(backend, device)
    except backends.Unavailable as cause:
        print(f"{backend} ({hardware}): missing, because {cause}")
        return 0
    faults = []
    jobs = zip(_jobs(backend, device), _jobs(backend, torch.device("cpu")), strict=True)
    for (name, job), (_, on_cpu) in jobs:
        try:
            found, expected = job(backend=backend), on_cpu(backend="reference")
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)
        except Exception as error:  # one broken op must not hide the state of the others
            faults.append(f"    {name}: {' '.join(str(error).split())}")
    verdict = "FAILS" if faults else "every op agrees with the reference"
    print(f"{backend} ({hardware}): {verdict}", *faults, sep="\n", flush=True)
    return len(faults)


def _jobs(backend: str, device: torch.device) -> Iterator[tuple[str, Job]]:
    rows = make_rows(_BATCH, 6, 5, device)
    for head in _HEADS:
        pred = make_pred(head, _BATCH, _SIZE, device)
        if backends.supports(backend, "yolo_loss", head.spec):
            yield f"yolo_loss, {head.kind}", functools.partial(_loss_and_gradients, pred, rows, head)
        if isinstance(head, YOLOv1 | YOLOv2 | YOLOv3):
            encode = functools.partial(ops.encode_targets, rows, head, batch_size=_BATCH, image_size=_SIZE)
            yield f"encode_targets, {head.kind}", encode
        detect = functools.partial(ops.detect, pred, head, image_size=_SIZE, max_detections=10)
        yield f"detect, {head.kind}", detect

    boxes, scores = (x.to(device) for x in ops.decode(make_pred(YOLOv3(5), _BATCH, _SIZE), YOLOv3(5)))
    best, labels = scores[0].max(1)
    yield "nms", functools.partial(ops.nms, boxes[0], best, 0.5)
    yield "batched_nms", functools.partial(ops.batched_nms, boxes[0], best, labels, 0.5)
    yield "multiclass_nms", functools.partial(ops.multiclass_nms, boxes, scores, multi_label=True)


def _loss_and_gradients(
    pred: list[torch.Tensor], rows: torch.Tensor, head: Head, backend: str
) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in pred]
    loss = ops.yolo_loss(leaves, rows, head, image_size=_SIZE, reduction="sum", backend=backend)
    return [loss.detach(), *torch.autograd.grad(100 * loss, leaves)]  # scaled clear of the absolute tolerance
