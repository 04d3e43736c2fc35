"""What a detector's output means: its layout, its box coding and the weights of its loss.

Anchors are ``(width, height)`` in input pixels. ``masks`` gives each level's anchors and ``strides`` its
stride, in the order of ``pred``. Lists are accepted for tuples.
"""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# The kernels take a head by value, in the 4 KiB that a CUDA launch carries.
MAX_LEVELS = 8
MAX_ANCHORS = 64

Anchors = Sequence[Sequence[float]]
Masks = Sequence[Sequence[int]]

_VOC_ANCHORS = (
    (42.3072, 55.4064), (102.168, 128.30208), (161.78784, 259.16544),
    (303.07584, 154.89696), (359.5648, 320.2272),
)  # fmt: skip
_COCO_ANCHORS = (
    (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326),
)  # fmt: skip


def _plain(value: Any) -> Any:
    """Turn lists, arrays and their scalars into tuples and Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(_plain(item) for item in value) if isinstance(value, list | tuple | range) else value


def _is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and least <= value < 2**24


def _is_weight(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _all(values: Any, test: Any) -> bool:
    return isinstance(values, tuple) and len(values) > 0 and all(test(value) for value in values)


@dataclass(frozen=True)
class Head:
    """The base of all heads. ``spec`` is the head as text, as the torch ops and checkpoints take it."""

    spec: str = field(init=False, repr=False, compare=False)
    num_classes: int = 80

    def __post_init__(self) -> None:
        values = {name: _plain(getattr(self, name)) for name in self.__match_args__}
        for name, value in values.items():
            object.__setattr__(self, name, value)
            default = getattr(type(self), name)
            if isinstance(default, bool):
                self._require(name, isinstance(value, bool), "True or False")
            elif isinstance(default, float):
                self._require(name, _is_weight(value), "a finite number, 0 or more")
        self._require("num_classes", _is_count(self.num_classes), "a positive integer")
        self._check()
        object.__setattr__(self, "spec", repr((self.kind, tuple(values.items()))))

    @property
    def kind(self) -> str:
        """The name of the built-in head that this is, or derives from."""
        for name, built_in in _HEADS.items():
            if isinstance(self, built_in):
                return name
        raise TypeError(f"a head must be one of {', '.join(_HEADS)}")

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the terms of this head's loss."""
        return ("box", "objectness", "class")

    def _check(self) -> None:
        raise TypeError(f"a head must be one of {', '.join(_HEADS)}")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}.{name} must be {expected}, got {getattr(self, name)!r:.200}"
            )

    def _check_strides(self, strides: Sequence[int]) -> None:
        holds = _all(strides, _is_count) and len(strides) <= MAX_LEVELS
        self._require("strides", holds, f"1 to {MAX_LEVELS} positive integers")

    def _check_anchors(self, anchors: Anchors) -> None:
        holds = _all(anchors, lambda size: _all(size, _is_weight) and len(size) == 2 and min(size) > 0)
        expected = f"1 to {MAX_ANCHORS} positive (width, height) pairs"
        self._require("anchors", holds and len(anchors) <= MAX_ANCHORS, expected)

    def _check_levels(self, anchors: Anchors, masks: Masks, strides: Sequence[int]) -> None:
        self._check_anchors(anchors)
        self._check_strides(strides)
        holds = _all(masks, lambda mask: _all(mask, lambda i: _is_count(i, 0) and i < len(anchors)))
        holds = holds and len(masks) == len(strides) and all(len(set(mask)) == len(mask) for mask in masks)
        expected = f"{len(strides)} lists (one a stride) of distinct indices into the {len(anchors)} anchors"
        self._require("masks", holds, expected)

    def _check_fractions(self, *names: str) -> None:
        for name in names:
            self._require(name, getattr(self, name) <= 1, "between 0 and 1")


@dataclass(frozen=True)
class YOLOv1(Head):
    """``pred`` is ``[N, S, S, 5B + C]``, or that flattened to ``[N, S*S*(5B + C)]``.

    In the ``"cells"`` layout a cell is B times ``(x, y, w, h, confidence)`` and then the classes. The
    ``"darknet"`` layout is always flat: all classes, then all confidences, then all boxes.
    """

    num_classes: int = 20
    grid_size: int | Sequence[int] = 7  # or (rows, columns)
    boxes_per_cell: int = 2
    layout: Literal["cells", "darknet"] = "cells"
    lambda_coord: float = 5.0
    lambda_obj: float = 1.0
    lambda_noobj: float = 0.5
    lambda_class: float = 1.0
    rescore: bool = False  # the confidence target is the box's IoU, not 1
    predicts_sqrt: bool = False  # the network gives the square roots of the sizes

    @classmethod
    def darknet(cls, **fields: Any) -> "YOLOv1":
        """Darknet's detection layer: flat layout, square-root outputs, rescoring and halved weights."""
        shipped: dict[str, Any] = {"layout": "darknet", "predicts_sqrt": True, "rescore": True}
        shipped |= {"lambda_coord": 2.5, "lambda_obj": 0.5, "lambda_noobj": 0.25, "lambda_class": 0.5}
        return cls(**(shipped | fields))

    @property
    def grid(self) -> tuple[int, int]:
        """``(rows, columns)``."""
        size = self.grid_size
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    def _check(self) -> None:
        size: Any = self.grid_size
        holds = _is_count(size) or (_all(size, _is_count) and len(size) == 2)
        self._require("grid_size", holds, "a positive integer or (rows, columns)")
        holds = _is_count(self.boxes_per_cell) and self.boxes_per_cell <= MAX_ANCHORS
        self._require("boxes_per_cell", holds, f"an integer from 1 to {MAX_ANCHORS}")
        self._require("layout", self.layout in ("cells", "darknet"), '"cells" or "darknet"')


@dataclass(frozen=True)
class YOLOv2(Head):
    """``pred`` is ``[N, A(5 + C), H, W]``: darknet's region layer, and YOLO9000 when ``tree`` is given."""

    num_classes: int = 20
    anchors: Anchors = _VOC_ANCHORS
    stride: int = 32
    tree: Sequence[int] | None = None  # each class's parent, -1 for a root
    ignore_threshold: float = 0.6
    lambda_coord: float = 1.0
    lambda_obj: float = 5.0
    lambda_noobj: float = 1.0
    lambda_class: float = 1.0
    rescore: bool = True
    softmax: bool = True  # otherwise classes are independent logistics
    lambda_prior: float = 0.01  # pulls boxes without an object to their anchors ...
    prior_images: int = 12800  # ... while `seen` is below this
    tree_threshold: float = 0.5  # `detect` descends the tree while it is more certain than this

    @property
    def masks(self) -> Masks:
        return (tuple(range(len(self.anchors))),)

    @property
    def strides(self) -> Sequence[int]:
        return (self.stride,)

    def _check(self) -> None:
        self._check_anchors(self.anchors)
        self._check_fractions("ignore_threshold", "tree_threshold")
        self._require("stride", _is_count(self.stride), "a positive integer")
        holds = isinstance(self.prior_images, int) and 0 <= self.prior_images < 2**63
        self._require("prior_images", holds, "an integer, 0 or more")
        if self.tree is not None:
            holds = (
                _all(self.tree, lambda parent: _is_count(parent, -1)) and len(self.tree) == self.num_classes
            )
            holds = holds and all(parent < node for node, parent in enumerate(self.tree))
            self._require("tree", holds, f"{self.num_classes} parents, each -1 or an earlier class")
            self._require("softmax", self.softmax, "True with a tree")


@dataclass(frozen=True)
class YOLOv3(Head):
    """``pred`` is a list of ``[N, A(5 + C), H, W]``, one a level: darknet's yolo layers."""

    anchors: Anchors = _COCO_ANCHORS
    masks: Masks = ((6, 7, 8), (3, 4, 5), (0, 1, 2))
    strides: Sequence[int] = (32, 16, 8)
    ignore_threshold: float = 0.7
    truth_threshold: float = 1.0  # a box above this IoU with an object is a positive too; 1 turns it off

    def _check(self) -> None:
        self._check_levels(self.anchors, self.masks, self.strides)
        self._check_fractions("ignore_threshold", "truth_threshold")


@dataclass(frozen=True)
class YOLOv5(Head):
    """``pred`` is a list of ``[N, A, H, W, 5 + C]``, one a level."""

    anchors: Anchors = _COCO_ANCHORS
    masks: Masks = ((0, 1, 2), (3, 4, 5), (6, 7, 8))
    strides: Sequence[int] = (8, 16, 32)
    anchor_threshold: float = 4.0  # a box matches an anchor if no side differs by this factor
    lambda_box: float = 0.05
    lambda_obj: float = 1.0
    lambda_class: float = 0.5
    balance: Sequence[float] | None = None  # each level's objectness weight; None takes YOLOv5's
    iou_ratio: float = 1.0  # the objectness target is 1 - iou_ratio + iou_ratio * CIoU
    label_smoothing: float = 0.0
    obj_pos_weight: float = 1.0
    class_pos_weight: float = 1.0
    focal_gamma: float = 0.0  # 0 turns the focal factor off
    focal_alpha: float = 0.25

    @property
    def level_weights(self) -> Sequence[float]:
        """``balance``, with its default filled in."""
        if self.balance is not None:
            return self.balance
        return (
            (4.0, 1.0, 0.4) if len(self.strides) == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)[: len(self.strides)]
        )

    def _check(self) -> None:
        self._check_levels(self.anchors, self.masks, self.strides)
        self._check_fractions("iou_ratio", "label_smoothing", "focal_alpha")
        holds = _all(self.level_weights, _is_weight) and len(self.level_weights) == len(self.strides)
        self._require("balance", holds, f"{len(self.strides)} weights, one a level")


@dataclass(frozen=True)
class YOLOv8(Head):
    """``pred`` is ``(boxes [N, 4R, A], scores [N, C, A])``: YOLOv8, 11, and with ``reg_max=1`` YOLO26."""

    strides: Sequence[int] = (8, 16, 32)
    reg_max: int = 16
    top_k: int = 10
    top_k2: int | None = None  # a second limit, after contested points are settled; 1 in one-to-one branches
    alpha: float = 0.5  # a point's metric is score ** alpha * CIoU ** beta
    beta: float = 6.0
    lambda_box: float = 7.5
    lambda_class: float = 0.5
    lambda_distance: float = 1.5
    class_weights: Sequence[float] | None = None
    widen_below: float | None = None  # see `widening`

    @property
    def widening(self) -> tuple[float, float]:
        """``(below, to)`` in pixels: a side under ``below`` looks for points as if it were ``to`` long.

        Both are the second stride by default. Ultralytics 8.4.0 has ``widen_below=8``, and 8.3 has 0.
        """
        to = self.strides[min(1, len(self.strides) - 1)]
        return (to if self.widen_below is None else self.widen_below, to)

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "class", "distance")

    def _check(self) -> None:
        self._check_strides(self.strides)
        self._require("reg_max", _is_count(self.reg_max), "a positive integer")
        self._require("top_k", _is_count(self.top_k), "a positive integer")
        self._require("top_k2", self.top_k2 is None or _is_count(self.top_k2), "None or a positive integer")
        self._require("beta", self.beta > 0, "positive")
        self._require("widen_below", _is_weight(self.widening[0]), "None or a size in pixels")
        weights = self.class_weights
        holds = weights is None or (_all(weights, _is_weight) and len(weights) == self.num_classes)
        self._require("class_weights", holds, f"None or {self.num_classes} weights")


@dataclass(frozen=True)
class YOLOX(Head):
    """``pred`` is a list of ``[N, 5 + C, H, W]``, one a level."""

    strides: Sequence[int] = (8, 16, 32)
    use_l1: bool = False
    center_radius: float = 1.5  # in strides: how near a box's centre its candidates lie
    top_k: int = 10  # a box takes as many points as its `top_k` best IoUs add up to
    iou_cost: float = 3.0
    lambda_box: float = 5.0

    @property
    def terms(self) -> tuple[str, ...]:
        return ("box", "objectness", "class", "distance") if self.use_l1 else ("box", "objectness", "class")

    def _check(self) -> None:
        self._check_strides(self.strides)
        self._require("top_k", _is_count(self.top_k), "a positive integer")


_HEADS: dict[str, type[Head]] = {
    head.__name__: head for head in (YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, YOLOX)
}


def from_spec(spec: str) -> Head:
    """The head whose ``spec`` this is."""
    try:
        kind, fields = ast.literal_eval(spec)
        return _HEADS[kind](**dict(fields))
    except (SyntaxError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"expected a head's .spec, got {spec!r:.200}: {error}") from error
