"""Calls into the Triton kernels, which are imported on first use."""

import importlib
import threading
from typing import Any

import torch

from yolo_fast.backends.base import Job, Kernels, Unavailable
from yolo_fast.torch_internals import current_device

MIN_VERSION = (3, 6)

# Each op that Triton has, with its heads. detect decodes in PyTorch, and then calls multiclass_nms.
_DARKNET = ("YOLOv1", "YOLOv2", "YOLOv3")
_HEADS_OF_OP = {
    "yolo_loss": _DARKNET,
    "encode_targets": _DARKNET,
    "detect": (*_DARKNET, "YOLOv5", "YOLOv8", "YOLOv8Seg", "YOLOv8Pose", "YOLOX"),
    "multiclass_nms": (),
    "nms": (),
    "batched_nms": (),
}
_OPTIONS = {"iou"}

_knobs_lock = threading.Lock()  # Triton's settings belong to the whole process


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        try:
            import triton
        except ImportError as error:
            raise Unavailable(f"Triton does not import: {error}") from error
        if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_VERSION:
            raise Unavailable(
                f"Triton is {triton.__version__}, and the kernels need {'.'.join(map(str, MIN_VERSION))}"
            )
        if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
            raise Unavailable(
                f"Triton needs tensors on a GPU (or TRITON_INTERPRET=1), and these are on {device}"
            )
        self.launchers = importlib.import_module("yolo_fast.kernels")
        self.index = device.index if device.type == "cuda" else -1
        self.amd_knobs = triton.knobs.amd if torch.version.hip else None

    @staticmethod
    def supports(job: Job) -> bool:
        if job.op not in _HEADS_OF_OP or job.extensions or not _OPTIONS.issuperset(job.options):
            return False
        if job.head is None:
            return True
        needs_table = job.op != "detect" and job.head.kernel_table() is not None  # YOLO9000's tree
        return job.head.kind in _HEADS_OF_OP[job.op] and not needs_table

    def run(self, kernel: str, *arguments: Any) -> Any:
        if self.index < 0 or current_device() == self.index:
            return self._launch(kernel, arguments)
        with torch.cuda.device(self.index):
            return self._launch(kernel, arguments)

    def _launch(self, kernel: str, arguments: tuple[Any, ...]) -> Any:
        launcher = getattr(self.launchers, kernel)
        if self.amd_knobs is None:
            return launcher(*arguments)
        # As a buffer atomic, tl.atomic_xchg does not compile for gfx942, gfx950 or gfx1201. The scope puts
        # the setting back for other people's kernels.
        with _knobs_lock, self.amd_knobs.scope():
            self.amd_knobs.use_buffer_atomics = False
            return launcher(*arguments)
