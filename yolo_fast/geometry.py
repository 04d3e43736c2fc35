"""The grids behind a head's tensors, and the checks of their shapes. Nothing here reads a value."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import SymInt, Tensor

from yolo_fast.heads import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8

Prediction = Tensor | Sequence[Tensor]
Shape = Sequence[int]

MAX_SIDE = 2**24  # float32 counts pixels exactly up to here


class Level(NamedTuple):
    anchors: int  # boxes a cell
    rows: int
    columns: int


class Geometry(NamedTuple):
    batch: int
    image_size: tuple[int, int]  # (height, width)
    levels: tuple[Level, ...]

    @property
    def boxes(self) -> int:
        """The boxes that one image predicts."""
        return sum(level.anchors * level.rows * level.columns for level in self.levels)


def as_tensors(value: Prediction, name: str = "pred") -> list[Tensor]:
    """A tensor, or a list or tuple of them, as a list."""
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    checked = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    if not checked or len(checked) != len(tensors):
        raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(value).__name__}")
    return checked


def check_head(head: Head) -> None:
    if not isinstance(head, Head):
        raise TypeError(f"head must be a head such as YOLOv1(), got {head!r:.100}")


def check_image_size(image_size: Shape) -> tuple[int, int]:
    if (
        not isinstance(image_size, list | tuple)
        or len(image_size) != 2
        or any(isinstance(side, float) or not 0 < side <= MAX_SIDE for side in image_size)
    ):
        raise ValueError(f"image_size must be (height, width) in whole pixels, got {image_size!r}")
    return image_size[0], image_size[1]


def of_image(head: Head, batch: int, image_size: Shape | None) -> Geometry:
    """The geometry of ``head`` on images of this size. A grid covers the image, so its size is rounded up."""
    if isinstance(head, YOLOv1):
        size = (448, 448) if image_size is None else check_image_size(image_size)
        return Geometry(batch, size, (Level(head.boxes_per_cell, *head.grid),))
    if image_size is None:
        raise ValueError(f"{head.kind} needs image_size=(height, width) here")
    height, width = check_image_size(image_size)
    levels = [
        Level(anchors, (height + stride - 1) // stride, (width + stride - 1) // stride)
        for anchors, stride in _anchors_and_strides(head)
    ]
    return Geometry(batch, (height, width), tuple(levels))


def of_prediction(head: Head, shapes: Sequence[Shape], image_size: Shape | None) -> Geometry:
    """Check the shapes of ``pred`` against ``head``, and give its geometry."""
    if isinstance(head, YOLOv1 | YOLOv8):
        geometry = of_image(head, shapes[0][0] if shapes and shapes[0] else 0, image_size)
        if isinstance(head, YOLOv1):
            _check_v1(head, geometry.batch, shapes, "pred")
        else:
            sizes = predicted_shapes(head, geometry)
            _check_shapes(f"pred for YOLOv8 at image_size {geometry.image_size}", shapes, sizes)
        return geometry

    layers = _anchors_and_strides(head)
    if len(shapes) != len(layers):
        raise ValueError(
            f"pred for this {head.kind} must be {len(layers)} tensors, one a level, got {len(shapes)}"
        )
    levels = [
        _level(head, shape, shapes[0], anchors) for shape, (anchors, _) in zip(shapes, layers, strict=True)
    ]
    strides = [stride for _, stride in layers]
    if image_size is None:
        finest = strides.index(min(strides))
        image_size = (levels[finest].rows * strides[finest], levels[finest].columns * strides[finest])
    height, width = check_image_size(image_size)
    for level, stride in zip(levels, strides, strict=True):
        if abs(level.rows * stride - height) >= stride or abs(level.columns * stride - width) >= stride:
            raise ValueError(
                f"a {level.rows} x {level.columns} grid at stride {stride} does not fit a {height} x {width} "
                f"image: pred must follow the order of the head's strides, {tuple(strides)}"
            )
    return Geometry(shapes[0][0], (height, width), tuple(levels))


def of_encoding(head: Head, batch: int, image_size: Shape | None) -> Geometry:
    """Check the arguments of ``encode_targets``, and give its geometry."""
    check_head(head)
    if not _has_encoding(head):
        raise ValueError(f"this {head.kind} has no target encoding: give yolo_loss the rows [T, 6]")
    if not isinstance(batch, int | SymInt) or batch < 0:
        raise ValueError(f"batch_size must be an integer, 0 or more, got {batch!r}")
    return of_image(head, batch, image_size)


def predicted_shapes(head: Head, geometry: Geometry) -> list[tuple[int, ...]]:
    """The shapes of ``pred``."""
    batch, channels = geometry.batch, 5 + head.num_classes
    if isinstance(head, YOLOv1):
        return [_v1_shapes(head, batch)[0]]
    if isinstance(head, YOLOv8):
        return [(batch, size, geometry.boxes) for size in (4 * head.reg_max, head.num_classes)]
    if isinstance(head, YOLOv5):
        return [(batch, *level, channels) for level in geometry.levels]
    return [(batch, level.anchors * channels, level.rows, level.columns) for level in geometry.levels]


def encoded_shapes(head: Head, geometry: Geometry) -> list[tuple[int, ...]]:
    """The shapes of what ``encode_targets`` gives."""
    if isinstance(head, YOLOv1):
        return predicted_shapes(head, geometry)
    return [
        (geometry.batch, level.rows, level.columns, level.anchors * (5 + head.num_classes))
        for level in geometry.levels
    ]


def is_encoded(head: Head, geometry: Geometry, shapes: Sequence[Shape]) -> bool:
    """Check the shapes of ``targets``, and say whether they are an encoding rather than rows."""
    if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] == 6:
        return False
    name = "targets, unless they are rows [T, 6] of (image, class, cx, cy, w, h),"
    if isinstance(head, YOLOv1):
        _check_v1(head, geometry.batch, shapes, name)
    elif _has_encoding(head):
        _check_shapes(name, shapes, encoded_shapes(head, geometry))
    else:
        raise ValueError(
            f"this {head.kind} has no target encoding: targets must be rows [T, 6] of "
            f"(image, class, cx, cy, w, h), got {_show(shapes)}"
        )
    return True


def _has_encoding(head: Head) -> bool:
    """In the other heads, and with a ``truth_threshold``, the targets depend on the prediction."""
    return isinstance(head, YOLOv1 | YOLOv2) or (isinstance(head, YOLOv3) and head.truth_threshold == 1)


def _anchors_and_strides(head: Head) -> list[tuple[int, int]]:
    if isinstance(head, YOLOv8 | YOLOX):
        return [(1, stride) for stride in head.strides]
    assert isinstance(head, YOLOv2 | YOLOv3 | YOLOv5)
    return [(len(mask), stride) for mask, stride in zip(head.masks, head.strides, strict=True)]


def _level(head: Head, shape: Shape, first: Shape, anchors: int) -> Level:
    channels = 5 + head.num_classes
    if isinstance(head, YOLOv5):
        expected = f"[N, {anchors}, H, W, {channels}]"
        fits = len(shape) == 5 and shape[1] == anchors and shape[4] == channels
    else:
        expected = f"[N, {anchors * channels}, H, W]"
        fits = len(shape) == 4 and shape[1] == anchors * channels
    if not fits or shape[0] != first[0] or shape[2] == 0 or shape[3] == 0:
        raise ValueError(
            f"pred for {head.kind} with {anchors} boxes a cell and {head.num_classes} classes must be "
            f"{expected}, with one N on all levels, got {list(shape)}"
        )
    return Level(anchors, shape[2], shape[3])


def _v1_shapes(head: YOLOv1, batch: int) -> list[tuple[int, ...]]:
    rows, columns = head.grid
    channels = 5 * head.boxes_per_cell + head.num_classes
    flat = (batch, rows * columns * channels)
    return [flat] if head.layout == "darknet" else [(batch, rows, columns, channels), flat]


def _check_v1(head: YOLOv1, batch: int, shapes: Sequence[Shape], name: str) -> None:
    allowed = _v1_shapes(head, batch)
    if len(shapes) != 1 or not any(
        len(shapes[0]) == len(size) and tuple(shapes[0]) == size for size in allowed
    ):
        expected = " or ".join(_show([size]) for size in allowed)
        raise ValueError(f"{name} must be {expected} for this YOLOv1, got {_show(shapes)}")


def _check_shapes(name: str, shapes: Sequence[Shape], expected: Sequence[tuple[int, ...]]) -> None:
    if [tuple(shape) for shape in shapes] != list(expected):
        raise ValueError(f"{name} must be {_show(expected)}, got {_show(shapes)}")


def _show(shapes: Sequence[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
