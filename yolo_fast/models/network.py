"""A list of layers as a module."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolo_fast import geometry
from yolo_fast.heads import Head, from_spec
from yolo_fast.models import outputs
from yolo_fast.models.layers import KINDS, Backbone, Layer, Linear, Mark, Output, Shape, Upsample, Weighted

IMAGE = -1  # the position of a network's input
MAX_LAYERS = 2**14


class Step(NamedTuple):
    """A layer in its place."""

    sources: tuple[int, ...]  # positions
    input: Shape  # of the first source
    output: Shape
    level: int  # the level of the head that it leads to


class LayerError(ValueError):
    """A layer does not fit its inputs."""

    def __init__(self, position: int, layer: Layer, reason: str) -> None:
        super().__init__(f"layer {position} ({type(layer).__name__}): {reason}")
        self.position, self.reason = position, reason


def trace(layers: Sequence[Layer], head: Head | None, image: Shape) -> Iterator[Step]:
    """Follow the shapes through ``layers``, without allocating anything."""
    shapes = {IMAGE: image}
    marks: dict[str, int] = {}
    level = 0
    for position, layer in enumerate(layers):
        try:
            sources = tuple(_position(source, position, marks) for source in layer.reads)
            if isinstance(layer, Weighted) and isinstance(layer.filters, str):
                if head is None:
                    raise ValueError("it takes its filters from a head, and there is none")
                dense = isinstance(layer, Linear)
                layer = replace(layer, filters=outputs.filters(head, level, layer.filters, dense))
            shapes[position] = layer.shape([shapes[source] for source in sources])
            if math.prod(shapes[position]) >= 2**31:
                raise ValueError(f"its output of {shapes[position]} has 2^31 values or more")
        except ValueError as error:
            raise LayerError(position, layer, str(error)) from None
        yield Step(sources, shapes[sources[0]], shapes[position], level)
        if isinstance(layer, Mark):
            marks[layer.name] = position
        level += isinstance(layer, Output)


def count_weights(layers: Sequence[Layer], steps: Iterable[Step]) -> int:
    """The values that these layers would hold, or up to 2.5 times as many, without allocating them."""
    return sum(abs(x.weights(step.input, step.output)) for x, step in zip(layers, steps, strict=True))


class Network(nn.Module):
    """Turns RGB images ``[N, 3, H, W]`` in [0, 1] into the ``pred`` of ``head``.

    ``image_size`` is the ``(height, width)`` that it is meant for. Without a head it is a classifier, and
    gives logits ``[N, C]``. ``epsilon`` is that of its batch norms. With ``channels=1`` it turns RGB grey.
    ``letterbox`` says how it was trained to see an image of another shape: padded, or else stretched.
    ``diou_beta`` is the exponent of the DIoU NMS that it is meant to be used with; None for plain NMS.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        head: Head | None,
        image_size: Sequence[int],
        channels: int = 3,
        epsilon: float = 1e-5,
        letterbox: bool = True,
        diou_beta: float | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, got {epsilon}")
        if diou_beta is not None and not 0 < diou_beta < math.inf:
            raise ValueError(f"diou_beta must be None or above 0, got {diou_beta}")
        self.layers, self.head, self.channels, self.epsilon = tuple(layers), head, channels, epsilon
        self.letterbox, self.diou_beta = letterbox, diou_beta
        self.image_size = geometry.check_image_size(image_size)
        self.steps = tuple(trace(layers, head, Shape(channels, *self.image_size)))
        self._levels = [position for position, layer in enumerate(layers) if isinstance(layer, Output)]
        if head is not None:
            _check_levels(head, [self.steps[position].output for position in self._levels], self.image_size)
        self._kept = {s for at, step in enumerate(self.steps) for s in step.sources if s != at - 1}
        self._kept.update(self._levels)
        self._merged_stride = _merged_stride(self.layers, self.steps)
        self.blocks = nn.ModuleList(map(self._build, self.layers, self.steps))
        for layer, block in zip(self.layers, self.blocks, strict=True):
            for module in () if isinstance(layer, Backbone) else block.modules():  # timm's have their own
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.eps = epsilon

    @property
    def size_multiple(self) -> int | None:
        """What the sides of an input must be multiples of; None if only ``image_size`` will do."""
        if self.head is None:
            return 1
        if self.head.fixed_grid:
            return None
        return math.lcm(*(stride for _, stride in self.head.grids), self._merged_stride)

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Those of its timm backbone, if it has one."""
        pairs = zip(self.layers, self.blocks, strict=True)
        return [p for layer, block in pairs if isinstance(layer, Backbone) for p in block.parameters()]

    @property
    def nms_options(self) -> dict[str, Any]:
        """The options of ``ops.detect`` that it is meant to be used with."""
        return {} if self.diou_beta is None else {"overlap": "diou", "diou_beta": self.diou_beta}

    def forward(self, images: Tensor) -> geometry.Prediction:
        self._check_images(images)
        if images.shape[1] != self.channels:
            red, green, blue = images.split(1, dim=1)
            images = 0.299 * red + 0.587 * green + 0.114 * blue  # as OpenCV, which darknet reads with
        x, kept = images, {IMAGE: images}
        for position, block in enumerate(self.blocks):
            x = block(*[x if s == position - 1 else kept[s] for s in self.steps[position].sources])
            if position in self._kept:
                kept[position] = x
        if self.head is None:
            return x.flatten(1)
        return self.head.as_prediction([kept[position] for position in self._levels])

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as data that ``torch.load(weights_only=True)`` and JSON can carry."""
        return {
            "layers": [{"kind": type(layer).__name__, **asdict(layer)} for layer in self.layers],
            "head": None if self.head is None else self.head.spec,
            "image_size": self.image_size,
            "channels": self.channels,
            "epsilon": self.epsilon,
            "letterbox": self.letterbox,
            "diou_beta": self.diou_beta,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any], *, weights: int | None = None) -> "Network":
        """A network with fresh weights, from what ``describe`` gave.

        ``weights`` is how many values there are to fill it with: a far larger network is refused unbuilt.
        """
        try:
            if len(description["layers"]) > MAX_LAYERS:
                raise ValueError(f"a description may have {MAX_LAYERS:,} layers")
            layers = [_layer(**fields) for fields in description["layers"]]
            head = None if description["head"] is None else from_spec(description["head"])
            size, channels, epsilon = (description[key] for key in ("image_size", "channels", "epsilon"))
            letterbox, diou_beta = description.get("letterbox", True), description.get("diou_beta")
            steps = trace(layers, head, Shape(channels, *geometry.check_image_size(size)))
            if weights is not None and (needed := count_weights(layers, steps)) > 3 * weights:
                raise ValueError(f"its layers need about {needed:,} weights, but it holds {weights:,}")
            return cls(layers, head, size, channels, epsilon, letterbox, diou_beta)
        except (KeyError, TypeError) as error:
            raise ValueError(f"not the description of a network: {error!r}") from error

    def with_head(self, **fields: Any) -> "Network":
        """A copy to fine-tune, with these fields of the head changed: ``with_head(num_classes=3)``."""
        if self.head is None:
            raise ValueError("a classifier has no head: build a detector and call its copy_weights")
        copy = Network(
            self.layers,
            self.head.with_fields(**fields),
            self.image_size,
            self.channels,
            self.epsilon,
            self.letterbox,
            self.diou_beta,
        )
        copy.to(next(self.parameters())).copy_weights(self)
        return copy.train(self.training)

    @torch.no_grad()
    def copy_weights(self, source: "Network") -> int:
        """Take the weights of the layers that both networks begin with, and say how many layers had some.

        An output layer for another number of classes gives its box and objectness channels.
        """
        copied = 0
        for position, (layer, theirs) in enumerate(zip(self.layers, source.layers, strict=False)):
            if layer != theirs:
                break
            states = [network.blocks[position].state_dict().values() for network in (self, source)]
            tensors = list(zip(*states, strict=True))
            if getattr(layer, "filters", None) == "all" and not isinstance(layer, Linear):
                tensors = self._common_channels(source, self.steps[position].level, tensors)
            if tensors and all(a.shape == b.shape for a, b in tensors):
                copied += 1
                for a, b in tensors:
                    a.copy_(b)
        if not copied:
            raise ValueError(
                f"the networks share no weights: one begins with {self.layers[0]}, the other with "
                f"{source.layers[0]}"
            )
        return copied

    def _common_channels(
        self, source: "Network", level: int, tensors: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        assert self.head is not None
        assert source.head is not None
        count, box = self.head.channels(level)
        if self.head.kind != source.head.kind or (count, box) != source.head.channels(level):
            return []
        if self.head.num_classes == source.head.num_classes:
            return tensors
        return [
            (a.unflatten(0, (count, -1))[:, :box], b.unflatten(0, (count, -1))[:, :box])
            for a, b in tensors
            if a.dim()
        ]

    def _build(self, layer: Layer, step: Step) -> nn.Module:
        block = layer.build(step.input, step.output)
        if self.head is not None and isinstance(layer, Weighted) and isinstance(layer.filters, str):
            bias = [tensor for name, tensor in block.state_dict().items() if name.endswith("bias")][-1]
            bias.copy_(outputs.first_bias(self.head, step.level, layer.filters, isinstance(layer, Linear)))
        return block

    def _check_images(self, images: Tensor) -> None:
        shape, multiple = images.shape, self.size_multiple
        if multiple is None:
            fits = shape[2:] == self.image_size
        else:
            fits = len(shape) == 4 and shape[2] % multiple == 0 and shape[3] % multiple == 0
        if not fits or (shape[1] != self.channels and (shape[1], self.channels) != (3, 1)):
            sides = f"H and W multiples of {multiple}" if multiple else f"(H, W) = {self.image_size}"
            raise ValueError(f"images must be [N, {self.channels}, H, W] with {sides}, got {list(shape)}")


def _position(source: int | str, position: int, marks: dict[str, int]) -> int:
    found = marks.get(source) if isinstance(source, str) else source + position * (source < 0)
    if found is None or not (0 <= found < position or source == -1):
        raise ValueError(f"its source {source!r} is not an earlier layer")
    return found


def _merged_stride(layers: Sequence[Layer], steps: Sequence[Step]) -> int:
    """Upsampled maps meet finer ones, and fit them only if no division on the way down left a rest."""
    strides, merged = {IMAGE: 1}, 1
    for position, (layer, step) in enumerate(zip(layers, steps, strict=True)):
        before, factor = strides[step.sources[0]], getattr(layer, "stride", 1)
        if isinstance(layer, Upsample):
            merged = math.lcm(merged, before)
        strides[position] = max(before // factor, 1) if isinstance(layer, Upsample) else before * factor
    return merged


def _layer(kind: str, **fields: Any) -> Layer:
    for name, least in {"size": 1, "stride": 1, "groups": 1, "padding": 0}.items():
        value = fields.get(name)  # torch would check these only in the first forward pass
        if value is not None and not (type(value) is int and least <= value < 2**31):
            raise ValueError(f"a {kind}'s {name} must be a whole number from {least} up, got {value!r:.60}")
    return KINDS[kind](**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()})


def _check_levels(head: Head, shapes: Sequence[Shape], image_size: tuple[int, int]) -> None:
    """Check that the network's outputs are the head's grids."""
    grids = head.geometry(1, image_size).levels
    expected = [
        Shape(outputs.filters(head, level, "all", False), grid.rows, grid.columns)
        for level, grid in enumerate(grids)
    ]
    if head.fixed_grid:
        flat = Shape(math.prod(expected[0]), 1, 1)
        if list(shapes) == [flat] or (head.is_flat and [*map(math.prod, shapes)] == [flat[0]]):
            return
    else:
        multiple = math.lcm(*(stride for _, stride in head.grids))
        if any(side % multiple for side in image_size):
            raise ValueError(f"image_size must be multiples of {multiple}, got {image_size}")
    if list(shapes) != expected:
        raise ValueError(
            f"this {head.kind} needs outputs of {', '.join(map(str, expected))}, "
            f"but the layers give {', '.join(map(str, shapes)) or 'none'}"
        )
