"""Registration of ``torch.ops.yolo_fast``, and the checks that its ops share."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.torch_internals import may_be_profiled

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)

LIBRARY = torch.library.Library("yolo_fast", "DEF")


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an op for all devices, and give its overload. A call costs half of ``custom_op``'s."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"yolo_fast::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.yolo_fast, name).default


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """Shows plain PyTorch code in a profile as ``yolo_fast::<name>``, as the dispatcher shows an op."""
    if torch.compiler.is_compiling() or not may_be_profiled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"yolo_fast::{name}")


def check_tensors(
    name: str, tensors: Iterable[Tensor], device: torch.device, types: Sequence[torch.dtype] = KERNEL_TYPES
) -> None:
    """The native code sees only addresses, so every tensor passes through here first."""
    for tensor in tensors:
        if tensor.dtype not in types:
            raise TypeError(f"{name} must be {' or '.join(map(str, types))}, got {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device}, like the other tensors, got {tensor.device}")


def define_without_gradient(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """``define`` for an op whose results never require a gradient."""
    op = define(schema, implementation, fake)
    LIBRARY.impl(schema.partition("(")[0], torch.library.fallthrough_kernel, "Autograd")
    return op
