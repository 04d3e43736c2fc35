"""Our NMS behind the interface of Ultralytics' ``non_max_suppression``."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters import rows
from yolo_fast.adapters.fallback import missing_kernel
from yolo_fast.adapters.ultralytics import probes
from yolo_fast.adapters.ultralytics.report import Report

Result = list[Tensor] | tuple[list[Tensor], list[Tensor]]

MODULE = "ultralytics.utils.nms"
_FEW_SCORES = 2**16  # below this, seeing that nothing passes costs less than setting up the NMS


def non_max_suppression(
    prediction: Tensor | Sequence[Tensor],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    max_time_img: float = 0.05,
    max_nms: int = 30000,
    max_wh: int = 7680,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
) -> Result:
    """For each image of ``[N, 4 + C + E, A]``, float32 rows of (x1, y1, x2, y2, score, class, E extras).

    ``nc`` is C, or 0 if there are no extras. ``return_idxs`` adds each row's point. With ``end2end`` the
    input is already rows, ``[N, K, 6 + E]``, and is only filtered. With ``rotated`` a row starts
    (cx, cy, w, h), and the last extra is the angle.
    ``max_time_img``, ``max_nms`` and ``max_wh`` do nothing: there is no time limit, cap or offset.
    """
    x = _first(prediction)
    rows.check_thresholds(conf_thres, iou_thres)
    if x.dim() != 3 or (x.shape[2] < 6 if end2end else x.shape[1] < 4 + max(nc, 1)):
        expected = "[N, K, 6 + E]" if end2end else f"[N, 4 + {nc or 'C'} + E, A]"
        raise ValueError(f"prediction must be {expected}, got {list(x.shape)}")
    if end2end:
        found, kept = _filter(x, conf_thres, classes, max_det)
        return (found, kept) if return_idxs else found
    options = conf_thres, iou_thres, classes, agnostic, multi_label
    nc = nc or x.shape[1] - 4
    boxes, scores, extras = x.mT.split_with_sizes([4, nc, x.shape[1] - 4 - nc], 2)
    if x.is_cpu and 0 < scores.numel() < _FEW_SCORES and scores.max() <= conf_thres:
        found = kept = rows.no_rows(x, len(x), extras.shape[2])
    elif rotated:
        found, kept = rows.suppress_rotated(boxes, scores, extras, *options, max_det)
    else:
        found, sources = rows.suppress(boxes, scores, extras, *options, max_det)
        kept = rows.unpad(sources, [len(image) for image in found]) if return_idxs else []
    if not return_idxs:
        return found
    none = x.new_empty(0, 1, dtype=torch.float32)  # how Ultralytics marks an image without rows
    return found, [points if len(points) else none for points in kept]


_SIGNATURE = inspect.signature(non_max_suppression)
_SHARED_POSITIONS = 5  # after `prediction`; beyond them, releases order their parameters differently
_USUAL = {"conf_thres": 0.25, "iou_thres": 0.45, "classes": None, "max_det": 300}


class CheckedNms:
    """Takes Ultralytics' calls of its NMS. Each kind of call is compared with the stock answer once."""

    def __init__(self, report: Report) -> None:
        self._covered: dict[tuple[Any, ...], bool] = {}
        self._report = report

    def __call__(self, stock: Callable[..., Any], prediction: Any, *args: Any, **kwargs: Any) -> Any:
        first = _first(prediction)
        shape, device = first.shape, first.device
        # Finished rows need no NMS. For exported models Ultralytics tells them only by their size.
        if kwargs.get("end2end") or shape[-1] == 6:
            return stock(prediction, *args, **kwargs)
        # Numbers are left out: a server may change its thresholds with every request.
        kinds = [value if type(value) is bool else type(value) for value in (*args, *kwargs.values())]
        key = (device, shape[1], *kwargs, *kinds)
        covered = self._covered.get(key)
        if covered is None:
            reason = _missing_kernel(device, kwargs) or _difference(stock, shape[1], args, kwargs)
            covered = self._covered[key] = reason is None
            self._report.record("NMS", reason)
        return (non_max_suppression if covered else stock)(prediction, *args, **kwargs)


def _missing_kernel(device: torch.device, kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("rotated"):
        return missing_kernel(device, "nms_rotated", None, ("probiou",))
    return missing_kernel(device, "multiclass_nms")


def _difference(stock: Callable[..., Any], channels: int, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why ours cannot answer this call, if it cannot."""
    if len(args) > _SHARED_POSITIONS or not kwargs.keys() <= _SIGNATURE.parameters.keys():
        return "it is called with options that we do not know"
    given = _SIGNATURE.bind(None, *args, **kwargs).arguments
    del given["prediction"]
    count = min(given.get("nc") or channels - 4, 2000)  # beyond this its class offsets round whole pixels
    labels = {*range(min(count, 3)), *(rows.wanted_classes(given.get("classes"), count) or [])[:3]}
    probe = probes.nms_batch(channels, sorted(labels), bool(given.get("rotated")))
    for options in (given, given | _USUAL):  # the given numbers may leave nothing to compare
        ours: Any = non_max_suppression(probe, **options)
        theirs = stock(probe.clone(), **options)
        if options.get("return_idxs"):
            ours, theirs = [*ours[0], *ours[1]], [*theirs[0], *theirs[1]]
        if [x.tolist() for x in ours] != [x.tolist() for x in theirs]:
            return "on a test batch it keeps other boxes than ours"
    return None


def _first(prediction: Any) -> Tensor:
    return prediction[0] if isinstance(prediction, (list, tuple)) else prediction


def _filter(x: Tensor, conf_thres: float, classes: Any, max_det: int) -> tuple[list[Tensor], list[Tensor]]:
    passes = x.select(2, 4) > conf_thres
    if classes is not None:
        passes &= torch.isin(x.select(2, 5).long(), torch.as_tensor(classes, device=x.device))
    x, found, kept = x.float(), [], []
    for image in range(x.shape[0]):
        indices = passes[image].nonzero().view(-1)
        kept.append(indices[:max_det] if indices.shape[0] > max_det else indices)
        found.append(x[image].index_select(0, kept[-1]))
    return found, kept
