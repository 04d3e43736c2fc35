"""A trained network with its class names, run on images of any size."""

import contextlib
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from yolo_fast import ops
from yolo_fast.data import DataError, files
from yolo_fast.data.dataset import clean_name
from yolo_fast.data.fitting import InputTransform, as_batch, stack
from yolo_fast.heads import Head
from yolo_fast.inference import frames
from yolo_fast.inference.devices import choose_device
from yolo_fast.inference.export import export
from yolo_fast.inference.inputs import ImageLike, as_pixels, is_batch
from yolo_fast.inference.runtimes import Runtime, as_input
from yolo_fast.inference.video import Frame, Source
from yolo_fast.models import Network, sources

_BATCH = 16  # images of a list that are decoded and run at once

_Fitted = tuple[np.ndarray, InputTransform]  # the network's input as uint8 [H, W, 3], and how it was made


class ImageDetections(NamedTuple):
    """An image's detections."""

    boxes: np.ndarray  # [n, 4] xyxy, in the image's own pixels
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n] int64


@dataclass(frozen=True)
class Detector:
    """A trained network with its class names. Call it on an image; ``load_detector`` makes one."""

    network: Network
    names: list[str]
    backend: str | None = None
    trained_on: Sequence[int] = ()  # as in Checkpoint
    runtime: Runtime | None = None  # None runs the network itself, with the weights that it has at each call
    image_hashes: bytes = field(default=b"", repr=False)  # as in Checkpoint

    @property
    def head(self) -> Head:
        assert self.network.head is not None
        return self.network.head

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def transform(self, size: tuple[int, int]) -> InputTransform:
        """How an image of this ``(height, width)`` is fitted to the network's input."""
        return InputTransform(size, self.network.image_size, self.network.letterbox)

    @overload
    def __call__(self, image: ImageLike, **nms_options: Any) -> ImageDetections: ...

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], **nms_options: Any) -> list[ImageDetections]: ...

    def __call__(self, image: Any, **nms_options: Any) -> ImageDetections | list[ImageDetections]:
        """The objects in an image, in its own upright pixels, or a list of those for a list of images.

        An image is a path, a PIL image, an RGB uint8 array ``[H, W, 3]`` or a tensor ``[3, H, W]``.
        The options are those of ``ops.detect``.
        """
        if not is_batch(image):
            return self._on_fitted([self._fit(as_pixels(image))], nms_options)[0]
        found = []
        for start in range(0, len(image), _BATCH):
            fitted = [self._fit(as_pixels(each)) for each in image[start : start + _BATCH]]
            found += self._on_fitted(fitted, nms_options)
        return found

    def stream(
        self, source: str | Path | int, **nms_options: Any
    ) -> Generator[tuple[np.ndarray, ImageDetections], None, None]:
        """Each frame of a video file, a camera's number or a folder of images, with its detections.

        A frame is RGB uint8 ``[H, W, 3]``. The next ones are decoded meanwhile; a camera's are dropped if the
        caller falls behind. A broken frame is skipped with a warning.
        """
        listed = frames.list_sources(source)
        with contextlib.closing(self.on_sources(listed, **nms_options)) as results:
            for frame, found in results:
                if frame.pixels is not None and found is not None:
                    yield frame.pixels, found
                elif frame.number is None and len(listed) == 1:
                    raise DataError(frame.error)
                else:
                    warnings.warn(str(frame.error), stacklevel=2)

    def export(self, path: str | Path, **nms_options: Any) -> Path:
        """Write an ONNX file of the network, its decoding and NMS with these options of ``ops.detect``.

        It takes float32 ``images [N, 3, H, W]`` for any N, and gives ``boxes``, ``scores``, ``labels`` and
        ``counts`` as in ``Detections``. Its metadata has the class names and the preprocessing.
        """
        return export(self.network, self.names, path, **nms_options)

    def on_sources(
        self, listed: Sequence[Source], **nms_options: Any
    ) -> Generator[tuple[Frame, ImageDetections | None], None, None]:
        """As ``stream``, with each frame's origin, and None as the detections of a broken one."""

        def fit(frame: Frame) -> _Fitted | None:
            return None if frame.pixels is None else self._fit(frame.pixels)

        with contextlib.closing(frames.read_ahead(frames.read_frames(listed), fit)) as ready:
            for frame, fitted in ready:
                yield frame, None if fitted is None else self._on_fitted([fitted], nms_options)[0]

    @torch.no_grad()
    def on_batch(
        self, images: Tensor, transforms: Sequence[InputTransform], **nms_options: Any
    ) -> list[ImageDetections]:
        """As a call, for uint8 ``[N, 3, H, W]`` that these transforms made."""
        if self.network.training:
            self.network.eval()
        options: dict[str, Any] = {"image_size": images.shape[2:], "backend": self.backend}
        options |= self.network.nms_options | nms_options
        if self.runtime is None:
            found = ops.detect(self.network(as_input(images, self.device)), self.head, **options)
        else:
            found = self.runtime.detect(images, **options)
        boxes, scores, labels, _, counts = (tensor.cpu().numpy() for tensor in found)
        results = []
        for i, (transform, count) in enumerate(zip(transforms, counts, strict=True)):
            inside = transform.to_image(boxes[i, :count].astype(np.float64))
            shows = (inside[:, 2:] > inside[:, :2]).all(axis=1)  # not so for a box in the letterbox's margin
            results.append(ImageDetections(inside[shows], scores[i, :count][shows], labels[i, :count][shows]))
        return results

    def _fit(self, pixels: np.ndarray) -> _Fitted:
        transform = self.transform((pixels.shape[0], pixels.shape[1]))
        return transform.apply_to_pixels(pixels), transform

    def _on_fitted(self, fitted: Sequence[_Fitted], nms_options: dict[str, Any]) -> list[ImageDetections]:
        inputs, transforms = zip(*fitted, strict=True)
        return self.on_batch(stack(inputs) if inputs[1:] else as_batch(inputs[0]), transforms, **nms_options)


def load_detector(
    model: str | Path,
    weights: str | Path | None = None,
    names: str | Path | Sequence[str] | None = None,
    *,
    size: int | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    runtime: str = "auto",
    precision: str = "float32",
) -> Detector:
    """From a checkpoint, or from a darknet .cfg or a network's name with darknet ``weights``.

    ``names`` is a list, or a file with one class per line. It defaults to the checkpoint's, or to the
    .names file beside the .cfg; without any, classes are named by their numbers.
    ``size`` makes the input a square of that side. ``runtime`` is ``"openvino"``, ``"onnxruntime"``,
    ``"torch"``, or ``"auto"`` for the fastest that is installed; it runs the network in ``precision``.
    """
    given = files.read_names(names) if isinstance(names, str | Path) else [clean_name(n) for n in names or []]
    stored = sources.load_weighted(model, weights, num_classes=len(given) or None)
    network = stored.network
    if network.head is None:
        raise ValueError(f"{weights or model} is a classifier: give it to train as --weights")
    sources.check_channels(network)
    count = network.head.num_classes
    if given and len(given) != count:
        raise ValueError(f"the model has {count} classes, but {len(given)} names were given")
    if not given and not stored.names and not sources.is_name(model):
        given = _names_beside(Path(model).with_suffix(".cfg"), count)
    if size is not None:
        network.image_size = check_size(network, (size, size))
    if device is None and runtime in ("openvino", "onnxruntime"):
        device = "cpu"
    network.to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    chosen = given or stored.names or [str(label) for label in range(count)]
    return Detector(
        network, chosen, backend, stored.trained_on, Runtime(network, runtime, precision), stored.image_hashes
    )


def _names_beside(cfg: Path, count: int) -> list[str]:
    """From the .names file that is named like ``cfg``, or is the only one in its folder."""
    found = sorted(
        file for file in cfg.parent.iterdir() if file.suffix.lower() == ".names" and file.is_file()
    )
    found = [file for file in found if not file.name.startswith(".")]
    found = [file for file in found if file.stem == cfg.stem] or found
    if not found:
        return []
    problem = f"{cfg.parent} has several .names files"
    if len(found) == 1:
        names = files.read_names(found[0])
        if len(names) == count:
            return names
        problem = f"{found[0]} has {len(names)} names for {count} classes"
    warnings.warn(f"{problem}, so the classes are numbered: name them with --names", stacklevel=3)
    return []


def check_size(network: Network, size: tuple[int, int]) -> tuple[int, int]:
    multiple = network.size_multiple
    if multiple is None and size != network.image_size:
        raise ValueError(
            f"this network's input is fixed at {network.image_size[1]} x {network.image_size[0]}"
        )
    if multiple is not None and (min(size) < 1 or size[0] % multiple or size[1] % multiple):
        raise ValueError(f"size must be a positive multiple of {multiple} for this network, got {max(size)}")
    return size
