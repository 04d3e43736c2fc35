"""``encode_targets``: from rows to dense targets."""

import functools

import torch
from torch import Tensor

from yolo_fast import backends, reference
from yolo_fast.geometry import Shape, check_image_size
from yolo_fast.heads import Head, YOLOv1, check_head
from yolo_fast.ops.library import define, profiled
from yolo_fast.ops.plan import Plan, head_of
from yolo_fast.targets import check_layout, check_rows
from yolo_fast.torch_internals import is_plain


def encode_targets(
    targets: Tensor,
    head: Head = YOLOv1(),
    *,
    batch_size: int,
    image_size: Shape | None = None,
    backend: str | None = None,
) -> Tensor | list[Tensor]:
    """Dense float32 targets for rows ``[T, 6]``, on their device. ``yolo_loss`` takes them in place of rows.

    For YOLOv1 this is the perfect prediction, with each object in box 0 of its cell. For YOLOv2 and v3 it is
    a list with one ``[N, H, W, A(5 + C)]`` per level, of ``(x*, y*, w*, h*, objectness, classes)``, and needs
    ``image_size = (height, width)``. The other heads have no encoding.
    """
    if not (isinstance(targets, Tensor) and isinstance(head, Head) and type(batch_size) is int):
        check_head(head)
        head.encoding_geometry(batch_size, image_size)
        check_layout(targets, head)
    if backends.runs_reference(backend, targets.device, False, "encode_targets", head.spec):
        with profiled("encode_targets"):
            return reference.encode_targets(targets, head, batch_size=batch_size, image_size=image_size)
    size = None if image_size is None else check_image_size(image_size)
    if is_plain((targets,)):
        encoded = _encode(targets, head.spec, batch_size, size, backend)
    else:
        encoded = _op(targets.detach(), head.spec, batch_size, size, backend)
    return head.as_encoding(encoded)


@functools.lru_cache(maxsize=256)
def _plan(spec: str, batch: int, image_size: Shape | None, device: torch.device) -> tuple[Plan, list[Shape]]:
    head = head_of(spec)
    geometry = head.encoding_geometry(batch, image_size)
    return Plan(head, geometry, device), list(head.encoded_shapes(geometry))


def _encode(
    rows: Tensor, spec: str, batch: int, image_size: Shape | None, backend: str | None
) -> list[Tensor]:
    device = rows.device
    plan, shapes = _plan(spec, batch, None if image_size is None else tuple(image_size), device)
    check_layout(rows, plan.head)
    kernels = backends.kernels(backend, device, "encode_targets", spec)
    encoded = [rows.new_empty(*shape, dtype=torch.float32) for shape in shapes]
    if plan.pinned:
        plan.pinned.hold()
    if kernels.run("encode", plan, rows, encoded) or (kernels.name != "cpu" and rows.is_cpu):
        check_rows(rows, batch, plan.head)
    return encoded


def _fake(rows: Tensor, spec: str, batch: int, image_size: Shape | None, backend: str | None) -> list[Tensor]:
    head = head_of(spec)
    shapes = head.encoded_shapes(head.encoding_geometry(batch, image_size))
    check_layout(rows, head)
    return [rows.new_empty(shape, dtype=torch.float32) for shape in shapes]


_op = define(
    "encode_targets(Tensor targets, str head, SymInt batch_size, SymInt[]? image_size, str? backend)"
    " -> Tensor[]",
    _encode,
    _fake,
)
