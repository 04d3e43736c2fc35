"""Noticing that a program has customised one of Ultralytics' criteria, whenever it does so.

People swap the assigner, patch ``bbox_iou``, register hooks and edit tensors, often in a callback and in the
middle of a run. So everything that the stock loss depends on is listed, and looked at before every batch.
"""

import inspect
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from yolo_fast import torch_internals

# Attributes that do not bear on the result, or that Ultralytics itself sets on every call.
_SCRATCH = frozenset({"training", "bs", "n_max_boxes", "anc_strides", "_oom_warned"})
_STOCK_PACKAGES = ("ultralytics", "torch", "builtins")


class Snapshot:
    """The objects that ``criterion`` depends on: its attributes and its parts', their classes' methods, and
    the globals that those use. Attributes named in ``ignored`` are left out."""

    def __init__(self, criterion: Any, ignored: Collection[str]) -> None:
        self._ignored = _SCRATCH.union(ignored)
        parts = [value for name, value in vars(criterion).items() if name not in self._ignored]
        self._parts = [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]
        classes = {cls: None for owner in (criterion, *self._parts) for cls in type(owner).__mro__}
        stock = [cls for cls in classes if cls.__module__.startswith("ultralytics.")]

        self._namespaces: list[Mapping[Any, Any]] = [vars(owner) for owner in (criterion, *self._parts)]
        # A module keeps its hooks, buffers and children in dicts.
        self._namespaces += [value for value in self._attributes() if isinstance(value, dict)]
        self._namespaces += map(vars, stock)
        self._globals = [entry for cls in stock for entry in _globals_used(cls)]
        self._values = self._read()
        self._tensors = [x for x in self._values if isinstance(x, Tensor) and not x.is_inference()]
        self._versions = self._read_versions()

    def has_changed(self) -> bool:
        values = self._read()
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return not same or self._read_versions() != self._versions

    def custom_code(self) -> str | None:
        """The name of a function or class among them that is neither Ultralytics' nor torch's, if any."""
        for value in filter(callable, self._values):
            if (getattr(value, "__module__", None) or "builtins").partition(".")[0] not in _STOCK_PACKAGES:
                return getattr(value, "__name__", type(value).__name__)
        return None

    def _attributes(self) -> list[Any]:
        ignored = self._ignored
        return [value for space in self._namespaces for name, value in space.items() if name not in ignored]

    def _read(self) -> list[Any]:
        return [*self._attributes(), *map(type, self._parts), *(space[name] for space, name in self._globals)]

    def _read_versions(self) -> list[Any]:
        return [torch_internals.version(tensor) for tensor in self._tensors]


def _globals_used(cls: type) -> Iterator[tuple[dict[str, Any], str]]:
    for name, method in vars(cls).items():
        function = inspect.unwrap(method) if callable(method) else None
        if name != "__init__" and inspect.isfunction(function):
            space = function.__globals__
            yield from ((space, used) for used in function.__code__.co_names if used in space)
