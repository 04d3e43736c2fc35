"""What every head declares. The rest of the package works through these members alone."""

import ast
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import SymInt, Tensor

from yolo_fast.geometry import Geometry, Level, Prediction, Shape, check_image_size, check_shapes, show
from yolo_fast.heads.checks import is_literal, is_weight, plain, require, require_counts

# Nearly every box is background. A score's logit starts here, which spares the first steps a huge loss.
RARE = math.log(0.01 / 0.99)

_CLASSES: dict[str, type["Head"]] = {}  # by the name that a spec gives them


@dataclass(frozen=True)
class Head:
    """What a detector's output means: its layout, its box coding and the weights of its loss.

    A head is a frozen dataclass. Lists and arrays are accepted for tuples. ``spec`` is the head as text, as
    the torch ops and checkpoints take it.

    A subclass of a built-in head follows that head's rules, and may add fields. A head with rules of its own
    sets ``kind`` and ``terms``, defines ``grids`` and ``shapes``, and is given to ``reference.register``.

    Fields:
        num_classes: C, without a background class.
    """

    spec: str = field(init=False, repr=False, compare=False)
    num_classes: int = 80

    kind: ClassVar[str]  # the name under which its reference and its kernels are registered
    columns: ClassVar[tuple[str, ...]] = ("image", "class", "cx", "cy", "w", "h")  # of a target row
    extra_targets: ClassVar[tuple[str, ...]] = ()  # keywords of yolo_loss, of which it needs one
    box_columns: ClassVar[int] = 4  # of a decoded box: xyxy, or 5 for (cx, cy, w, h, angle)
    sums_over_images: ClassVar[bool] = False  # its terms are as reduction="sum" gives them, not as "mean"
    # Its paper's learning rate, and the shares of the run at which that is divided by 10.
    paper_schedule: ClassVar[tuple[float, tuple[float, ...]] | None] = None
    pretraining_scale: ClassVar[int] = 1  # its paper ends pre-training on images this many times larger
    _spec_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        name = vars(cls).get("kind", f"{cls.__module__}.{cls.__qualname__}")
        # Plans are cached by spec, so a class that is defined again, as in a notebook, needs a new name.
        cls._spec_name = f"{name}#{len(_CLASSES)}" if name in _CLASSES else name
        _CLASSES[cls._spec_name] = cls

    def __post_init__(self) -> None:
        if not hasattr(self, "kind"):
            raise TypeError(f"{type(self).__name__} has no kind: a head must be one such as YOLOv1()")
        declared = [each for each in dataclasses.fields(self) if each.init]
        for each in declared:
            value = plain(getattr(self, each.name))
            object.__setattr__(self, each.name, value)
            if isinstance(each.default, bool):
                require(self, each.name, isinstance(value, bool), "True or False")
            elif isinstance(each.default, float) and _is_built_in(type(self), each.name):
                require(self, each.name, is_weight(value), "a finite number, 0 or more")
        require_counts(self, "num_classes")
        self.check()
        values = tuple((each.name, getattr(self, each.name)) for each in declared)
        for name, value in values:
            require(self, name, is_literal(value), "None, a finite number, a string or a list of these")
        object.__setattr__(self, "spec", repr((self._spec_name, values)))

    def check(self) -> None:
        """Raise a ``ValueError`` if a field is out of its range."""

    def with_fields(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        unknown = fields.keys() - {each.name for each in dataclasses.fields(self) if each.init}
        if unknown:
            raise ValueError(f"{self.kind} has no {', '.join(sorted(unknown))}")
        return dataclasses.replace(self, **fields)

    def without_unused_anchors(self) -> Self:
        """A head with the same boxes, without the anchors that are on no level."""
        return self

    @classmethod
    def variants(cls) -> list[Self]:
        """The published heads of this kind whose rules differ from the default's."""
        return []

    def _missing(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}")

    # The prediction

    @property
    def grids(self) -> Sequence[tuple[int, int]]:
        """``(boxes per cell, stride)`` for each level."""
        raise self._missing("grids")

    @property
    def anchor_sizes(self) -> Sequence[Sequence[float]]:
        """The ``anchors`` field, or nothing in a head without one."""
        return ()

    def geometry(self, batch: int, image_size: Shape | None) -> Geometry:
        """The grids on images of this size. A grid covers the image, so its size is rounded up."""
        if image_size is None:
            raise ValueError(f"{self.kind} needs image_size=(height, width) here")
        height, width = check_image_size(image_size)
        levels = [
            Level(boxes, (height + stride - 1) // stride, (width + stride - 1) // stride)
            for boxes, stride in self.grids
        ]
        return Geometry(batch, (height, width), tuple(levels))

    def shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        """The shapes of ``pred``."""
        raise self._missing("shapes")

    def allowed_shapes(self, geometry: Geometry, given: Sequence[Shape]) -> list[tuple[int, ...]]:
        """``shapes``, with any optional tensors and free sizes as they are ``given``."""
        return self.shapes(geometry)

    def geometry_of(self, shapes: Sequence[Shape], image_size: Shape | None) -> Geometry:
        """Check the shapes of ``pred``, and give its geometry."""
        geometry = self.geometry(shapes[0][0] if shapes and shapes[0] else 0, image_size)
        name = f"pred for {self.kind} at image_size {geometry.image_size}"
        check_shapes(name, shapes, self.allowed_shapes(geometry, shapes))
        return geometry

    def sample(self, geometry: Geometry, generator: torch.Generator) -> list[Tensor]:
        """A random ``pred``, with values of the size that a network gives."""
        return [torch.randn(shape, generator=generator) for shape in self.shapes(geometry)]

    # The targets

    @property
    def has_encoding(self) -> bool:
        """Whether ``encode_targets`` works: not where the targets depend on the prediction."""
        return False

    def encoded_shapes(self, geometry: Geometry) -> list[tuple[int, ...]]:
        """The shapes of what ``encode_targets`` gives."""
        raise self._missing("encoded_shapes")

    def as_encoding(self, tensors: list[Tensor]) -> Tensor | list[Tensor]:
        """The form in which ``encode_targets`` gives its tensors."""
        return tensors

    def encoding_geometry(self, batch: int, image_size: Shape | None) -> Geometry:
        """Check the arguments of ``encode_targets``, and give its geometry."""
        if not self.has_encoding:
            raise ValueError(f"this {self.kind} has no target encoding: give yolo_loss the {self.row_layout}")
        if not isinstance(batch, int | SymInt) or batch < 0:
            raise ValueError(f"batch_size must be an integer, 0 or more, got {batch!r}")
        return self.geometry(batch, image_size)

    @property
    def row_layout(self) -> str:
        """The target rows in words, for messages."""
        return f"rows [T, {len(self.columns)}] of ({', '.join(self.columns)})"

    def is_encoded(self, geometry: Geometry, shapes: Sequence[Shape]) -> bool:
        """Check the shapes of ``targets``, and say whether they are an encoding rather than rows."""
        if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] == len(self.columns):
            return False
        if not self.has_encoding:
            raise ValueError(
                f"this {self.kind} has no target encoding: targets must be {self.row_layout}, "
                f"got {show(shapes)}"
            )
        self._check_encoded(f"targets, unless they are {self.row_layout},", geometry, shapes)
        return True

    def _check_encoded(self, name: str, geometry: Geometry, shapes: Sequence[Shape]) -> None:
        check_shapes(name, shapes, self.encoded_shapes(geometry))

    def pack_extras(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """The tensors that follow the rows in a kernel's ``targets``, from one of ``extra_targets``."""
        return list(given.values())

    def check_extras(self, geometry: Geometry, rows: int, extras: Sequence[Tensor]) -> None:
        """Check the shapes and types of what ``pack_extras`` gave, beside so many rows."""
        raise self._missing("check_extras")

    def extra_coordinates(self, extras: Sequence[Tensor]) -> Tensor | None:
        """``[T, any]``: the extra targets' normalised coordinates, which are checked as a row's are."""
        return None

    def sample_targets(
        self, rows: Tensor, geometry: Geometry, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Random rows and extra targets for this head, around ``rows [T, 6]``."""
        return rows, {}

    # The loss

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the terms of its loss."""
        raise self._missing("terms")

    @property
    def has_assignment(self) -> bool:
        """Whether ``assign`` works: each point is matched to at most one object, with a weight."""
        return False

    @property
    def assigns_by_extras(self) -> bool:
        """Whether ``assign`` needs the extra targets too."""
        return False

    @property
    def prior_phase(self) -> int:
        """For how many training images its loss depends on ``seen``."""
        return 0

    @property
    def loss_extensions(self) -> tuple[str, ...]:
        """The fields in use that its kind did not have at first, which a backend's loss may lack."""
        return ()

    def saved_size(self, geometry: Geometry) -> int:
        """How many int32 its kernels keep for the backward pass."""
        raise self._missing("saved_size")

    def kernel_table(self) -> Tensor | None:
        """The fields that are too long for a kernel's arguments, as one tensor on the CPU."""
        return None

    # The end of a network

    @property
    def fixed_grid(self) -> tuple[int, int] | None:
        """``(rows, columns)``, if the grid is the same for any image size. It then has no strides."""
        return None

    @property
    def is_flat(self) -> bool:
        """Whether ``pred`` is one vector per image, whatever the shape of the network's output."""
        return False

    def channels(self, level: int) -> tuple[int, int]:
        """``(slots, box)``: a level's output has so many slots, each of ``box`` channels and the classes."""
        raise self._missing("channels")

    def first_bias(self, level: int) -> Tensor:
        """``[slots, box + C]``: the bias that a level's output starts with."""
        raise self._missing("first_bias")

    def as_prediction(self, levels: Sequence[Tensor]) -> Prediction:
        """``pred``, from each level's output ``[N, channels, rows, columns]``."""
        raise self._missing("as_prediction")


def _is_built_in(cls: type[Head], name: str) -> bool:
    """Whether a field comes from this package. A float of a user's own may have any sign."""
    return any(name in vars(base) and base.__module__.startswith(__package__) for base in cls.__mro__)


def check_head(head: Head) -> None:
    if not isinstance(head, Head):
        raise TypeError(f"head must be a head such as YOLOv1(), got {head!r:.100}")


def from_spec(spec: str) -> Head:
    """The head whose ``spec`` this is. The class of a head from outside the package must be imported."""
    try:
        name, fields = ast.literal_eval(spec)
        cls = _CLASSES.get(name) or _CLASSES.get(name.partition("#")[0])
        if cls is None:
            raise ValueError(f"there is no head {name!r:.100}: import the module that defines it first")
        return cls(**dict(fields))
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"expected a head's .spec, got {spec!r:.200}: {error}") from error
