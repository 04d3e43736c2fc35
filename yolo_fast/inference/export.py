"""A detector as one ONNX file, with its decoding and NMS, that runs without this package."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolo_fast import ops, output_files
from yolo_fast.data.fitting import GREY
from yolo_fast.detections import Options, as_classes
from yolo_fast.extras import require
from yolo_fast.inference.folding import fold_batch_norm
from yolo_fast.models import Network

_PRODUCER = "yolo-fast export"
_OPSET = 18
_NOT_IN_METADATA = ("backend", "image_size")


def export(network: Network, names: Sequence[str], path: str | Path, **nms_options: Any) -> Path:
    """See ``Detector.export``."""
    path = Path(path)
    if not output_files.is_replaceable(path, _PRODUCER.encode()):
        raise output_files.not_ours(path)
    for package in ("onnx", "onnxscript"):
        require(package, "export", "deploy")
    options = Options._field_defaults | network.nms_options | nms_options
    options |= {"classes": as_classes(options["classes"]), "image_size": network.image_size}
    module = _WithNms(fold_batch_norm(network).to("cpu", memory_format=torch.contiguous_format), options)  # type: ignore[call-overload]
    images = torch.zeros(2, 3, *network.image_size)
    module(images)  # a bad option raises its own error here, and not the exporter's
    model = _trace(module, images)
    model.producer_name = _PRODUCER
    for key, value in _metadata(network, names, options).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    output_files.write_atomically(path, model.SerializeToString())
    return path


class _WithNms(nn.Module):
    def __init__(self, network: Network, options: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.options = network, options

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        assert self.network.head is not None
        found = ops.detect(self.network(images), self.network.head, **self.options)
        return found.boxes, found.scores, found.labels, found.counts


def _trace(module: nn.Module, images: Tensor) -> Any:
    """The ``ModelProto``, without the exporter's chatter or its record of this machine's source files."""
    levels = {
        logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript"))
    }
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (images,),
                input_names=["images"],
                output_names=["boxes", "scores", "labels", "counts"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(
            f"torch {torch.__version__} cannot export this detector: {error.__cause__ or error}"
        ) from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
    assert program is not None
    for graph in program.model.graphs():
        for item in (graph, *graph):
            item.metadata_props.clear()
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():  # left in a loop; onnxruntime would warn
                del graph.initializers[name]
    return program.model_proto


def _metadata(network: Network, names: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    fit = "Stretch it to image_size"
    if network.letterbox:
        fit = (
            "Scale it by the largest factor that fits image_size, rounding each side to the nearest pixel, "
            f"and centre it on a canvas of {GREY}, rounding the offsets down"
        )
    return {
        "names": list(names),
        "image_size": network.image_size,
        "letterbox": network.letterbox,
        "preprocessing": (
            f"Take the upright RGB image. {fit}. Resize with an antialiased bilinear filter: Pillow's "
            "Image.BILINEAR, not cv2.resize. Divide by 255, as float32 [N, 3, H, W]. image_size is (H, W). "
            "The first counts[n] rows of image n are its detections; boxes are xyxy in the input's pixels."
        ),
        "nms": {key: value for key, value in options.items() if key not in _NOT_IN_METADATA},
    }
