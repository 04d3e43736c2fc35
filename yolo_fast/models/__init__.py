"""The reference networks, and trained darknet models."""

from yolo_fast.models.backbones import load_backbone_weights
from yolo_fast.models.darknet import load_darknet
from yolo_fast.models.darknet_weights import load_darknet_weights
from yolo_fast.models.network import Network
from yolo_fast.models.zoo import NETWORKS, build, build_classifier

__all__ = [
    "NETWORKS",
    "Network",
    "build",
    "build_classifier",
    "load_backbone_weights",
    "load_darknet",
    "load_darknet_weights",
]
