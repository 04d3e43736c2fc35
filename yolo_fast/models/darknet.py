"""What the sections of a darknet .cfg mean, as layers and a head."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from yolo_fast.heads import Head, YOLOv1, YOLOv2, YOLOv3
from yolo_fast.heads.darknet import MAX_SCALE_X_Y
from yolo_fast.models import layers, outputs
from yolo_fast.models.darknet_cfg import MAX_NUMBER, Section, read_sections, read_tree
from yolo_fast.models.darknet_weights import load_darknet_weights
from yolo_fast.models.layers import Layer, Shape
from yolo_fast.models.modules import ACTIVATIONS
from yolo_fast.models.network import LayerError, Network, Step, count_weights, trace

MAX_PARAMETERS = 2**29

# Darknet's builds differ in how batch norm guards its variance. This is how OpenCV runs the same files.
_EPSILON = 1e-6

_ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
}
# These steer darknet's training or its NMS, and leave the network's output alone.
_IGNORED = {
    "absolute", "beta_nms", "bias_match", "burnin_update", "classfix", "cls_normalizer",
    "counters_per_class", "delta_normalizer", "dont_update", "dontsave", "dropblock", "dropblock_size",
    "dropblock_size_abs", "focal_loss", "forced", "iou_loss", "iou_normalizer", "iou_thresh",
    "iou_thresh_kind", "jitter", "label_smooth_eps", "learning_rate", "map", "mask_scale", "max",
    "max_delta", "nms_kind", "obj_normalizer", "objectness_smooth", "onlyforward", "random", "resize",
    "smooth", "stopbackward", "train_only_bn", "uc_normalizer",
}  # fmt: skip
# These change the output at any other value.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys(["alpha", "beta", "dilation", "scale", "scale_x_y"], 1),
    **dict.fromkeys(["antialiasing", "background", "binary", "dontload", "dontloadscales", "extra"], 0),
    **dict.fromkeys(["flatten", "flipped", "log", "maxpool_depth", "new_coords", "numload", "reorg"], 0),
    **dict.fromkeys(["reverse", "softmax", "sqrt", "xnor"], 0),
    "coords": 4,
}


def load_darknet(
    cfg: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None, *, backbone_only: bool = False
) -> Network:
    """The detector that a darknet .cfg describes, in eval mode, with the values of a .weights file.

    With ``backbone_only`` the file may end after any layer, and the later layers stay fresh. A file that does
    not fit, and a layer or option that is not supported, raise a ``ValueError`` that names it.
    """
    sections = read_sections(Path(cfg))
    if not sections or _kind(sections[0]) != "net":
        raise ValueError(f"{cfg} must begin with a [net] section")
    net, *sections = sections
    image = Shape(net.integer("channels", 3), net.integer("height"), net.integer("width"))
    chain = [_layer(section) for section in sections]
    try:
        steps = list(trace(chain, None, image))
    except LayerError as error:
        raise sections[error.position].error(error.reason) from None
    ends = [position for position, layer in enumerate(chain) if isinstance(layer, layers.Output)]
    if not ends:
        raise ValueError(f"{cfg} is not a detector: it has no [yolo], [region] or [detection] section")
    head = _head([sections[end] for end in ends], [steps[end].output for end in ends], image)
    for section, step in zip(sections, steps, strict=True):
        section.refuse_others(_IGNORED, _NEUTRAL)
        if any(source >= 0 and isinstance(chain[source], layers.Output) for source in step.sources):
            raise section.error("reading the output of a detection layer is not supported")
    for end in ends:
        if _kind(sections[end]) == "yolo" and sections[end].flag("new_coords"):
            chain[end - 1] = _giving_logits(chain[end - 1], end, sections[end], steps)
        chain[end - 1] = _sized_by_head(chain[end - 1], sections[end], steps[end], head)

    if count_weights(chain, steps) > MAX_PARAMETERS:
        raise ValueError(f"{cfg} describes more than {MAX_PARAMETERS:,} parameters")
    network = Network(
        chain,
        head,
        image[1:],
        image.channels,
        _EPSILON,
        net.flag("letter_box"),
        _diou_beta(sections[ends[-1]]),
    )
    if weights is not None:
        load_darknet_weights(network, weights, backbone_only=backbone_only)
    return network.eval()


def _diou_beta(last: Section) -> float | None:
    """The last detection layer's NMS holds for all. To darknet, an unknown kind is plain NMS."""
    kind = last.text("nms_kind") if last.name == "yolo" else None
    if kind == "diounms":
        if (beta := last.number("beta_nms", 0.6)) == 0:
            raise last.error("expected a number above 0", "beta_nms")
        return beta
    return 0.6 if kind == "greedynms" else None  # despite its name, it is DIoU with a fixed exponent


def _kind(section: Section) -> str:
    return _ALIASES.get(section.name, section.name)


def _activation(section: Section, default: str = "logistic") -> str:
    return section.choice("activation", default, ACTIVATIONS)


def _convolutional(s: Section) -> Layer:
    padding = s.integer("padding", 0, least=0)
    return layers.Conv(
        s.integer("filters", 1),
        s.integer("size", 1),
        s.integer("stride", 1),
        s.integer("groups", 1),
        None if s.flag("pad") else padding,
        s.flag("batch_normalize"),
        _activation(s),
    )


def _local(s: Section) -> Layer:
    size, padded = s.integer("size", 1), s.flag("pad")
    if padded and size != 3:
        raise s.error("is supported only with size=3", "pad")
    return layers.Local(s.integer("filters", 1), size, s.integer("stride", 1), int(padded), _activation(s))


def _maxpool(s: Section) -> Layer:
    stride = s.integer("stride", 1)
    size = s.integer("size", stride)
    return layers.MaxPool(size, stride, s.integer("padding", size - 1, least=0))


def _scale(s: Section, per: Literal["channel", "position", "value"]) -> Layer:
    return layers.Scale((s.integer("from", least=-MAX_NUMBER), -1), per, _activation(s, "linear"))


_LAYERS: dict[str, Callable[[Section], Layer]] = {
    "convolutional": _convolutional,
    "local": _local,
    "maxpool": _maxpool,
    "connected": lambda s: layers.Linear(s.integer("output", 1), s.flag("batch_normalize"), _activation(s)),
    "batchnorm": lambda s: layers.BatchNorm(),
    "avgpool": lambda s: layers.AveragePool(),
    "upsample": lambda s: layers.Upsample(s.integer("stride", 2)),
    "reorg": lambda s: layers.Reorg(s.integer("stride", 1)),
    "dropout": lambda s: layers.Dropout(s.number("probability", 0.5, most=1)),
    "shortcut": lambda s: layers.Shortcut((-1, *s.integers("from")), _activation(s, "linear")),
    "scale_channels": lambda s: _scale(s, "position" if s.flag("scale_wh") else "channel"),
    "sam": lambda s: _scale(s, "value"),
    "route": lambda s: layers.Route(
        tuple(s.integers("layers")), s.integer("groups", 1), s.integer("group_id", 0, least=0)
    ),
    **dict.fromkeys(["detection", "region", "yolo"], lambda s: layers.Output()),
}


def _layer(section: Section) -> Layer:
    if _kind(section) not in _LAYERS:
        raise section.error(f"this layer is not supported: expected one of {', '.join(_LAYERS)}")
    return _LAYERS[_kind(section)](section)


def _giving_logits(layer: Layer, end: int, section: Section, steps: Sequence[Step]) -> Layer:
    """Under new_coords, darknet takes the sigmoid in the layer before the [yolo]. A head takes it itself."""
    if not isinstance(layer, layers.Conv) or layer.activation != "logistic":
        raise section.error("needs a [convolutional] with activation=logistic just before it", "new_coords")
    if any(end - 1 in step.sources for step in steps[end + 1 :]):
        raise section.error("a later layer that reads the same input is not supported", "new_coords")
    return replace(layer, activation="linear")


def _sized_by_head(layer: Layer, section: Section, step: Step, head: Head) -> Layer:
    """Check what a detection layer is given, and let the layer before it follow a change of the head."""
    given, dense = step.output, head.fixed_grid is not None
    count = given.channels * given.rows * given.columns if dense else given.channels
    needed = outputs.filters(head, step.level, "all", dense)
    if count != needed:
        raise section.error(f"its classes and boxes need {needed} inputs, but the layer before gives {count}")
    if isinstance(layer, layers.Linear if dense else layers.Conv):
        return replace(layer, filters="all")
    return layer


def _head(sections: Sequence[Section], shapes: Sequence[Shape], image: Shape) -> Head:
    first = sections[0]
    for section in sections[1:]:
        if (first.name, section.name) != ("yolo", "yolo"):
            raise section.error(f"cannot follow the [{first.name}] of line {first.line}")
    fields: dict[str, Any] = {"num_classes": first.integer("classes", 1 if first.name == "detection" else 20)}
    make: Callable[..., Head]
    if first.name == "detection":
        make, fields = YOLOv1.darknet, fields | _detection(first)
    elif first.name == "region":
        make, fields = YOLOv2, fields | _region(first, _stride(first, shapes[0], image))
    else:
        strides = [_stride(section, shape, image) for section, shape in zip(sections, shapes, strict=True)]
        make, fields = YOLOv3, fields | _yolo(sections) | {"strides": strides}
    try:
        return make(**fields)
    except ValueError as error:
        raise first.error(str(error)) from None


def _stride(section: Section, grid: Shape, image: Shape) -> int:
    stride = image.rows // grid.rows
    if (grid.rows * stride, grid.columns * stride) != image[1:]:
        raise section.error(
            f"its {grid.rows} x {grid.columns} grid does not divide the [net] height and width, "
            f"{image.rows} x {image.columns}, evenly"
        )
    return stride


def _anchors(section: Section, unit: int = 1) -> list[tuple[float, float]]:
    sides, count = section.numbers("anchors"), section.integer("num", 1)
    if len(sides) != 2 * count:
        raise section.error(f"num={count} needs {2 * count} numbers, got {len(sides)}", "anchors")
    return [(w * unit, h * unit) for w, h in zip(sides[::2], sides[1::2], strict=True)]


def _scales(section: Section, factor: float) -> dict[str, float]:
    names = {"coord": "coord", "obj": "object", "noobj": "noobject", "class": "class"}
    return {f"lambda_{ours}": factor * section.number(f"{key}_scale", 1.0) for ours, key in names.items()}


def _detection(section: Section) -> dict[str, Any]:
    return {
        "grid_size": section.integer("side", 7),
        "boxes_per_cell": section.integer("num", 1),
        "rescore": section.flag("rescore"),
        "predicts_sqrt": section.flag("sqrt"),
        **_scales(section, 0.5),
    }


def _region(section: Section, stride: int) -> dict[str, Any]:
    tree = _tree(section)
    return {
        "anchors": _anchors(section, stride),
        "stride": stride,
        "tree": tree,
        "ignore_threshold": section.number("thresh", 0.5, most=1),
        "rescore": section.flag("rescore"),
        "softmax": section.flag("softmax") or tree is not None,
        **_scales(section, 1.0),
    }


def _tree(section: Section) -> list[int] | None:
    name = section.text("tree")
    if name is None:
        return None
    # Darknet opens it from its own folder, which is usually the one above the .cfg.
    folder = section.path.resolve().parent
    for path in (folder / name, folder.parent / name, folder / Path(name).name):
        if os.path.isfile(path):
            return read_tree(path)
    raise section.error(f"there is no such file: put it in {folder}", "tree")


def _yolo(sections: Sequence[Section]) -> dict[str, Any]:
    first, anchors = sections[0], _anchors(sections[0])
    masks, thresholds = [], []
    for section in sections:
        if _anchors(section) != anchors:
            raise section.error(f"differs from the [yolo] of line {first.line}", "anchors")
        if section.integer("classes", 20) != first.integer("classes", 20):
            raise section.error(f"differs from the [yolo] of line {first.line}", "classes")
        masks.append(range(len(anchors)) if section.text("mask") is None else section.integers("mask", 0))
        thresholds.append((section.number("ignore_thresh", 0.5, 1), section.number("truth_thresh", 1.0, 1)))
    ignore, truth = thresholds[0]
    fields = {"anchors": anchors, "masks": masks, "ignore_threshold": ignore, "truth_threshold": truth}
    scales = [section.number("scale_x_y", 1.0, MAX_SCALE_X_Y, least=1) for section in sections]
    switches = [section.flag("new_coords") for section in sections]
    return fields | {
        "scale_x_y": scales if max(scales) > 1 else None,
        "new_coords": switches if any(switches) else None,
    }
