"""Our NMS behind the interface of Ultralytics' ``non_max_suppression``."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters import rows
from yolo_fast.adapters.hosts import log
from yolo_fast.adapters.ultralytics import probes

HOST_MODULE = "ultralytics.utils.nms"

Result = list[Tensor] | tuple[list[Tensor], list[Tensor]]

_ROTATED = "rotated boxes are not covered"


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
    input is already rows, ``[N, K, 6 + E]``, and is only filtered. Rotated boxes go to the host's function.
    Otherwise ``max_time_img``, ``max_nms`` and ``max_wh`` do nothing: there is no time limit, cap or offset.
    """
    x = _first(prediction).detach()
    rows.check_thresholds(conf_thres, iou_thres)
    if x.dim() != 3 or (x.shape[2] < 6 if end2end else x.shape[1] < 4 + max(nc, 1)):
        expected = "[N, K, 6 + E]" if end2end else f"[N, 4 + {nc or 'C'} + E, A]"
        raise ValueError(f"prediction must be {expected}, got {list(x.shape)}")
    if end2end:
        kept = [_filter(image, conf_thres, classes)[:max_det] for image in x]
        found = [image[indices].float() for image, indices in zip(x, kept, strict=True)]
        return (found, kept) if return_idxs else found
    options = conf_thres, iou_thres, classes, agnostic, multi_label
    if rotated:
        limits = {"max_det": max_det, "max_time_img": max_time_img, "max_nms": max_nms, "max_wh": max_wh}
        return _host_for_rotated()(x, *options, **limits, nc=nc, rotated=True, return_idxs=return_idxs)

    nc = nc or x.shape[1] - 4
    boxes, scores, extras = x.mT.split([4, nc, x.shape[1] - 4 - nc], 2)
    padded, points, counts = rows.suppress(
        boxes, scores, extras if extras.shape[2] else None, *options, max_det
    )
    found = rows.unpad(padded, counts)
    if not return_idxs:
        return found
    # The host marks an image without rows by a float [0, 1].
    return found, [kept if len(kept) else padded.new_zeros(0, 1) for kept in rows.unpad(points, counts)]


_SIGNATURE = inspect.signature(non_max_suppression)
_SHARED_POSITIONS = 5  # after `prediction`; beyond them, releases order their parameters differently


class CheckedNms:
    """Takes the host's calls of its NMS. Each set of options is compared with the host's answer once."""

    def __init__(self) -> None:
        self._covered: dict[str, bool] = {}
        self._said = False

    def __call__(self, host: Callable[..., Any], prediction: Any, *args: Any, **kwargs: Any) -> Any:
        shape = _first(prediction).shape
        # Finished rows need no NMS. For exported models the host tells them only by their size.
        if kwargs.get("end2end") or shape[-1] == 6:
            return host(prediction, *args, **kwargs)
        key = repr((shape[1], args, kwargs))
        if key not in self._covered:
            reason = _difference(host, shape[1], args, kwargs)
            self._covered[key] = reason is None
            if reason is not None and not self._said:
                self._said = True
                log.warning("yolo_fast: keeping Ultralytics' NMS: %s", reason)
        return (non_max_suppression if self._covered[key] else host)(prediction, *args, **kwargs)


def _difference(host: Callable[..., Any], channels: int, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why ours cannot answer this call, if it cannot."""
    if len(args) > _SHARED_POSITIONS or not kwargs.keys() <= _SIGNATURE.parameters.keys():
        return "it is called with options that we do not know"
    options = _SIGNATURE.bind(None, *args, **kwargs).arguments
    if options.get("rotated"):
        return _ROTATED
    count = min(options.get("nc") or channels - 4, 2000)  # beyond this the host's offsets round whole pixels
    labels = {*range(min(count, 3)), *(rows.wanted_classes(options.get("classes"), count) or [])[:3]}
    probe = probes.nms_batch(channels, sorted(labels))
    ours, theirs = (function(probe.clone(), *args, **kwargs) for function in (non_max_suppression, host))
    if options.get("return_idxs"):
        ours, theirs = [*ours[0], *ours[1]], [*theirs[0], *theirs[1]]
    if [x.tolist() for x in ours] != [x.tolist() for x in theirs]:
        return "on a test batch it keeps other boxes than exact greedy NMS"
    return None


def _first(prediction: Any) -> Tensor:
    return prediction[0] if isinstance(prediction, list | tuple) else prediction


def _filter(image: Tensor, conf_thres: float, classes: Any) -> Tensor:
    passes = image[:, 4] > conf_thres
    if classes is not None:
        passes &= torch.isin(image[:, 5].long(), torch.as_tensor(classes, device=image.device))
    return passes.nonzero().flatten()


@functools.cache
def _host_for_rotated() -> Callable[..., Result]:
    """From a private copy of the host's module, since the usual one may have been rebound to ours."""
    spec = importlib.util.find_spec(HOST_MODULE)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    log.warning("yolo_fast: keeping Ultralytics' NMS: %s", _ROTATED)
    return module.non_max_suppression
