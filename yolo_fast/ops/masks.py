"""``masks``: the instance masks of the kept detections."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.detections import Detections
from yolo_fast.geometry import Geometry, Prediction, Shape, as_tensors, check_image_size
from yolo_fast.heads import Head, check_head
from yolo_fast.heads.v8_seg import check_sides
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.plan import MAX_BATCH, MAX_BOXES, head_of
from yolo_fast.reference.instances import check_detections, check_indices, require_detections
from yolo_fast.reference.registry import function_of
from yolo_fast.torch_internals import is_plain


def masks(
    pred: Prediction,
    detections: Detections,
    head: Head,
    *,
    image_size: Shape,
    upsample: bool = True,
    backend: str | None = None,
) -> Tensor:
    """uint8 ``[N, K, H, W]``, of 0 and 1: the mask of each of ``detect``'s K detections, and 0 for padding.

    A detection's logits are resized bilinearly to ``image_size``, compared with 0, and cropped to its box.
    With ``upsample=False`` the masks keep the prototypes' size, as in Ultralytics' validation.
    """
    check_head(head)
    function_of(head, "masks")
    require_detections(detections)
    tensors = as_tensors(pred)
    double = torch.float64 in [tensor.dtype for tensor in tensors]
    if backends.runs_reference(backend, tensors[0].device, double, "masks", head.spec):
        with profiled("masks"):
            return reference.masks(tensors, detections, head, image_size=image_size, upsample=upsample)
    boxes, indices = detections.boxes.float(), detections.indices.long()
    run = _masks if is_plain([*tensors, boxes, indices]) else _op
    return run(tensors, boxes, indices, head.spec, check_image_size(image_size), upsample, backend)


@functools.lru_cache(maxsize=256)
def _geometry(spec: str, shapes: tuple[Shape, ...], image_size: Shape) -> Geometry:
    head = head_of(spec)
    function_of(head, "masks")
    return head.geometry_of(shapes, image_size)


def _masks(
    pred: Sequence[Tensor],
    boxes: Tensor,
    indices: Tensor,
    spec: str,
    image_size: Shape,
    upsample: bool,
    backend: str | None,
) -> Tensor:
    geometry = _geometry(spec, tuple([tensor.shape for tensor in pred]), tuple(image_size))
    device = pred[0].device
    check_tensors("pred", pred, device)
    check_detections(boxes, indices, geometry, device)
    check_tensors("boxes", [boxes], device)
    check_tensors("indices", [indices], device, [torch.int64])
    if geometry.batch > MAX_BATCH or max(geometry.boxes, indices.shape[1]) > MAX_BOXES:
        raise ValueError(f"a batch may have {MAX_BATCH} images of {MAX_BOXES} points or detections")
    check_indices(indices, geometry)
    kernels = backends.kernels(backend, device, "masks", spec)
    return assemble(kernels, pred[2], pred[3], boxes, indices, geometry.image_size, upsample)


def assemble(
    kernels: backends.Kernels,
    coefficients: Tensor,
    prototypes: Tensor,
    boxes: Tensor,
    indices: Tensor,
    image_size: Shape,
    upsample: bool,
) -> Tensor:
    """Run the kernel on checked tensors."""
    if upsample:
        check_sides("image_size", image_size)
    height, width = image_size if upsample else prototypes.shape[2:]
    found = indices.new_empty(*indices.shape, height, width, dtype=torch.uint8)
    scales = width / image_size[1], height / image_size[0]
    kernels.run("masks", coefficients, prototypes, boxes, indices, *scales, found)
    return found


def _fake(
    pred: Sequence[Tensor], boxes: Tensor, indices: Tensor, spec: str, size: Shape, upsample: bool, *_: Any
) -> Tensor:
    return indices.new_empty((*indices.shape, *(size if upsample else pred[3].shape[2:])), dtype=torch.uint8)


_op = define_without_gradient(
    "masks(Tensor[] pred, Tensor boxes, Tensor indices, str head, SymInt[] image_size, bool upsample,"
    " str? backend) -> Tensor",
    _masks,
    _fake,
)
