"""The checks of target rows: ``(image, class, cx, cy, w, h)``, normalised, and a head's own columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads import Head

PADDING = -1  # in the image column
LEAST, GREATEST = -1, 2  # a coordinate outside these is taken to be in pixels
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_ROWS = 2**28  # the kernels number up to five entries per row in 32 bits


def as_targets(targets: Any, head: Head) -> list[Tensor]:
    """``targets`` as a list: the rows alone, or the tensors of an encoding."""
    if isinstance(targets, Tensor):
        return [targets]
    if not isinstance(targets, list | tuple) or not targets:
        raise _not_rows(targets, head)
    for item in targets:
        if not isinstance(item, Tensor):
            raise _not_rows(targets, head)
    if targets[0].dim() < 2 or (len(targets) > 1 and targets[0].dim() == 2):
        raise _not_rows(targets, head)
    return list(targets)


def as_extras(given: Mapping[str, Any], head: Head, needed: bool = True) -> list[Tensor]:
    """What follows the rows, from keywords such as ``masks=``. With ``needed=False`` it may be nothing."""
    given = {name: value for name, value in given.items() if value is not None}
    wanted = " or ".join(f"{name}=" for name in head.extra_targets)
    for name, value in given.items():
        if name not in head.extra_targets:
            takes = f"takes {wanted}" if wanted else "takes no extra targets"
            raise TypeError(f"unexpected keyword argument {name!r}: {head.kind} {takes}")
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if len(given) > 1 or (needed and wanted and not given):
        raise ValueError(f"this {head.kind} needs {wanted}{', not both' if given else ''}")
    return head.pack_extras({name: value.detach() for name, value in given.items()}) if given else []


def check_targets(
    targets: Sequence[Tensor], head: Head, geometry: Geometry, device: torch.device, needs_extras: bool = True
) -> bool:
    """Check the shapes, types and devices of all the targets, and say whether they are an encoding."""
    for tensor in targets:
        if tensor.device != device and not tensor.is_cpu:
            raise ValueError(f"targets must be on {device}, like pred, or on the CPU, got {tensor.device}")
    if head.extra_targets and (len(targets) > 1 or needs_extras):
        if len(targets) != 2:
            raise ValueError(f"the targets of {head.kind} must be the rows and its {head.extra_targets[0]}")
        check_layout(targets[0], head)
        head.check_extras(geometry, targets[0].shape[0], targets[1:])
        return False
    if not head.is_encoded(geometry, [tensor.shape for tensor in targets]):
        check_layout(targets[0], head)
        return False
    for tensor in targets:
        if tensor.dtype not in FLOATS:
            raise TypeError(f"encoded targets must be {' or '.join(map(str, FLOATS))}, got {tensor.dtype}")
    return True


def check_layout(rows: Tensor, head: Head) -> None:
    """Check the shape and type of rows, without reading them."""
    if not isinstance(rows, Tensor):
        raise _not_rows(rows, head)
    if rows.dim() != 2 or rows.shape[1] != len(head.columns):
        raise ValueError(f"targets must be {head.row_layout}, got {list(rows.shape)}")
    if rows.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"target rows must be torch.float32 or torch.float64, got {rows.dtype}")
    if rows.shape[0] > MAX_ROWS:
        raise ValueError(f"targets may have {MAX_ROWS} rows, got {rows.shape[0]}")


def _not_rows(targets: Any, head: Head) -> Exception:
    """Say what the targets are, and how to make rows of them."""
    first = targets[0] if isinstance(targets, list | tuple) and targets else None
    pack = "ops.pack_targets(boxes, labels, image_size)"
    if isinstance(first, Mapping):
        given = "a list of dicts"
        cure = 'ops.pack_targets([t["boxes"] for t in targets], [t["labels"] for t in targets], image_size)'
    elif isinstance(first, Tensor) and first.dim() == 1:
        given, cure = "a list of rows", "torch.stack(targets)"
    elif isinstance(first, Tensor):
        given, cure = "a list of tensors", f"torch.cat(targets) if each is such rows, or else {pack}"
    elif isinstance(targets, Mapping):
        stacked = 'torch.column_stack([targets["batch_idx"], targets["cls"], targets["bboxes"]])'
        given, cure = "a dict", stacked if "batch_idx" in targets else pack
    elif isinstance(targets, list | tuple) and not targets:
        given, cure = "an empty list", f"torch.zeros(0, {len(head.columns)}) for a batch without objects"
    elif isinstance(targets, list | tuple) or hasattr(targets, "__array__"):
        given = type(targets).__name__ if first is None else f"a list of {type(first).__name__}"
        cure = "torch.tensor(targets, dtype=torch.float32)"
    else:
        given, cure = type(targets).__name__, pack
    error = ValueError if isinstance(first, Tensor) else TypeError
    return error(f"targets must be one tensor of {head.row_layout}, got {given}: use {cure}")


def faults(rows: Tensor, batch: int, head: Head) -> Tensor:
    """Which of the rows' values are bad. Padding rows have none. Like the kernels, this sees float32."""
    rows = rows.float()
    ids, box, own = rows[:, :2], rows[:, 2:6], rows[:, 6:]
    in_range = torch.stack([ids[:, 0] < batch, ids[:, 1] < head.num_classes], 1) & (ids >= 0)
    good = [in_range & (ids == ids.floor()), (box >= LEAST) & (box <= GREATEST), own.isfinite()]
    return ~torch.cat(good, 1) & (rows[:, :1] != PADDING)


def check_rows(rows: Tensor, batch: int, head: Head) -> None:
    """Raise a ``ValueError`` that names the first bad row, if there is one."""
    found = faults(rows, batch, head).nonzero()
    if not len(found):
        return
    row, column = found[0].tolist()
    values, num_classes = rows[row].tolist(), head.num_classes
    if column == 0:
        expected = f"a whole number below the batch size, {batch}, or {PADDING} for padding"
    elif column == 1:
        expected = f"a whole number from 0 to {num_classes - 1}, as the head has {num_classes} classes"
    elif column < 6 and math.isfinite(values[column]):
        expected = "in units of the image's size, from 0 to 1, not in pixels (ops.pack_targets converts them)"
    else:
        expected = "finite"
    shown = ", ".join(f"{name}={value:.7g}" for name, value in zip(head.columns, values, strict=True))
    raise ValueError(f"targets row {row} ({shown}): {head.columns[column]} must be {expected}")


def extra_faults(targets: Sequence[Tensor], head: Head) -> Tensor | None:
    """``[T]``: the rows with a bad coordinate among their extra targets, if those have coordinates."""
    values = head.extra_coordinates(targets[1:]) if len(targets) > 1 else None
    if values is None:
        return None
    return ~((values >= LEAST) & (values <= GREATEST)).all(1) & (targets[0][:, 0] != PADDING).to(
        values.device
    )


def check_extra_values(targets: Sequence[Tensor], head: Head) -> None:
    """Raise a ``ValueError`` that names the first row whose extra targets are bad, if they are on the CPU."""
    bad = extra_faults(targets, head) if targets[0].is_cpu and targets[-1].is_cpu else None
    if bad is not None and bad.any():
        raise ValueError(
            f"the {head.extra_targets[0]} of targets row {bad.nonzero()[0, 0]} must be finite, and in "
            "units of the image's size, from 0 to 1, not in pixels"
        )
