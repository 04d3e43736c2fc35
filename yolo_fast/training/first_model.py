"""The network that a new run starts with: sized for the data, with its classes and anchors."""

from pathlib import Path
from typing import Any

import torch

from yolo_fast import models
from yolo_fast.anchors import fit_anchors
from yolo_fast.data import Dataset
from yolo_fast.data.batches import fitted_canvas
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.inference.detector import check_size
from yolo_fast.models import Network, sources
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.models.layers import Linear
from yolo_fast.training.anchor_report import box_rows
from yolo_fast.training.options import DEFAULT_MODEL, DetectionOptions

Model = str | Path | Network

_MULTIPLE = 32  # of the input's sides, for every network with a name


def first_model(
    dataset: Dataset,
    model: Model | None,
    weights: str | Path | None,
    options: DetectionOptions,
    context: DistributedContext,
) -> Checkpoint:
    """From ``train``'s arguments."""
    torch.manual_seed(options.seed)
    if options.backbone is not None and (weights is not None or not sources.is_name(model or DEFAULT_MODEL)):
        raise ValueError(
            "--backbone goes under a network that is built by name. A .cfg, a checkpoint and --weights "
            "bring their own backbone: leave out one of the two"
        )
    name, model, trained = _resolve(model, weights)
    batch_norm = options.batch_norm if trained is None else sources.has_batch_norm(trained.network)
    network = _sized(model, dataset, options.size, batch_norm, options.backbone)
    sources.check_channels(network)
    if trained is not None and trained.network.layers == network.layers and sources.is_name(model):
        network.letterbox = trained.network.letterbox
    # Boxes nearest to an anchor that is on no level, as yolov4-tiny's first is, would never be learnt.
    network.head = network.head and network.head.without_unused_anchors()
    anchors = _anchors(network, trained.network if trained else None, dataset, options)
    network = network.with_head(num_classes=len(dataset.names), **anchors)
    if options.backbone is not None:
        models.load_backbone_weights(network)
        context.say(f"The backbone starts from the weights of timm's {options.backbone}.")
    if trained is None:
        return Checkpoint(name, network, dataset.names)
    copied = network.copy_weights(trained.network)
    if trained.names:  # a darknet file does not tell how many layers it filled
        context.say(f"{copied} layers start from the weights of {trained.model}.")
    # The same classes in another order keep the outputs that were trained for them.
    is_same_task = sorted(trained.names) == sorted(dataset.names)
    return trained._replace(
        model=name, network=network, names=trained.names if is_same_task else dataset.names
    )


def _resolve(model: Model | None, weights: str | Path | None) -> tuple[str, Model, Checkpoint | None]:
    """The model's name, what gives its layers, and what gives its weights."""
    if isinstance(model, Network):
        return (
            "custom",
            model,
            sources.load_weighted(None, weights) if weights else Checkpoint("custom", model, []),
        )
    if model is None and weights is None:
        model = DEFAULT_MODEL
    if model is not None and (sources.is_name(model) or sources.is_cfg(model)):
        return (
            Path(model).stem,
            model,
            sources.load_weighted(model, weights, partial=True) if weights else None,
        )
    trained = sources.load_weighted(model, weights, partial=True)
    is_classifier = trained.network.head is None
    return trained.model, trained.model if is_classifier else trained.network, trained


def _sized(
    model: Model, dataset: Dataset, side: int | None, batch_norm: bool, backbone: str | None
) -> Network:
    """The network with an input of the images' shape, if it can take one."""
    shapes = [sample.size for sample in dataset.split("train")]
    if sources.is_name(model):
        layers, _, usual = models.NETWORKS[str(model)]
        side = side or max(usual)
        if side % _MULTIPLE:
            raise ValueError(f"size must be a multiple of {_MULTIPLE} for {model}, got {side}")
        is_dense = any(isinstance(layer, Linear) for layer in layers)
        size = (side, side) if is_dense else fitted_canvas(shapes, side, _MULTIPLE)
        return models.build(
            str(model), len(dataset.names), image_size=size, batch_norm=batch_norm, backbone=backbone
        )
    network = model.with_head() if isinstance(model, Network) else models.load_darknet(model)
    if side is not None and side != max(network.image_size):
        check_size(network, (side, side))
    if network.size_multiple is not None:
        # A network that stretches its images keeps the shape that it was trained to stretch them to.
        shapes = shapes if network.letterbox else [network.image_size]
        network.image_size = fitted_canvas(shapes, side or max(network.image_size), network.size_multiple)
    return network


def _anchors(
    network: Network, trained: Network | None, dataset: Dataset, options: DetectionOptions
) -> dict[str, Any]:
    """The head's ``anchors`` field, if it is to change."""
    head = network.head
    if head is None or not head.anchor_sizes:
        return {}
    if options.anchors != "fit" and trained is not None and trained.layers == network.layers:
        # The trained box outputs are relative to them.
        return {"anchors": (trained.head or head).without_unused_anchors().anchor_sizes or head.anchor_sizes}
    height, width = network.image_size
    rows = box_rows(dataset.split("train"), (height, width), network.letterbox)
    sizes = rows[:, 4:] * torch.tensor([width, height])
    if options.anchors == "keep" or len(sizes) < len(head.anchor_sizes):
        return {}
    return {"anchors": fit_anchors(sizes, len(head.anchor_sizes), options.seed)}
