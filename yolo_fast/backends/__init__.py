"""Which backend runs an op.

A call is described by ``op``, its name in ``yolo_fast.ops``; ``spec``, its head's ``.spec`` if it has a head;
and ``options``, the names of any choices that take another kernel, such as an overlap rule.
"""

import functools
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from yolo_fast import heads
from yolo_fast.backends import native
from yolo_fast.backends.base import Job, Kernels, Unavailable
from yolo_fast.backends.triton import TritonKernels

__all__ = ["NAMES", "Job", "Kernels", "Unavailable", "find", "kernels", "load", "runs_reference", "supports"]

_CLASSES: dict[str, type[Kernels]] = {
    "cpu": native.CpuKernels,
    "cuda": native.CudaKernels,
    "triton": TritonKernels,
}
NAMES = (*_CLASSES, "reference")

# What is tried on each type of device when no backend is named, in order.
DEFAULTS = {"cpu": ["cpu"], "cuda": ["triton"] if torch.version.hip else ["cuda", "triton"]}

_MAX_CHOSEN = 1024  # a program may make a new head at every step
_chosen: dict[tuple[Any, ...], Kernels | None] = {}  # None is the reference

# The CPU's direct calls, for each ``backend=`` that has chosen its kernels before. An NMS op tries them
# first, unless Dynamo traces it, and goes its usual way if they give None.
direct: dict[str | None, ModuleType | None] = {}


class _Choice(NamedTuple):
    kernels: Kernels | None = None  # None is the reference
    causes: str = ""  # why the backends before it cannot run
    confirmed: bool = True  # False until it has been compared with the CPU


def runs_reference(
    backend: str | None,
    device: torch.device,
    double: bool,
    op: str,
    spec: str | None = None,
    options: tuple[str, ...] = (),
) -> bool:
    """Whether a public function calls the reference, not its torch op. ``double``: the input is float64."""
    if is_dynamo_compiling():
        import yolo_fast.backends.traced as traced

        return traced.runs_reference(backend, device, double, op, spec, options)
    if double and backend is None:
        return True
    chosen = _chosen.get((backend, device, op, spec, options), ...)
    if chosen is ...:
        chosen = _choose(backend, device, op, spec, options)
    if double and chosen is not None:
        raise TypeError(f"backend={backend!r} has no float64 kernels: leave backend out to run the reference")
    return chosen is None


def kernels(
    backend: str | None, device: torch.device, op: str, spec: str | None = None, options: tuple[str, ...] = ()
) -> Kernels:
    """The kernels that a torch op runs."""
    chosen = _chosen.get((backend, device, op, spec, options)) or _choose(backend, device, op, spec, options)
    if chosen is None:
        raise Unavailable("torch.ops.yolo_fast runs kernels only: call yolo_fast.ops for the reference")
    return chosen


def supports(backend: str, op: str, spec: str | None = None, options: tuple[str, ...] = ()) -> bool:
    """Whether this backend has a kernel for the call, on a machine where it runs at all."""
    job = _job(op, spec, options)
    return backend == "reference" or (job is not None and _CLASSES[backend].supports(job))


def find(
    device: torch.device, op: str, spec: str | None = None, options: tuple[str, ...] = ()
) -> Kernels | str:
    """The kernels that run the call by default, or else why none can. It does not warn."""
    choice = _first(None, device, _job(op, spec, options))
    return choice.kernels or choice.causes


def load(name: str, device: torch.device) -> Kernels:
    """The kernel backend of this name for tensors on ``device``. Raises ``Unavailable`` with the cause."""
    if name == "triton":
        return TritonKernels(device)
    if device.type != name:
        raise Unavailable(f"the {name} backend needs tensors on a {name} device, and these are on {device}")
    if name == "cpu":
        return native.CpuKernels(native.load(native.instruction_sets()[-1]))
    if torch.version.hip:
        raise Unavailable("the CUDA module does not run on ROCm")
    return native.CudaKernels(native.load("cuda"), device)


def _job(op: str, spec: str | None, options: tuple[str, ...]) -> Job | None:
    """None for a head with rules from outside the package, which only the reference can run."""
    if spec is None:
        return Job(op, None, options)
    head = heads.from_spec(spec)
    return Job(op, head, options) if head.kind in heads.BUILT_IN else None


def _choose(
    backend: str | None, device: torch.device, op: str, spec: str | None, options: tuple[str, ...]
) -> Kernels | None:
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, NAMES))}, got {backend!r}")
    job = _job(op, spec, options)
    found, causes, confirmed = _Choice() if backend == "reference" else _first(backend, device, job)
    if backend and causes:
        raise Unavailable(f"backend={backend!r} cannot run: {causes}")
    if causes and job:
        runs = f"its {found.name} backend" if found else "its slower reference"
        _warn_once(f"yolo_fast runs {runs} on {device}: {causes}")
    if not confirmed:
        _warn_once(
            f"yolo_fast is captured in a CUDA graph before it could check its kernels on {device}: "
            "call each op once before the capture"
        )
        return found
    if len(_chosen) >= _MAX_CHOSEN:
        _chosen.clear()
    _chosen[backend, device, op, spec, options] = found
    if type(found) is native.CpuKernels and backend not in direct:
        direct[backend] = found.direct_calls()
    return found


def _first(backend: str | None, device: torch.device, job: Job | None) -> _Choice:
    """The named backend, or else the first default that can run ``job``."""
    if job is None:
        return _Choice(causes="a head from outside yolo_fast has no kernels")
    causes: list[str] = []
    for name in [backend] if backend else DEFAULTS.get(device.type, []):
        try:
            if not _CLASSES[name].supports(job):
                raise Unavailable(f"the {name} backend has no kernel for {job}")
            found = load(name, device)
            if backend or name == "cpu":
                return _Choice(found)
            from yolo_fast.backends import first_use  # it imports the ops, which import this package

            return _Choice(found, "; ".join(causes), first_use.confirm(name, device, job))
        except Unavailable as error:
            causes.append(str(error))
    return _Choice(causes="; ".join(causes) or "it has no kernels there")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
