"""Running a network in the fastest runtime that is installed: OpenVINO, onnxruntime or torch."""

import functools
import importlib.util
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolo_fast import ops
from yolo_fast.backends import native
from yolo_fast.detections import Detections
from yolo_fast.extras import require
from yolo_fast.geometry import as_tensors
from yolo_fast.inference.folding import fold_batch_norm, tune_for_cpu
from yolo_fast.models import Network

RUNTIMES = ("openvino", "onnxruntime", "torch")  # on a CPU, the fastest first
PRECISIONS = ("float32", "bfloat16", "float16")

Forward = Callable[[Tensor], list[Tensor]]  # from uint8 images [N, 3, H, W] to the tensors of ``pred``
Session = Callable[[np.ndarray], Sequence[np.ndarray]]  # the same for one image, as uint8 [1, H, W, 3]

_CONVERTING = threading.Lock()  # torch's exporter has global state


def as_input(images: Tensor, device: torch.device) -> Tensor:
    """uint8 images as a network takes them."""
    return images.to(device, non_blocking=True).float().div_(255)


class Runtime:
    """Runs ``network`` with the weights that it has at the first call, which converts it.

    ``name`` is one of ``RUNTIMES``, or ``"auto"`` for the fastest that can run it. A runtime that is asked
    for by name never falls back.
    """

    def __init__(self, network: Network, name: str = "auto", precision: str = "float32") -> None:
        if name not in ("auto", *RUNTIMES):
            raise ValueError(f"runtime must be one of auto, {', '.join(RUNTIMES)}, got {name!r}")
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
        self.network, self.precision, self._asked = network, precision, name
        self._forwards: dict[tuple[torch.device, torch.Size], Forward] = {}
        if name not in ("auto", "torch"):
            if obstacle := self._obstacle(name):
                raise ValueError(f"{name} {obstacle}")
            require("onnx", f"running in {name}", "deploy")
            import_runtime(name)

    @property
    def name(self) -> str:
        """The runtime that runs the network."""
        if self._asked != "auto":
            return self._asked
        usable = (name for name in RUNTIMES[:-1] if not self._obstacle(name) and _is_installed("onnx", name))
        return next(usable, "torch")

    def detect(self, images: Tensor, **options: Any) -> Detections:
        """``ops.detect`` of the network's output."""
        pred, head = self(images), self.network.head
        assert head is not None
        before = native.ONE_THREAD.set(len(images) == 1)
        try:
            return ops.detect(pred, head, **options)
        finally:
            native.ONE_THREAD.reset(before)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """The tensors of ``pred`` for uint8 ``[N, 3, H, W]``. The thread's next call may overwrite them."""
        key = next(self.network.parameters()).device, images.shape[2:]
        if key not in self._forwards:
            with _CONVERTING:
                self._forwards[key] = self._forwards.get(key) or self._convert(*key)
        return self._forwards[key](images)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_forwards": {}}

    def _obstacle(self, name: str) -> str | None:
        if (device := next(self.network.parameters()).device).type != "cpu":
            return f"runs on the CPU only, not on {device}: pass --device cpu"
        if name == "onnxruntime" and self.precision != "float32":
            return f"runs in float32 only, not in {self.precision}"
        return None

    def _convert(self, device: torch.device, size: torch.Size) -> Forward:
        name = self.name
        if name != "torch":
            try:
                graph = to_onnx(self.network, size)
                return _image_by_image(_SESSIONS[name](graph, self.precision))
            except Exception as error:  # each library raises kinds of its own
                if self._asked != "auto":
                    raise ValueError(
                        f"{name} cannot run this network ({error}): pass --runtime torch"
                    ) from error
                warnings.warn(f"{name} cannot run this network, so torch does: {error!s:.300}", stacklevel=2)
                self._asked = "torch"
        return _in_torch(self.network, device, getattr(torch, self.precision))


def import_runtime(name: str) -> ModuleType:
    """Import onnxruntime or OpenVINO, with its telemetry off."""
    job = f"running in {name}"
    if name == "onnxruntime":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        library = require(name, job, "deploy")
        library.disable_telemetry_events()
        return library
    if "openvino_telemetry" in sys.modules:  # the program has imported it itself
        return require(name, job, "deploy")
    # OpenVINO reports its own import, unless it fails to import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require(name, job, "deploy")
    finally:
        del sys.modules["openvino_telemetry"]


@functools.cache
def openvino_core() -> Any:
    """The process's one ``openvino.Core``.

    On Linux each Core installs a signal stack, and puts the previous one back when it is freed. Two that are
    freed out of order leave a stack that is gone, and the next signal, such as Ctrl-C, kills the process.
    """
    return import_runtime("openvino").Core()


def to_onnx(network: Network, size: Sequence[int]) -> bytes:
    """The network alone, for one uint8 image ``[1, H, W, 3]``. Scaling it there saves a pass."""
    graph, image = io.BytesIO(), torch.zeros(1, *size, 3, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        # The tracing exporter takes a tenth of the time of the default one, and a first frame waits for it.
        torch.onnx.export(_FromPixels(network).eval(), (image,), graph, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
    return graph.getvalue()


class _FromPixels(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> list[Tensor]:
        return as_tensors(self.network((image.float() * (1 / 255)).permute(0, 3, 1, 2)))


def _is_installed(*modules: str) -> bool:
    return all(sys.modules.get(name) or importlib.util.find_spec(name) for name in modules)


def _in_torch(network: Network, device: torch.device, dtype: torch.dtype) -> Forward:
    folded = fold_batch_norm(network)
    if device.type == "cpu" and dtype == torch.float32:
        tune_for_cpu(folded)

    def forward(images: Tensor) -> list[Tensor]:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return as_tensors(folded(as_input(images, device)))

    return forward


def _image_by_image(session: Session) -> Forward:
    """A graph of fixed shapes is the fastest, and on a CPU a batch gains little."""

    def forward(images: Tensor) -> list[Tensor]:
        pixels = np.ascontiguousarray(images.numpy().transpose(0, 2, 3, 1))
        if len(pixels) == 1:
            return [torch.from_numpy(output) for output in session(pixels)]
        outputs = [[output.copy() for output in session(image[None])] for image in pixels]
        return [torch.from_numpy(np.concatenate(level)) for level in zip(*outputs, strict=True)]

    return forward


def _in_onnxruntime(graph: bytes, precision: str) -> Session:
    library = import_runtime("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # between frames, others need the cores
    session = library.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"image": image})


def _in_openvino(graph: bytes, precision: str) -> Session:
    core = openvino_core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[precision],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled, own = core.compile_model(core.read_model(graph), "CPU", settings), threading.local()

    def run(image: np.ndarray) -> Sequence[np.ndarray]:
        """The outputs are this thread's buffers, which its next call overwrites."""
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        own.request.get_input_tensor().data[...] = image
        own.request.infer(share_outputs=True)
        return [tensor.data for tensor in own.request.output_tensors]

    return run


_SESSIONS = {"openvino": _in_openvino, "onnxruntime": _in_onnxruntime}
