"""Drop-ins for ``ComputeLoss`` and ``non_max_suppression`` of the YOLOv5 repository."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from yolo_fast.adapters import rows
from yolo_fast.adapters.patching import unwrap
from yolo_fast.heads import YOLOv5
from yolo_fast.ops.loss import loss_terms

_head = functools.lru_cache(64)(YOLOv5)


class ComputeLoss:
    """YOLOv5's loss for ``model``. It reads ``hyp``, ``gr`` and ``balance`` at each call."""

    __slots__ = ("_anchors", "_classes", "_strides", "autobalance", "balance", "gr", "hyp")

    def __init__(self, model: Any, autobalance: bool = False) -> None:
        model = unwrap(model)
        detect = model.model[-1]
        strides = getattr(detect, "stride", None)
        self._strides = (
            tuple(8 << i for i in range(detect.nl)) if strides is None else tuple(map(int, strides))
        )
        self._anchors = tuple(
            tuple((w * stride, h * stride) for w, h in level)
            for level, stride in zip(detect.anchors.tolist(), self._strides, strict=True)
        )
        self._classes = int(detect.nc)
        if autobalance and 16 not in self._strides:
            raise ValueError(f"autobalance needs a level with stride 16, got {self._strides}")
        self.hyp, self.gr, self.autobalance = model.hyp, 1.0, autobalance
        self.balance: list[float] | Tensor = list(self._head(0, detect.nl, None, 1.0).level_weights)
        if autobalance:  # kept beside the losses that update it, so that nothing waits for them
            self.balance = torch.tensor(self.balance, device=detect.anchors.device)

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """The total ``[1]`` for the whole batch, and the detached mean (box, objectness, class) ``[3]``."""
        if self.autobalance:
            terms = self._rebalanced(p, targets)
        else:
            head = self._head(0, len(self._strides), tuple(self.balance), self.hyp["obj"])
            terms, _ = loss_terms(p, targets, head)
        return terms.sum(0, keepdim=True) * len(p[0]), terms.detach()

    def _rebalanced(self, p: Sequence[Tensor], targets: Tensor) -> Tensor:
        heads = [self._head(level, level + 1, (1.0,), 1.0) for level in range(len(self._strides))]
        levels = torch.stack([loss_terms([x], targets, head)[0] for x, head in zip(p, heads, strict=True)])
        balance = torch.as_tensor(self.balance).to(levels)
        weights = torch.ones_like(levels)
        weights[:, 1] = balance * self.hyp["obj"]
        moved = 0.9999 * balance + 0.0001 / levels.detach()[:, 1]
        moved = moved / moved[self._strides.index(16)]
        self.balance = moved.where(moved.isfinite().all(), balance)  # a step that overflowed leaves no trace
        return (levels * weights).sum(0)

    def _head(self, first: int, end: int, balance: tuple[float, ...] | None, lambda_obj: float) -> YOLOv5:
        hyp, levels = self.hyp, self._anchors[first:end]
        count = len(levels[0])
        return _head(
            num_classes=self._classes,
            anchors=sum(levels, ()),
            masks=tuple(range(i * count, (i + 1) * count) for i in range(len(levels))),
            strides=self._strides[first:end],
            anchor_threshold=hyp["anchor_t"],
            lambda_box=hyp["box"],
            lambda_obj=lambda_obj,
            lambda_class=hyp["cls"],
            balance=balance,
            iou_ratio=self.gr,
            label_smoothing=hyp.get("label_smoothing", 0.0),
            obj_pos_weight=hyp["obj_pw"],
            class_pos_weight=hyp["cls_pw"],
            focal_gamma=hyp["fl_gamma"],
        )


def non_max_suppression(
    prediction: Tensor | Sequence[Tensor],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int = 300,
    nm: int = 0,
) -> list[Tensor]:
    """For each image of ``[N, A, 5 + C + nm]``, float32 rows of (x1, y1, x2, y2, score, class, masks).

    ``labels`` are boxes known beforehand, ``[n, 5]`` of (class, cx, cy, w, h) per image. They score 1.
    """
    x = prediction if isinstance(prediction, Tensor) else prediction[0]
    rows.check_thresholds(conf_thres, iou_thres)
    if x.dim() != 3 or x.shape[2] <= 5 + nm:
        raise ValueError(f"prediction must be [N, A, 5 + C + {nm}], got {list(x.shape)}")
    batch, _, channels = x.shape

    # Objectness rules out most boxes, whose other channels are then never read.
    passing = x.select(2, 4).gt(conf_thres).nonzero()
    if not passing.shape[0] and not any(map(len, labels)):
        return rows.no_rows(x, batch, nm)
    image, box = passing.unbind(1)
    x = x[0].index_select(0, box) if batch == 1 else x[image, box]
    x[:, 5:].mul_(x[:, 4:5].clone())
    images = [x] if batch == 1 else list(x.split(image.bincount(minlength=batch).tolist()))
    for i, known in enumerate(labels):
        if len(known):
            ones = functional.one_hot(known[:, 0].long(), channels - 5)
            images[i] = torch.cat([images[i], torch.cat([known[:, 1:5], known[:, :1], ones], 1).to(x.device)])
    x = images[0].unsqueeze(0) if batch == 1 else pad_sequence(images, batch_first=True)

    boxes, _, scores, masks = x.split_with_sizes([4, 1, channels - 5 - nm, nm], 2)
    options = conf_thres, iou_thres, classes, agnostic, multi_label, max_det
    return rows.suppress(boxes, scores, masks, *options)[0]
