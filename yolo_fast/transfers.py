"""How values on the CPU reach a GPU: without a wait, and safely beside CUDA graphs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

# A CUDA graph copies from the same pinned address at every replay, so what one has read is never freed.
_captured: set[Tensor] = set()


def to_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """An argument that changes from call to call. It is staged in pinned memory of its own."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or torch.compiler.is_compiling():
        return tensor.to(device, non_blocking=tensor.is_cpu)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name} must be on {device} while a CUDA graph is captured, got {tensor.device}: "
            "every replay would use this first call's values"
        )
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """``torch.tensor(values)``, which neither waits for a GPU nor keeps a CUDA graph from capturing it."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    pinned = _pinned(tuple(values), dtype)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(pinned)
    return pinned.to(device, non_blocking=True)


@functools.lru_cache(maxsize=1024)
def _pinned(values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True)


class PinnedTable:
    """A constant that the CUDA module copies from its address, at every call."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.values, self._device = values.pin_memory(), device
        self._streams: set[int] = set()

    def hold(self) -> None:
        """Keep the memory from being reused before the current stream, or a graph, is done with it."""
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream().cuda_stream
            if torch.cuda.is_current_stream_capturing():
                _captured.add(self.values)
            elif stream not in self._streams:
                # Before torch reuses a freed pinned block, it waits for the streams that it saw read it.
                self.values.view(-1)[:1].to(self._device, non_blocking=True)
                self._streams.add(stream)
