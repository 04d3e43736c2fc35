"""Running our loss in place of a stock criterion's, for as long as the two are known to agree."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.ultralytics.changes import Snapshot
from yolo_fast.adapters.ultralytics.report import NotCovered, Report
from yolo_fast.adapters.ultralytics.tasks import TASKS
from yolo_fast.adapters.ultralytics.tasks.detect import Batch
from yolo_fast.adapters.ultralytics.ties import our_ties

ATTRIBUTE = "_checked_loss"  # under which a criterion holds its CheckedLoss


class CheckedLoss:
    """Computes the ``loss`` method of one criterion of the class ``stock``.

    It compares the two on a made-up batch, gradients included, and then on the first real batch that has
    boxes. It does so again whenever the criterion has changed. After a difference it runs the stock loss.
    """

    def __init__(self, stock: Any, report: Report) -> None:
        self.stock, self.report, self.covered = stock, report, True
        self._snapshot: Snapshot | None = None

    def __call__(self, criterion: Any, preds: Batch, batch: Batch) -> tuple[Tensor, Any]:
        if self.covered:
            try:
                return self._our_loss(criterion, preds, batch)
            except NotCovered as reason:
                self.covered = False
                self.report.record("loss", str(reason))
        return self.stock.loss(criterion, preds, batch)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedLoss":
        return CheckedLoss(self.stock, self.report)

    def _our_loss(self, criterion: Any, preds: Batch, batch: Batch) -> tuple[Tensor, Any]:
        with _errors_mean_not_covered():
            if self._snapshot is None or self._snapshot.has_changed():
                self._examine(criterion)
            head = self._task.head(criterion, preds)
        losses = self._task.losses(criterion, head, preds, batch)
        if not self._compared and len(batch["cls"]):
            self._compare_on_real_batch(criterion, head, preds, batch)
        means = losses.detach() / len(preds["scores"])
        return losses, means if self._names is None else dict(zip(self._names, means.unbind(), strict=True))

    def _examine(self, criterion: Any) -> None:
        task = TASKS[self.stock.__name__]
        ignored = (ATTRIBUTE, *task.SETTINGS)
        self._snapshot, self._compared = Snapshot(criterion, ignored), False
        if name := self._snapshot.custom_code():
            raise NotCovered(f"it has a custom {name}")
        self._task = task(criterion)
        # An edited Ultralytics may keep running averages, which a made-up batch must not move.
        twin = copy.deepcopy(criterion)
        before = Snapshot(twin, ignored)
        self._compare_on_probe(twin)
        if before.has_changed():
            raise NotCovered("it keeps state from batch to batch")
        self.report.record("loss")

    @torch.enable_grad()
    def _compare_on_probe(self, criterion: Any) -> None:
        task = self._task
        preds, batch = task.probe(criterion, torch.Generator().manual_seed(0))
        for op in task.OPS:
            if reason := missing_kernel(preds["scores"].device, op, task.head(criterion, preds).spec):
                raise NotCovered(reason)
        can_train = not torch.is_inference_mode_enabled()
        leaves: list[Tensor] = []
        _map_outputs(lambda output: leaves.append(output.requires_grad_(can_train)), preds)
        expected, means = self._expected(criterion, preds, batch)
        self._names = tuple(means) if isinstance(means, dict) else None
        reported = torch.stack(list(means.values())) if isinstance(means, dict) else means
        for rule in (None, task.strides[0]):  # early 8.4 releases widen only the boxes under the first stride
            task.widen_below = rule
            losses = task.losses(criterion, task.head(criterion, preds), preds, batch)
            if _close(losses, expected, 1e-4) and _close(losses / len(preds["scores"]), reported, 1e-4):
                break
        else:
            raise NotCovered(f"on a test batch it gives {expected.tolist()}, which no known rule does")
        if can_train:
            gradients = (torch.autograd.grad(x.sum(), leaves) for x in (losses, expected))
            if not all(
                (a - b).norm() <= task.GRADIENT_TOLERANCE * b.norm() for a, b in zip(*gradients, strict=True)
            ):
                raise NotCovered("on a test batch it has another gradient")

    @torch.no_grad()
    def _compare_on_real_batch(self, criterion: Any, head: Any, preds: Batch, batch: Batch) -> None:
        # An untrained network gives the same output everywhere. Noise breaks those ties, and keeps the
        # rounding errors of torch's float32 cross-entropy, up to 3% on a low logit, from all adding up.
        generator = torch.Generator().manual_seed(0)
        preds = _map_outputs(lambda x: _with_noise(x, generator), preds)
        expected, _ = self._expected(criterion, preds, batch)
        if not expected.isfinite().all():  # a step that overflowed tells nothing
            return
        losses = self._task.losses(criterion, head, preds, batch)
        if not _close(losses, expected, 1e-3):
            raise NotCovered(f"on the first batch it gives {expected.tolist()}, and ours {losses.tolist()}")
        self._compared = True

    def _expected(self, criterion: Any, preds: Batch, batch: Batch) -> tuple[Tensor, Any]:
        """The stock loss in float32, with ties broken as ours are."""
        with our_ties(criterion.assigner), torch.autocast(preds["scores"].device.type, enabled=False):
            return self.stock.loss(criterion, preds, batch)


@contextlib.contextmanager
def _errors_mean_not_covered() -> Iterator[None]:
    """Another release may lack an attribute that we read, and a head refuses settings out of its range."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise NotCovered(f"it could not be compared with ours ({error!r:.200})") from error


def _map_outputs(function: Callable[[Tensor], Any], preds: Batch) -> Batch:
    """Apply ``function`` to each tensor of ``preds`` but ``feats``, of which only the shapes count."""

    def apply(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(apply, value))
        return function(value) if isinstance(value, Tensor) else value

    return {name: value if name == "feats" else apply(value) for name, value in preds.items()}


def _with_noise(output: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.empty(output.shape[1:], device="cpu").uniform_(-0.1, 0.1, generator=generator)
    return output.float() + noise.to(output.device)


def _close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return ours.shape == theirs.shape and ours.allclose(theirs.to(ours), tolerance, 1e-7)
