"""Our ``YOLOv8`` loss behind the interface of Ultralytics' ``v8DetectionLoss``."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters.hosts import log, missing_kernel, unwrap
from yolo_fast.adapters.ultralytics import probes
from yolo_fast.heads import YOLOv8
from yolo_fast.ops.loss import loss_terms

_BRANCHES = ("one2many", "one2one")
_OUTPUTS = ("boxes", "scores")
_LABELS = ("batch_idx", "cls", "bboxes")

_head = functools.lru_cache(64)(YOLOv8)


class NotCovered(Exception):
    """The host's criterion is not one that we can stand in for."""


@contextlib.contextmanager
def or_keep_the_hosts() -> Iterator[None]:
    """Turn ``NotCovered`` into one line of the log."""
    try:
        yield
    except NotCovered as reason:
        log.warning("yolo_fast: keeping Ultralytics' loss: %s", reason)


class DetectionLoss:
    """A drop-in for ``v8DetectionLoss``, also as the ``loss_fn`` of ``E2ELoss`` or for a two-branch model.

    It keeps the host's criterion, whose attributes it shares, and is compared with it once. If they differ it
    says so and calls the host's. It pickles as the host's, so that checkpoints open without yolo_fast.
    """

    _pair: Any = None  # the host's criterion for two branches, if the model has them ...
    _paired = False  # ... and whether we have been called with both, and so stand for it

    def __init__(self, model: Any, tal_topk: int = 10, tal_topk2: int | None = None) -> None:
        from ultralytics.utils import loss as host

        model = unwrap(model)
        if getattr(model.model[-1], "one2one_cv2", None) is not None:
            self._pair = (getattr(host, "E2ELoss", None) or host.E2EDetectLoss)(model)
        limits = [tal_topk] if tal_topk2 is None else [tal_topk, tal_topk2]
        with or_keep_the_hosts():
            self._adopt(host.v8DetectionLoss(model, *limits))

    def __call__(self, preds: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        """The (box, class, distance) losses of the whole batch ``[3]``, and their detached means."""
        preds = self.parse_output(preds)
        if self._pair is None or _BRANCHES[0] not in preds:
            return self.loss(preds, batch)
        if self._covered and not self._paired:
            with or_keep_the_hosts():
                self._pair = speed_up(self._pair)
        self._paired = True
        return self._pair(preds, batch)

    def parse_output(self, preds: Any) -> Any:
        return preds[1] if isinstance(preds, tuple) else preds

    def loss(self, preds: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        if self._unchecked:
            with or_keep_the_hosts():
                self._check_first_batch(_as_dict(preds, self._host.reg_max), batch)
        if not self._covered:
            return self._host(preds, batch)
        preds = _as_dict(preds, self._host.reg_max)
        losses = self._losses(preds, batch)
        means = losses.detach() / len(preds["scores"])
        return losses, means if self._names is None else dict(zip(self._names, means.unbind(), strict=True))

    def update(self) -> None:
        """After each epoch, shift a two-branch model's weight to its one-to-one branch."""
        if hasattr(self._pair, "update"):
            self._pair.update()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._host, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or not hasattr(self._host, name):
            super().__setattr__(name, value)
            return
        setattr(self._host, name, value)
        with or_keep_the_hosts():
            self._adopt(self._host)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DetectionLoss":
        clone = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._pair if self._paired else self._host,)

    def _adopt(self, host: Any) -> None:
        """Take the settings of the host's criterion, and find which of the known rules it follows."""
        import ultralytics

        self._host, self._covered, self._unchecked = host, False, False
        if isinstance(host.hyp, dict):  # as in a model that no trainer has set up
            host.hyp = SimpleNamespace(**host.hyp)
        try:
            if reason := missing_kernel(torch.device(host.device), "yolo_loss", YOLOv8().spec):
                raise NotCovered(reason)
            for part in (host.assigner, host.bbox_loss, host.bce):
                if not type(part).__module__.startswith(("ultralytics.", "torch.")):
                    raise NotCovered(f"it has a custom {type(part).__name__}")
            self._strides = tuple(int(stride) for stride in host.stride.tolist())
            weights = getattr(host, "class_weights", None)
            self._class_weights = None if weights is None else tuple(weights.flatten().tolist())
            self._find_rule()
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise NotCovered(f"it could not be compared with ours ({error!r:.200})") from error
        self._covered, self._unchecked = True, ultralytics.__version__ != probes.KNOWN_VERSION

    @torch.enable_grad()
    def _find_rule(self) -> None:
        host = self._host
        preds, batch = probes.loss_batch(self._strides, host.reg_max, host.nc, host.device)
        can_train = not torch.is_inference_mode_enabled()
        leaves = [preds[name].requires_grad_(can_train) for name in _OUTPUTS]
        expected, means = self._host_losses(preds, batch)
        self._names = tuple(means) if isinstance(means, dict) else None
        reported = torch.stack(list(means.values())) if isinstance(means, dict) else means
        for rule in (None, self._strides[0], 0):  # those for small boxes that releases have had, newest first
            self._widen_below = rule
            losses = self._losses(preds, batch)
            if _close(losses, expected, 1e-4) and _close(losses / probes.IMAGES, reported, 1e-4):
                break
        else:
            raise NotCovered(f"on a test batch it gives {expected.tolist()}, which no known rule does")
        if can_train:
            gradients = (torch.autograd.grad(x.sum(), leaves) for x in (losses, expected))
            if not all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(*gradients, strict=True)):
                raise NotCovered("on a test batch it has another gradient")

    def _check_first_batch(self, preds: dict[str, Any], batch: dict[str, Any]) -> None:
        self._unchecked = False
        preds = preds | {name: preds[name].detach().float() for name in _OUTPUTS}
        losses, (expected, _) = self._losses(preds, batch), self._host_losses(preds, batch)
        self._covered = _close(losses, expected, 1e-3)
        if not self._covered:
            raise NotCovered(f"on the first batch it gives {expected.tolist()}, and ours {losses.tolist()}")

    def _losses(self, preds: dict[str, Any], batch: dict[str, Any]) -> Tensor:
        host, assigner, scores = self._host, self._host.assigner, preds["scores"]
        second = getattr(assigner, "topk2", None)
        head = _head(
            num_classes=scores.shape[1],
            strides=self._strides,
            reg_max=host.reg_max,
            top_k=assigner.topk,
            top_k2=None if second == assigner.topk else second,
            alpha=assigner.alpha,
            beta=assigner.beta,
            lambda_box=self.hyp.box,
            lambda_class=self.hyp.cls,
            lambda_distance=self.hyp.dfl,
            class_weights=self._class_weights,
            widen_below=self._widen_below,
        )
        targets = torch.column_stack([batch[name] for name in _LABELS]).float()
        size = [side * self._strides[0] for side in preds["feats"][0].shape[2:]]
        terms, _ = loss_terms((preds["boxes"], scores), targets, head, image_size=size, reduction="sum")
        return torch.cat([terms[:1], terms[2:]])  # there is no objectness

    def _host_losses(self, preds: dict[str, Any], batch: dict[str, Any]) -> tuple[Tensor, Any]:
        given = preds if hasattr(self._host, "parse_output") else _as_levels(preds)
        with torch.autocast(preds["scores"].device.type, enabled=False):
            return self._host(given, batch)


def speed_up(criterion: Any) -> Any:
    """What to use in place of one of the host's criteria. Raises ``NotCovered`` if that is the host's."""
    from ultralytics.utils import loss as host

    if isinstance(criterion, DetectionLoss):
        return criterion
    # Exact types: the other tasks' criteria and users' own derive from these.
    if type(criterion) is host.v8DetectionLoss:
        ours = object.__new__(DetectionLoss)
        ours._adopt(criterion)
        return ours
    if type(criterion) in (getattr(host, "E2ELoss", None), getattr(host, "E2EDetectLoss", None)):
        both = copy.copy(criterion)  # with its schedule, which a resumed run has already advanced
        vars(both).update({name: speed_up(getattr(criterion, name)) for name in _BRANCHES})
        return both
    raise NotCovered(f"{type(criterion).__name__} is not the stock detection loss")


def _close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return ours.shape == theirs.shape and ours.allclose(theirs.to(ours), tolerance, 1e-7, equal_nan=True)


def _as_dict(preds: Any, reg_max: int) -> dict[str, Any]:
    """Before 8.4, the predictions are a list of ``[N, 4R + C, H, W]``."""
    if isinstance(preds, dict):
        return preds
    joined = torch.cat([level.flatten(2) for level in preds], 2)
    boxes, scores = joined.split([4 * reg_max, joined.shape[1] - 4 * reg_max], 1)
    return {"boxes": boxes, "scores": scores, "feats": preds}


def _as_levels(preds: dict[str, Any]) -> list[Tensor]:
    grids = [level.shape[2:] for level in preds["feats"]]
    levels = torch.cat([preds["boxes"], preds["scores"]], 1).split([grid.numel() for grid in grids], 2)
    return [level.unflatten(2, grid).contiguous() for level, grid in zip(levels, grids, strict=True)]
