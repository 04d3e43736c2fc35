"""``nms_rotated``: NMS on one list of rotated boxes."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from yolo_fast import backends, reference
from yolo_fast.detections import check_list, check_overlap
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.nms import as_groups, fake_indices, is_double, is_plain_list
from yolo_fast.reference.nms import fast_nms_rotated as fast_nms_twin


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    *,
    overlap: str = "iou",
    backend: str | None = None,
) -> Tensor:
    """``nms``, or with ``idxs`` ``batched_nms``, for ``boxes [n, 5]`` of ``(cx, cy, w, h, angle)``.

    The angle is in radians, clockwise on the screen. ``overlap`` is ``"iou"``, the exact IoU of the two
    rectangles, or ``"probiou"``, which takes them as Gaussians and is meant for boxes in pixels.
    """
    return _call(boxes, scores, iou_threshold, idxs, overlap, True, backend)


def fast_nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    *,
    overlap: str = "probiou",
    backend: str | None = None,
) -> Tensor:
    """``nms_rotated`` by Ultralytics' rule, Fast NMS: a suppressed box still suppresses others."""
    return _call(boxes, scores, iou_threshold, idxs, overlap, False, backend)


def _call(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None,
    overlap: str,
    greedy: bool,
    backend: str | None,
) -> Tensor:
    direct = not is_dynamo_compiling() and backends.direct.get(backend)
    if (
        direct
        and (kept := direct.nms_rotated(boxes, scores, idxs, iou_threshold, overlap, greedy)) is not None
    ):
        return kept
    check_list(boxes, scores, idxs, iou_threshold, columns=5)
    check_overlap(overlap, 5)
    onnx_export.refuse()
    if backends.runs_reference(
        backend, boxes.device, is_double(boxes, scores), "nms_rotated", None, (overlap,)
    ):
        with profiled("nms_rotated"):
            twin = reference.nms_rotated if greedy else fast_nms_twin
            return twin(boxes, scores, iou_threshold, idxs, overlap=overlap)
    run = _keep if is_plain_list(boxes, scores, idxs) else _op
    return run(boxes, scores, iou_threshold, idxs, overlap, greedy, backend)


def _nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    overlap: str = "iou",
    greedy: bool = True,
    backend: str | None = None,
) -> Tensor:
    check_list(boxes, scores, idxs, iou_threshold, columns=5)
    check_overlap(overlap, 5)
    check_tensors("boxes and scores", (boxes, scores), boxes.device)
    return _keep(boxes, scores, iou_threshold, idxs, overlap, greedy, backend)


def _keep(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None,
    overlap: str,
    greedy: bool,
    backend: str | None,
) -> Tensor:
    keep = torch.empty(scores.shape[0], dtype=torch.int64, device=boxes.device)
    kernels = backends.kernels(backend, boxes.device, "nms_rotated", None, (overlap,))
    return keep.resize_(
        kernels.run("nms_rotated", boxes, scores, as_groups(idxs), iou_threshold, overlap, greedy, keep)
    )


def _fake(boxes: Tensor, *_: object) -> Tensor:
    onnx_export.refuse()
    return fake_indices(boxes)


_op = define_without_gradient(
    "nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, "
    'str overlap="iou", bool greedy=True, str? backend=None) -> Tensor',
    _nms_rotated,
    _fake,
)
