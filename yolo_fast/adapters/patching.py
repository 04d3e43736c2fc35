"""Patching another library's objects: one instance at a time, and reversibly."""

import contextlib
import copy
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

# Takes the library's own function, and then that function's arguments.
Replacement = Callable[..., Any]
# Gives a context in which some of the library's code is replaced.
Patch = Callable[[], AbstractContextManager[Any]]


def unwrap(model: Any) -> Any:
    """The model inside ``DistributedDataParallel``, ``DataParallel`` and ``torch.compile``."""
    for name in ("_orig_mod", "module"):
        if hasattr(model, name):
            return unwrap(getattr(model, name))
    return model


class ModuleFunction:
    """A function that a library looks up on its module at each call, which a thread can replace for a while.

    The module is rebound only inside ``replaced_by``, and even then other threads get the library's function.
    """

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self._replacement: ContextVar[Replacement | None] = ContextVar(name, default=None)
        self._lock = threading.Lock()
        self._users = 0

    def replaced_by(self, replacement: Replacement) -> Patch:
        return functools.partial(self._replace, replacement)

    @contextlib.contextmanager
    def _replace(self, replacement: Replacement) -> Iterator[None]:
        module = sys.modules.get(self.module) or importlib.import_module(self.module)
        with self._lock:
            if not self._users:
                self._original = getattr(module, self.name)
                setattr(module, self.name, self._dispatch)
            self._users += 1
        token = self._replacement.set(replacement)
        try:
            yield
        finally:
            self._replacement.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    setattr(module, self.name, self._original)

    def _dispatch(self, *args: Any, **kwargs: Any) -> Any:
        replacement = self._replacement.get()
        if replacement is None:
            return self._original(*args, **kwargs)
        return replacement(self._original, *args, **kwargs)


@contextlib.contextmanager
def replaced_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give this one object another attribute for a while. A value that someone sets meanwhile stays."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value:
            del own[name]
            own.update(before)


class PatchedMethod:
    """Stands in for one object's method, and runs it inside ``patches``. An empty list makes it inert."""

    def __init__(self, method: Callable[..., Any], patches: list[Patch]) -> None:
        self.method, self.patches = method, patches

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler cannot follow a rebinding, and in torch 2.11 it takes itself for an export.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # the graph must run without yolo_fast
            return self.method(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patch())
            return self.method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PatchedMethod":
        return PatchedMethod(copy.deepcopy(self.method, memo), self.patches)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter((self.method,)),)  # a pickle holds the plain method, and opens without yolo_fast


def patch_method(owner: Any, name: str, patches: list[Patch]) -> None:
    """Make this method of ``owner`` run inside ``patches``, unless it is patched already."""
    method = getattr(owner, name)
    if not isinstance(method, PatchedMethod):
        setattr(owner, name, PatchedMethod(method, patches))


def unpatch_methods(owner: Any) -> None:
    """Undo every ``patch_method`` on ``owner``, also where it has saved the method under another name."""
    for name, patched in list(vars(owner).items()):
        if isinstance(patched, PatchedMethod):
            delattr(owner, name)
            if getattr(owner, name, None) != patched.method:  # it was the instance's own
                setattr(owner, name, patched.method)
