"""Ultralytics' ``v8DetectionLoss``, from which the other tasks' losses derive."""

import functools
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from yolo_fast.adapters.ultralytics import probes
from yolo_fast.adapters.ultralytics.report import NotCovered
from yolo_fast.heads import YOLOv8
from yolo_fast.ops.loss import loss_terms

Batch = dict[str, Any]  # Ultralytics' labels, or one branch of its predictions


class Detect:
    """Our loss with the settings of one stock ``criterion``, in its order of terms."""

    HEAD: ClassVar[Any] = YOLOv8
    RULES: ClassVar[tuple[tuple[str, Any], ...]] = ()  # fields of the head that the criterion's class fixes
    TERMS: ClassVar[tuple[str, ...]] = ("box", "class", "distance")  # those that the head lacks are 0
    OPS: ClassVar[tuple[str, ...]] = ("yolo_loss",)  # which need a kernel
    # The attributes of a criterion and its assigner that are read on every call, and so may change freely.
    SETTINGS: ClassVar[tuple[str, ...]] = ("hyp", "class_weights", "topk", "topk2", "alpha", "beta")
    GRADIENT_TOLERANCE: ClassVar[float] = 1e-4

    def __init__(self, criterion: Any) -> None:
        self.strides = tuple(int(stride) for stride in criterion.stride.tolist())
        self.widen_below: int | None = None  # the head's rule for small boxes, which the comparison finds

    def head(self, criterion: Any, preds: Batch) -> YOLOv8:
        return _head(self.HEAD, (*self.fields(criterion, preds).items(), *self.RULES))

    def losses(self, criterion: Any, head: Any, preds: Batch, batch: Batch) -> Tensor:
        """The terms, summed over the batch."""
        options: dict[str, Any] = {"image_size": self.image_size(preds), **self.extras(criterion, batch)}
        terms, _ = loss_terms(self.pred(preds), self.rows(batch), head, reduction="sum", **options)
        if head.terms == self.TERMS:
            return terms
        named, zero = dict(zip(head.terms, terms.unbind(), strict=True)), terms.new_zeros(())
        return torch.stack([named.get(name, zero) for name in self.TERMS])

    def pred(self, preds: Batch) -> list[Tensor]:
        return [preds["boxes"], preds["scores"]]

    def extras(self, criterion: Any, batch: Batch) -> dict[str, Tensor]:
        """The labels that ``yolo_loss`` takes besides the rows."""
        return {}

    def fields(self, criterion: Any, preds: Batch) -> dict[str, Any]:
        assigner, weights = criterion.assigner, getattr(criterion, "class_weights", None)
        if weights is not None and weights.requires_grad:
            raise NotCovered("its class weights are learned")
        return {
            "num_classes": preds["scores"].shape[1],
            "strides": self.strides,
            "reg_max": criterion.reg_max,
            "top_k": assigner.topk,
            "top_k2": None if assigner.topk2 == assigner.topk else assigner.topk2,
            "alpha": number(assigner, "alpha"),
            "beta": number(assigner, "beta"),
            "lambda_box": number(criterion.hyp, "box"),
            "lambda_class": number(criterion.hyp, "cls"),
            "lambda_distance": number(criterion.hyp, "dfl"),
            "class_weights": None if weights is None else _per_class(weights),
            "widen_below": self.widen_below,
        }

    def rows(self, batch: Batch) -> Tensor:
        return torch.column_stack([batch["batch_idx"], batch["cls"], batch["bboxes"]]).float()

    def image_size(self, preds: Batch) -> tuple[int, int]:
        height, width = preds["feats"][0].shape[2:]
        return height * self.strides[0], width * self.strides[0]

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        """Made-up predictions and labels to compare the two losses on."""
        return probes.loss_batch(self.strides, criterion.reg_max, criterion.nc, criterion.device)

    def probe_output(self, preds: Batch, channels: int, generator: torch.Generator) -> Tensor:
        """One more output ``[N, channels, A]`` for the probe."""
        images, _, points = preds["scores"].shape
        return (torch.randn(images, channels, points, generator=generator) / 2).to(preds["scores"].device)

    def probe_targets(
        self, criterion: Any, preds: Batch, batch: Batch, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The probe's rows with the head's own columns, and its extra labels."""
        head, device = self.head(criterion, preds), preds["scores"].device
        geometry = head.geometry(probes.IMAGES, self.image_size(preds))
        rows, extras = head.sample_targets(self.rows(batch).cpu(), geometry, generator)
        return rows.to(device), {name: tensor.to(device) for name, tensor in extras.items()}


@functools.lru_cache(64)
def _head(cls: Any, fields: tuple[tuple[str, Any], ...]) -> YOLOv8:
    return cls(**dict(fields))


def number(owner: Any, name: str) -> float:
    """A setting that a head takes as a constant. A tensor in its place may need a gradient."""
    value = getattr(owner, name)
    if not isinstance(value, (float, Real)):
        raise NotCovered(f"its {name} is a {type(value).__name__}, not a number")
    return float(value)


def _per_class(weights: Tensor) -> tuple[float, ...]:
    if weights.shape[:-1].numel() != 1:
        raise NotCovered(f"its class weights have the shape {list(weights.shape)}")
    return tuple(weights.flatten().tolist())
