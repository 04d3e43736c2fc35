"""From the MODEL and ``--weights`` of a command to a network."""

from pathlib import Path

from yolo_fast import models
from yolo_fast.models import checkpoint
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

    Darknet files have no class names. With ``partial`` they may hold a backbone only.
    """
    if model is not None and not is_name(model):
        if not Path(model).is_file():
            raise ValueError(
                f"{model} is neither a file nor one of the networks {', '.join(models.NETWORKS)}"
            )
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
                f"{weights} is no checkpoint. If it holds darknet weights, give its .cfg as the model"
            )
    if not is_name(model):
        return Checkpoint(Path(model).stem, models.load_darknet(model, weights, backbone_only=partial), [])
    network = models.build(str(model), num_classes)
    models.load_darknet_weights(network, weights, backbone_only=partial)
    return Checkpoint(str(model), network.eval(), [])


def is_cfg(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ".cfg"


def has_batch_norm(network: models.Network) -> bool:
    return any(isinstance(layer, Conv) and layer.batch_norm for layer in network.layers)
