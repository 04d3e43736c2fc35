"""Every private name of torch that the package uses.

Each saves microseconds that matter to a small call. If a torch release drops one, the public way takes over.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def _find(path: str) -> Any:
    """``torch.<path>``, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_profiler = torch.autograd.profiler
_sees_profiler = hasattr(_profiler, "_is_profiler_enabled")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_has_function_mode = _find("_C._is_torch_function_mode_enabled")
_has_transforms = _find("_C._are_functorch_transforms_active")
_is_tracing = _find("_C._is_tracing")
_sees_interception = all((_sees_profiler, _dispatch_modes, _has_function_mode, _has_transforms, _is_tracing))


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether nothing traces, profiles or intercepts a call on these tensors.

    The dispatcher would then only pass the call on, so an op calls its implementation directly, which saves
    more time than a small kernel takes. The public way is to always call the registered op.
    """
    if (
        torch.compiler.is_compiling()
        or not _sees_interception
        or _profiler._is_profiler_enabled
        or _dispatch_modes()
        or _has_function_mode()
        or _has_transforms()
        or _is_tracing()
    ):
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator costs more than these tests)
        if type(tensor) is not Tensor or tensor.is_neg():
            return False
    return True


def interception_tests() -> tuple[Any, ...] | None:
    """What native code needs to make the tests of ``is_plain`` (csrc/bindings/direct.h), if torch has it."""
    tests = _dispatch_modes, _has_function_mode, _has_transforms, _is_tracing
    return (tests, _profiler, "_is_profiler_enabled", Tensor.is_neg) if _sees_interception else None


_forward_ad = torch.autograd.forward_ad
_transform_stack = _find("_C._functorch.get_interpreter_stack")


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent. The public way is to try to make a dual tensor."""
    if hasattr(_forward_ad, "_current_level"):
        return _forward_ad._current_level >= 0
    try:
        _forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    except RuntimeError:
        return False
    return True


def is_transformed() -> bool:
    """Whether ``torch.func`` differentiates or maps this call, or forward-mode differentiation is on."""
    if torch.compiler.is_compiling():
        return False
    if _has_transforms and _transform_stack and _has_transforms():
        return any(layer.key().name != "Functionalize" for layer in _transform_stack())
    return in_forward_mode()


def may_be_profiled() -> bool:
    """False only if no profiler runs."""
    return not _sees_profiler or _profiler._is_profiler_enabled


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its support for functorch, for calls that ``is_plain`` has passed."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


current_device: Callable[[], int] = _find("_C._cuda_getDevice") or torch.cuda.current_device

# The cudaStream_t of a device's current stream. The public way builds a Stream object.
current_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)


def version(tensor: Tensor) -> Any:
    """A value that changes when ``tensor`` is edited in place. The public way waits for a GPU."""
    return tensor._version if hasattr(tensor, "_version") else tensor.tolist()


PackedConv = Callable[[Tensor], Tensor]


def can_pack_conv() -> bool:
    """Whether ``pack_conv`` works. The public way is to call the ``nn.Conv2d``, at up to thrice the time."""
    names = ("_reorder_convolution_weight", "_convolution_pointwise")
    return torch.backends.mkldnn.is_available() and all(_find(f"ops.mkldnn.{name}") for name in names)


def pack_conv(conv: torch.nn.Conv2d, slope: float | None, shape: torch.Size) -> PackedConv:
    """A float32 CPU convolution and a leaky ReLU of this slope, with weights laid out for this input."""
    window = conv.padding, conv.stride, conv.dilation, conv.groups
    weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *window, shape)
    rest = (weight, conv.bias, *window, *(("none", []) if slope is None else ("leaky_relu", [slope])), None)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return lambda x: convolve(x, *rest)
