"""Calls into the Triton kernels, which are imported on first use."""

import importlib
from typing import Any

import torch

from yolo_fast.backends.base import Kernels, Unavailable


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        try:
            import triton
        except ImportError as error:
            raise Unavailable(f"Triton does not import: {error}") from error
        if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
            raise Unavailable(
                f"Triton needs tensors on a GPU (or TRITON_INTERPRET=1), and these are on {device}"
            )
        self.launchers = importlib.import_module("yolo_fast.kernels")
        self.index = device.index if device.type == "cuda" else -1

    def run(self, kernel: str, *arguments: Any) -> Any:
        launcher = getattr(self.launchers, kernel)
        if self.index < 0:
            return launcher(*arguments)
        with torch.cuda.device(self.index):
            return launcher(*arguments)
