"""A small seeded call of each op, for comparing backends: at a GPU's first use, and in ``yolo-fast check``.

A new op needs a line in ``OPS``. A new head needs none.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolo_fast import heads, ops
from yolo_fast.backends.base import Job, Kernels
from yolo_fast.detections import Detections
from yolo_fast.heads import Head
from yolo_fast.samples import make_pred, make_rows, make_targets

_SIZE = (64, 96)
_BATCH = 2
_CLASSES = 5
_TOLERANCE = 1e-3


class Inputs(NamedTuple):
    """Drawn on the CPU from generators of their own, so they are alike on every device."""

    head: Any
    device: torch.device

    def pred(self) -> list[Tensor]:
        return [tensor.float() for tensor in make_pred(self.head, _BATCH, _SIZE, self.device)]

    def rows(self) -> Tensor:
        return make_rows(_BATCH, 6, _CLASSES, self.device).float()

    def targets(self) -> dict[str, Any]:
        """The head's rows and extra targets, as keywords."""
        rows, extras = make_targets(self.head, _BATCH, 6, _SIZE, self.device)
        return {"targets": rows, "head": self.head, "image_size": _SIZE, **extras}

    def batch(self, rotated: bool = False) -> tuple[Tensor, Tensor]:
        """``boxes [N, A, 4]`` or ``[N, A, 5]``, of which many overlap, and ``scores [N, A, C]``."""
        generator = torch.Generator().manual_seed(2)
        values = torch.rand(_BATCH, 80, 4 + _CLASSES, generator=generator, dtype=torch.float32)
        boxes = torch.cat([values[..., :2], values[..., :2] + values[..., 2:4] + 0.5], -1)
        if rotated:
            boxes = torch.cat([boxes, values[..., -1:] / 10], -1)
        return (50 * boxes).to(self.device), values[..., 4:].to(self.device)

    def one_list(self, rotated: bool = False) -> tuple[Tensor, Tensor]:
        """One image's boxes and scores."""
        boxes, scores = self.batch(rotated)
        return boxes[0], scores[0, :, 0]

    def points(self) -> Tensor:
        """``[N, 5]``: some of each image's points."""
        return torch.arange(5 * _BATCH, device="cpu").view(_BATCH, 5).to(self.device)

    def labels(self) -> Tensor:
        """For ``one_list``."""
        return self.batch()[1][0].argmax(1)


def _loss_and_gradients(inputs: Inputs, keywords: dict[str, Any]) -> list[Tensor]:
    pred = [tensor.requires_grad_() for tensor in inputs.pred()]
    loss = ops.yolo_loss(pred, **inputs.targets(), reduction="sum", **keywords)
    return [loss.detach(), *torch.autograd.grad(100 * loss, pred)]  # scaled clear of the absolute tolerance


def _detect(inputs: Inputs, keywords: dict[str, Any]) -> Any:
    keywords.pop("rotated", None)  # the head says so
    return ops.detect(
        inputs.pred(), inputs.head, image_size=_SIZE, score_threshold=0.05, max_detections=10, **keywords
    )


def _multiclass_nms(inputs: Inputs, keywords: dict[str, Any]) -> Any:
    rotated = keywords.pop("rotated", keywords.get("overlap") == "probiou")
    return ops.multiclass_nms(*inputs.batch(rotated), multi_label=True, max_detections=20, **keywords)


def _masks(inputs: Inputs, keywords: dict[str, Any]) -> Tensor:
    boxes, indices = inputs.batch()[0][:, :5], inputs.points()
    found = Detections(boxes, indices, indices, indices, indices[:, 0])
    return ops.masks(inputs.pred(), found, inputs.head, image_size=_SIZE, **keywords)


class Op(NamedTuple):
    call: Callable[[Inputs, dict[str, Any]], Any]  # the dict holds keywords for the op
    heads: str = "none"  # which heads it takes: "none", "all" or "some"
    options: Sequence[tuple[str, ...]] = ((),)  # each Job.options that takes a kernel of its own


OPS = {
    "yolo_loss": Op(_loss_and_gradients, "all"),
    "encode_targets": Op(
        lambda x, k: ops.encode_targets(x.rows(), x.head, batch_size=_BATCH, image_size=_SIZE, **k), "some"
    ),
    "assign": Op(lambda x, k: ops.assign(x.pred(), **x.targets(), **k), "some"),
    "detect": Op(_detect, "some", ((), ("diou",), ("probiou",))),
    "masks": Op(_masks, "some"),
    "mask_iou": Op(lambda x, k: ops.mask_iou(*(x.batch()[1] > 0.5).mT, **k)),
    "multiclass_nms": Op(_multiclass_nms, options=((), ("diou",), ("rotated",), ("probiou",))),
    "nms": Op(lambda x, k: ops.nms(*x.one_list(), 0.5, **k)),
    "batched_nms": Op(lambda x, k: ops.batched_nms(*x.one_list(), x.labels(), 0.5, **k)),
    "nms_rotated": Op(
        lambda x, k: ops.nms_rotated(*x.one_list(True), 0.5, x.labels(), **k),
        options=(("iou",), ("probiou",)),
    ),
    "soft_nms": Op(lambda x, k: ops.soft_nms(*x.one_list(), method="gaussian", idxs=x.labels(), **k)),
}

# The keywords that each of a Job's options stands for.
KEYWORDS: dict[str, dict[str, Any]] = {
    "iou": {},
    "diou": {"overlap": "diou"},
    "probiou": {"overlap": "probiou"},
    "rotated": {"rotated": True},
}


def jobs() -> Iterator[Job]:
    """Every op, with each built-in head and each set of options that it has a kernel for."""
    for name, op in OPS.items():
        for head in [None] if op.heads == "none" else _heads(name):
            for options in op.options:
                job = Job(name, head, options)
                if Kernels.supports(job) and (op.heads != "some" or _is_accepted(job)):
                    yield job


def _heads(op: str) -> list[Head]:
    """A head of each kind, and YOLO26's where that takes other kernels."""
    plain = [kind() for kind in heads.BUILT_IN.values()]
    variants = [variant for head in plain for variant in head.variants()]
    return [*plain, *(head for head in variants if Job(op, head).assigns_by_extras)]


def _is_accepted(job: Job) -> bool:
    try:
        run(job, "reference", torch.device("cpu"))
    except (TypeError, ValueError):
        return False
    return True


def call(job: Job, backend: str, device: torch.device) -> list[Tensor]:
    """The op's results. The head is a small one of the same kind as the job's."""
    kind: Any = job.head and heads.BUILT_IN[job.head.kind]
    head = kind and (kind.yolo26 if job.assigns_by_extras else kind)(num_classes=_CLASSES)
    keywords = {name: value for option in job.options for name, value in KEYWORDS[option].items()}
    results = OPS[job.op].call(Inputs(head, device), {"backend": backend, **keywords})
    return [results] if isinstance(results, Tensor) else list(results)


def run(job: Job, backend: str, device: torch.device) -> list[Tensor]:
    """``call``, with the results on the CPU."""
    return [tensor.cpu() for tensor in call(job, backend, device)]


def fault(job: Job, backend: str, device: torch.device, expected: Sequence[Tensor]) -> str | None:
    """How this backend fails, or differs from ``expected``, if it does."""
    try:
        found = run(job, backend, device)
    except torch.OutOfMemoryError:  # says nothing about the backend
        raise
    except Exception as error:  # Triton's compiler and launcher raise many types
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    for index, (ours, right) in enumerate(zip(found, expected, strict=True)):
        if ours.shape != right.shape:
            return f"result {index} has shape {list(ours.shape)}, not {list(right.shape)}"
        tolerance = _TOLERANCE if right.is_floating_point() else 0
        wrong = ~torch.isclose(ours.double(), right.double(), rtol=tolerance, atol=tolerance)
        if wrong.any():
            return f"result {index} has {ours[wrong][0].item():.6g} in place of {right[wrong][0].item():.6g}"
    return None
