"""``soft_nms``: overlapping boxes lose score, in place of being removed."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from yolo_fast import backends, reference
from yolo_fast.detections import check_list, check_soft
from yolo_fast.ops import onnx_export
from yolo_fast.ops.library import check_tensors, define_without_gradient, profiled
from yolo_fast.ops.nms import as_groups, fake_indices, is_double, is_plain_list


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float = 0.001,
    idxs: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS on xyxy ``boxes [n, 4]``: the int64 indices that are kept, best first, and float32 scores.

    Each step keeps the box with the highest score as it then stands, ties to the lower index, and multiplies
    the scores of the others (with ``idxs``, those of its number). ``"linear"`` multiplies by ``1 - IoU``
    where the IoU is strictly above ``iou_threshold``, and ``"gaussian"`` always by ``exp(-IoU**2 / sigma)``.
    A box is dropped if its score is NaN or below ``score_threshold``. On a GPU the call waits for the length
    of its result.
    """
    direct = not is_dynamo_compiling() and backends.direct.get(backend)
    if direct and (
        kept := direct.soft_nms(boxes, scores, idxs, iou_threshold, method, sigma, score_threshold)
    ):
        return kept
    check_list(boxes, scores, idxs, iou_threshold)
    check_soft(method, sigma, score_threshold)
    onnx_export.refuse("soft_nms")
    if backends.runs_reference(backend, boxes.device, is_double(boxes, scores), "soft_nms"):
        with profiled("soft_nms"):
            return reference.soft_nms(
                boxes,
                scores,
                iou_threshold,
                method=method,
                sigma=sigma,
                score_threshold=score_threshold,
                idxs=idxs,
            )
    run = _keep if is_plain_list(boxes, scores, idxs) else _op
    return run(boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, backend)


def _soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    method: str,
    sigma: float,
    score_threshold: float,
    idxs: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    check_list(boxes, scores, idxs, iou_threshold)
    check_soft(method, sigma, score_threshold)
    check_tensors("boxes and scores", (boxes, scores), boxes.device)
    return _keep(boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, backend)


def _keep(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    method: str,
    sigma: float,
    score_threshold: float,
    idxs: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    keep = torch.empty(scores.shape[0], dtype=torch.int64, device=boxes.device)
    decayed = torch.empty_like(keep, dtype=torch.float32)
    options = (iou_threshold, method == "gaussian", sigma, score_threshold)
    kernels = backends.kernels(backend, boxes.device, "soft_nms")
    count = kernels.run("soft_nms", boxes, scores, as_groups(idxs), *options, keep, decayed)
    return keep.resize_(count), decayed.resize_(count)


def _fake(boxes: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    onnx_export.refuse("soft_nms")
    keep = fake_indices(boxes)
    return keep, keep.new_empty(keep.shape, dtype=torch.float32)


_op = define_without_gradient(
    "soft_nms(Tensor boxes, Tensor scores, float iou_threshold, str method, float sigma, "
    "float score_threshold, Tensor? idxs=None, str? backend=None) -> (Tensor, Tensor)",
    _soft_nms,
    _fake,
)
