"""The networks by name. Their layers come in the order of darknet's weight files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from yolo_fast.geometry import check_image_size
from yolo_fast.heads import Head, YOLOv1, YOLOv2, YOLOv3, YOLOv8
from yolo_fast.models import backbones
from yolo_fast.models.layers import (
    AveragePool,
    Backbone,
    Conv,
    Dropout,
    Feature,
    Layer,
    Linear,
    Mark,
    MaxPool,
    Output,
    Part,
    Reorg,
    Route,
    Shape,
    Shortcut,
    Upsample,
)
from yolo_fast.models.network import Network, trace

BACKBONE = Mark("backbone")
POOL = MaxPool()


class Recipe(NamedTuple):
    """What ``build`` makes a named network from."""

    layers: Sequence[Layer]
    head: Head
    image_size: tuple[int, int]


def output() -> list[Layer]:
    """A level of the head, from a linear 1 x 1 convolution."""
    return [_predict("all"), Output()]


def decoupled(box: Sequence[Layer], classes: Sequence[Layer]) -> list[Layer]:
    """A level of the head whose boxes and classes each have a branch, as in YOLOv8 and YOLOX."""
    return [
        Mark("fork"), *box, _predict("box"), Mark("box"),
        Route(("fork",)), *classes, _predict("class"),
        Route(("box", -1)), Output(),
    ]  # fmt: skip


def _predict(part: Part) -> Conv:
    return Conv(part, 1, batch_norm=False, activation="linear")


def _dense_output() -> list[Layer]:
    return [Linear("all", activation="linear"), Output()]


def _pooled(*widths: int) -> list[Layer]:
    return [layer for width in widths for layer in (Conv(width), POOL)]


def _squeezed(width: int, repeats: int = 1) -> list[Layer]:
    return [Conv(width // 2, 1), Conv(width)] * repeats


def _residual_stage(width: int, repeats: int) -> list[Layer]:
    return [Conv(width, stride=2), *[*_squeezed(width), Shortcut((-1, -3))] * repeats]


def _light_stage(width: int) -> list[Layer]:
    return [Conv(width, stride=2), *_squeezed(width), Shortcut((-1, -3))]


def _top_down(width: int, lateral: str) -> list[Layer]:
    """Adds the last output, at twice its resolution, to a finer stage's."""
    return [Conv(width, 1), Upsample(), Shortcut((-1, lateral)), Conv(width)]


def _v3_level(width: int) -> list[Layer]:
    return [*_squeezed(2 * width, 2), Conv(width, 1), Mark("tap"), Conv(2 * width), *output()]


def _finer(width: int, lateral: str) -> list[Layer]:
    return [Route(("tap",)), Conv(width, 1), Upsample(), Route((-1, lateral))]


# fmt: off
_V1 = [
    Conv(64, 7, 2), POOL, Conv(192), POOL, *_squeezed(256), *_squeezed(512), POOL,
    *_squeezed(512, 4), *_squeezed(1024), POOL, *_squeezed(1024, 2), BACKBONE,
    Conv(1024), Conv(1024, stride=2), Conv(1024), Conv(1024), Linear(4096), Dropout(), *_dense_output(),
]
_TINY_V1_BACKBONE = [*_pooled(16, 32, 64, 128, 256, 512), Conv(1024), BACKBONE]
# The paper gives Fast YOLO nine convolutions but not their widths, so these continue the tiny backbone's.
_FAST = [
    *_TINY_V1_BACKBONE, Conv(1024), Conv(1024),
    Linear(256, activation="linear"), Linear(4096), Dropout(), *_dense_output(),
]
_TINY_V1 = [*_TINY_V1_BACKBONE, Conv(256), *_dense_output()]
_V2 = [
    *_pooled(32, 64), Conv(128), *_squeezed(128), POOL, Conv(256), *_squeezed(256), POOL,
    Conv(512), *_squeezed(512, 2), Mark("p4"), POOL, Conv(1024), *_squeezed(1024, 2), BACKBONE,
    Conv(1024), Conv(1024), Mark("p5"),
    Route(("p4",)), Conv(64, 1), Reorg(), Route((-1, "p5")), Conv(1024), *output(),
]
_TINY_BACKBONE = [
    *_pooled(16, 32, 64, 128), Conv(256), Mark("p4"), POOL, Conv(512), MaxPool(stride=1),
    Conv(1024), BACKBONE,
]
_TINY_V2 = [*_TINY_BACKBONE, Conv(1024), *output()]
_V3 = [
    Conv(32), *_residual_stage(64, 1), *_residual_stage(128, 2), *_residual_stage(256, 8), Mark("p3"),
    *_residual_stage(512, 8), Mark("p4"), *_residual_stage(1024, 4), BACKBONE,
    *_v3_level(512), *_finer(256, "p4"), *_v3_level(256), *_finer(128, "p3"), *_v3_level(128),
]
_TINY_V3 = [
    *_TINY_BACKBONE, Conv(256, 1), Mark("tap"), Conv(512), *output(),
    *_finer(128, "p4"), Conv(256), *output(),
]
# The small networks are shaped for a CPU: few channels at high resolution, and no depthwise convolutions.
_SMALL_BACKBONE = [
    Conv(32, 6, 4, padding=1), *_light_stage(48), Mark("p3"), *_light_stage(96), Mark("p4"),
    *_light_stage(192), BACKBONE,
]
_SMALL_V1 = [*_SMALL_BACKBONE, *_top_down(96, "p4"), Conv(96), *output()]
_SMALL_V8 = [
    *_SMALL_BACKBONE, Mark("p5"), *_top_down(96, "p4"), Mark("n4"), *_top_down(48, "p3"), Conv(48), *output(),
    Route(("n4",)), Conv(96), *output(), Route(("p5",)), Conv(96), *output(),
]
_TINY_V2_HEAD = YOLOv2(
    anchors=((34.56, 38.08), (109.44, 141.12), (212.16, 364.16), (301.44, 163.52), (531.84, 336.64)),
)
_TINY_V3_HEAD = YOLOv3(
    anchors=((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)),
    masks=((3, 4, 5), (0, 1, 2)), strides=(32, 16),
)
# fmt: on

NETWORKS = {
    "yolov1": Recipe(_V1, YOLOv1(), (448, 448)),
    "fast-yolo": Recipe(_FAST, YOLOv1(), (448, 448)),
    "yolov1-tiny": Recipe(_TINY_V1, YOLOv1(), (448, 448)),
    "yolov1-small": Recipe(_SMALL_V1, YOLOv1(rescore=True, predicts_sqrt=True), (320, 320)),
    "yolov2": Recipe(_V2, YOLOv2(), (416, 416)),
    "yolov2-tiny": Recipe(_TINY_V2, _TINY_V2_HEAD, (416, 416)),
    "yolov3": Recipe(_V3, YOLOv3(), (416, 416)),
    "yolov3-tiny": Recipe(_TINY_V3, _TINY_V3_HEAD, (416, 416)),
    "yolov8-small": Recipe(_SMALL_V8, YOLOv8(), (320, 320)),
}


def build(
    name: str,
    num_classes: int | None = None,
    *,
    image_size: Sequence[int] | None = None,
    batch_norm: bool = True,
    backbone: str | None = None,
    **head_fields: Any,
) -> Network:
    """The detector of this name, untrained. ``head_fields``, such as ``anchors``, change its head.

    ``backbone`` is the name of a timm model, which takes the place of the network's own backbone.
    """
    layers, head, usual_size = _recipe(name, batch_norm)
    if backbone is not None:
        layers = _on_timm_backbone(layers, Shape(3, *usual_size), backbone, batch_norm)
    size = usual_size if image_size is None else check_image_size(image_size)
    if num_classes is not None:
        head_fields["num_classes"] = num_classes
    if head.fixed_grid and not any(isinstance(layer, Linear) for layer in layers):
        *_, last = trace(layers, head, Shape(3, *size))
        head_fields.setdefault("grid_size", last.output[1:])
    return Network(layers, head.with_fields(**head_fields), size)


def build_classifier(
    name: str, num_classes: int, *, image_size: Sequence[int] = (224, 224), batch_norm: bool = True
) -> Network:
    """The backbone of the detector of this name, then an average pool and one linear layer.

    The detector takes the trained weights with ``detector.copy_weights(classifier)``.
    """
    layers = _recipe(name, batch_norm).layers
    backbone = layers[: layers.index(BACKBONE)]
    return Network([*backbone, AveragePool(), Linear(num_classes, activation="linear")], None, image_size)


def _on_timm_backbone(layers: Sequence[Layer], image: Shape, name: str, batch_norm: bool) -> list[Layer]:
    """Each stage that later layers read becomes timm's map of that stride, brought to the same width."""
    end = layers.index(BACKBONE) + 1
    steps = zip(layers[:end], trace(layers[:end], None, image), strict=True)
    needed = {BACKBONE.name, *(source for layer in layers[end:] for source in layer.reads)}
    stages = [(x, step.output) for x, step in steps if isinstance(x, Mark) and x.name in needed]
    strides = [image.rows // shape.rows for _, shape in stages]
    mean, std, maps = backbones.summarise(name)
    if not maps.keys() >= set(strides):
        raise ValueError(
            f"this network needs feature maps [N, C, H / stride, W / stride] at strides {strides}, "
            f"and the backbone {name} has them at {sorted(maps) or 'none'}"
        )
    start: list[Layer] = [Backbone(name, tuple(maps[stride][0] for stride in strides), mean, std)]
    for index, ((mark, shape), stride) in enumerate(zip(stages, strides, strict=True)):
        feature = Feature((0,), index, maps[stride][1], stride)
        start += [feature, Conv(shape.channels, 1, batch_norm=batch_norm), mark]
    return [*start, *layers[end:]]


def _recipe(name: str, batch_norm: bool) -> Recipe:
    if name not in NETWORKS:
        raise ValueError(f"there is no network {name!r}: choose from {', '.join(NETWORKS)}")
    recipe = NETWORKS[name]
    if batch_norm:
        return recipe
    layers = [replace(x, batch_norm=False) if isinstance(x, Conv) else x for x in recipe.layers]
    return recipe._replace(layers=layers)
