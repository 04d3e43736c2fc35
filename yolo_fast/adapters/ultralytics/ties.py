"""Making Ultralytics' assigner break ties as the kernels do, so that the two losses can be compared."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolo_fast.adapters.patching import replaced_attribute


@contextlib.contextmanager
def our_ties(assigner: Any) -> Iterator[None]:
    """Within it, a top k takes the lower of two equal points, and none whose metric is 0.

    Ultralytics leaves both to ``torch.topk``. Such ties are common where YOLO26 picks the points whose masks
    it compares, since it adds 1e-9 to metrics that can be far smaller.
    """
    select = assigner.select_topk_candidates

    def select_positive(metrics: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return select(metrics, *args, **kwargs) * (metrics > 0)

    with replaced_attribute(assigner, "select_topk_candidates", select_positive), _StableTopK():
        yield


class _StableTopK(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run = _stable_topk if function in (torch.topk, Tensor.topk) else function
        return run(*args, **(kwargs or {}))


def _stable_topk(values: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """``torch.topk`` with ties to the lower index. A stable sort would take several times the memory."""
    last = values.topk(k, dim, largest).values.narrow(dim, k - 1, 1)
    ties = values == last
    wanted = k - (values > last if largest else values < last).sum(dim, keepdim=True)
    spare = ties & (ties.cumsum(dim, dtype=torch.int32) > wanted)
    return values.masked_fill(spare, -torch.inf if largest else torch.inf).topk(k, dim, largest, sorted)
