"""Which backend runs an op."""

import functools
import warnings

import torch

from yolo_fast.backends import native
from yolo_fast.backends.base import Kernels, Unavailable
from yolo_fast.backends.triton import TritonKernels

__all__ = ["NAMES", "Kernels", "Unavailable", "find", "kernels", "load", "runs_reference"]

NAMES = ("cpu", "cuda", "triton", "reference")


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


@functools.cache
def _choose(backend: str | None, device: torch.device, in_triton: bool) -> Kernels | None:
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, NAMES))}, got {backend!r}")
    if backend == "reference":
        return None
    found = find(device, in_triton, backend)
    if not isinstance(found, str):
        return found
    if backend:
        raise Unavailable(f"backend={backend!r} cannot run: {found}")
    _warn_once(f"yolo_fast runs its slower reference on {device}: {found}")
    return None


def find(device: torch.device, in_triton: bool = True, backend: str | None = None) -> Kernels | str:
    """The first kernels that can run on ``device``, or else why none can."""
    causes = []
    for name in [backend] if backend else {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}.get(device.type, []):
        try:
            if name == "triton" and not in_triton:
                raise Unavailable("this head has no Triton kernel")
            return load(name, device)
        except Unavailable as error:
            causes.append(str(error))
    return "; ".join(causes) or "it has no kernels there"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def runs_reference(backend: str | None, device: torch.device, double: bool, in_triton: bool = True) -> bool:
    """Whether a public function should call the reference rather than its torch op.

    ``double`` says that the arithmetic is float64, and ``in_triton`` that Triton has a kernel for the job.
    """
    if double and backend is None:
        return True
    chosen = _choose(backend, device, in_triton)
    if double and chosen is not None:
        raise TypeError(f"backend={backend!r} has no float64 kernels: leave backend out to run the reference")
    return chosen is None


# What torch.compiler.assume_constant_result does, without the second that importing the compiler takes.
runs_reference._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kernels(backend: str | None, device: torch.device, in_triton: bool = True) -> Kernels:
    """The kernels that a torch op runs."""
    chosen = _choose(backend, device, in_triton)
    if chosen is None:
        raise Unavailable("torch.ops.yolo_fast runs kernels only: call yolo_fast.ops for the reference")
    return chosen
