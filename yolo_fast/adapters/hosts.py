"""Reaching into a host's objects: one instance at a time, and reversibly."""

import copy
import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from yolo_fast import backends

log = logging.getLogger("yolo_fast")

# Takes the host's own function, and then that function's arguments.
Replacement = Callable[..., Any]


def unwrap(model: Any) -> Any:
    """The model inside ``DistributedDataParallel``, ``DataParallel`` and ``torch.compile``."""
    for name in ("_orig_mod", "module"):
        if hasattr(model, name):
            return unwrap(getattr(model, name))
    return model


@functools.cache
def missing_kernel(device: torch.device, op: str, spec: str | None = None) -> str | None:
    """Why only our reference could run on ``device``, if so. A host's own code is the better fallback."""
    found = backends.find(device, op, spec)
    return f"no kernel runs on {device} ({found})" if isinstance(found, str) else None


class Switch:
    """A function that a host looks up on its module at each call, which a thread can replace for a while.

    The module is rebound only during ``run``, and even then other threads get the host's function.
    """

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self._replacement: ContextVar[Replacement | None] = ContextVar(name, default=None)
        self._lock = threading.Lock()
        self._running = 0

    def run(self, replacement: Replacement, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = sys.modules.get(self.module) or importlib.import_module(self.module)
        with self._lock:
            if not self._running:
                self._original = getattr(module, self.name)
                setattr(module, self.name, self._dispatch)
            self._running += 1
        token = self._replacement.set(replacement)
        try:
            return call(*args, **kwargs)
        finally:
            self._replacement.reset(token)
            with self._lock:
                self._running -= 1
                if not self._running:
                    setattr(module, self.name, self._original)

    def _dispatch(self, *args: Any, **kwargs: Any) -> Any:
        replacement = self._replacement.get()
        if replacement is None:
            return self._original(*args, **kwargs)
        return replacement(self._original, *args, **kwargs)


class Diverted:
    """Stands in for one object's method, and runs it with a ``Switch`` thrown."""

    def __init__(self, method: Callable[..., Any], switch: Switch, replacement: Replacement) -> None:
        self.method, self.switch, self.replacement = method, switch, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler cannot follow a rebinding, and in torch 2.11 it takes itself for an export.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # the graph must run without yolo_fast
            return self.method(*args, **kwargs)
        return self.switch.run(self.replacement, self.method, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Diverted":
        return Diverted(copy.deepcopy(self.method, memo), self.switch, self.replacement)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter((self.method,)),)  # a pickle holds the host's method, and opens without yolo_fast


def divert(owner: Any, name: str, switch: Switch, replacement: Replacement) -> None:
    """Make this method of ``owner`` call ``replacement`` where it would call the function of ``switch``."""
    method = getattr(owner, name)
    if not isinstance(method, Diverted):
        setattr(owner, name, Diverted(method, switch, replacement))


def undivert(owner: Any, name: str) -> None:
    diverted = getattr(owner, name, None)
    if isinstance(diverted, Diverted):
        delattr(owner, name)
        if getattr(owner, name, None) != diverted.method:  # it was the instance's own
            setattr(owner, name, diverted.method)
