"""From the MODEL and ``--weights`` of a command to a network."""

import warnings
from pathlib import Path

from yolo_fast import models
from yolo_fast.models import checkpoint, darknet_weights
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.models.layers import Conv


def is_name(model: object) -> bool:
    return isinstance(model, str) and model in models.NETWORKS


def load_weighted(
    model: str | Path | None,
    weights: str | Path | None,
    *,
    num_classes: int | None = None,
    partial: bool = False,
) -> Checkpoint:
    """A trained network: a checkpoint, or darknet weights with their .cfg or their network's name.

    Darknet files have no class names. With ``partial`` they may hold a backbone only, or be for
    another number of classes than the model, which the network then has too.
    """
    if model is not None and not is_name(model):
        if not Path(model).is_file():
            raise ValueError(
                f"{model} is neither a file nor one of the networks {', '.join(models.NETWORKS)}"
            )
        if Path(model).suffix.lower() == ".onnx":
            raise ValueError(f"{model} is an exported model, for other programs: give its checkpoint or .cfg")
        if not is_cfg(model):
            if weights is not None:
                raise ValueError(f"{model} is not a .cfg, so it has its own weights: leave out --weights")
            model, weights = None, model
    if weights is None:
        if model is None or is_name(model) or not Path(model).with_suffix(".weights").is_file():
            raise ValueError(f"{model} has no weights: give --weights, or a checkpoint in its place")
        weights = Path(model).with_suffix(".weights")
    if checkpoint.is_checkpoint(weights):
        return checkpoint.load(weights)._replace(training=None)
    if model is None:
        model = Path(weights).with_suffix(".cfg")
        if not model.is_file():
            raise ValueError(
                f"{weights} is not a yolo_fast checkpoint. "
                "If it holds darknet weights, give its .cfg as the model"
            )
    network = models.build(str(model), num_classes) if is_name(model) else models.load_darknet(model)
    may_differ = partial or (is_name(model) and num_classes is None)
    if may_differ and (classes := darknet_weights.stored_classes(network, weights)):
        warnings.warn(f"{weights} is read as weights for {classes} classes, by its length", stacklevel=2)
        network = network.with_head(num_classes=classes)
    models.load_darknet_weights(network, weights, backbone_only=partial)
    if is_name(model):
        network.letterbox = False  # darknet's default
    return Checkpoint(Path(model).stem, network.eval(), [])


def is_cfg(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ".cfg"


def check_channels(network: models.Network) -> None:
    if network.channels not in (1, 3):
        raise ValueError(
            f"the network takes {network.channels} channels, but images give 3 (RGB) or 1 (grey)"
        )


def has_batch_norm(network: models.Network) -> bool:
    return any(isinstance(layer, Conv) and layer.batch_norm for layer in network.layers)
