"""Tiny networks and data sets, for tests of the training loop."""

import torch

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, training
from yolo_fast.models import Network
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.models.layers import Conv, Dropout
from yolo_fast.models.zoo import output
from yolo_fast.training.detection import Detection
from yolo_fast.training.loop import Trainer
from yolo_fast.training.options import DetectionOptions

SIDE = 48
_ANCHORED = {"anchors": ((8, 8), (16, 16)), "masks": ((0, 1),), "strides": (8,)}
HEADS = {
    "v1": YOLOv1(num_classes=3, grid_size=6),
    "v2": YOLOv2(num_classes=3, anchors=_ANCHORED["anchors"], stride=8, prior_images=24),
    "v3": YOLOv3(num_classes=3, **_ANCHORED),
    "v5": YOLOv5(num_classes=3, **_ANCHORED),
    "v8": YOLOv8(num_classes=3, strides=(8,), reg_max=4),
    "x": YOLOX(num_classes=3, strides=(8,)),
}


def tiny(head="v1", width=8, dropout=False, **conv):
    torch.manual_seed(0)
    layers = [Conv(width, stride=2, **conv)] * 3 + [Conv(width, **conv)] + [Dropout(0.1)] * dropout
    return Network([*layers, *output()], HEADS[head], (SIDE, SIDE))


def train(data, model=None, out=None, **arguments):
    usual = {} if arguments.get("resume") else {"epochs": 1, "batch_size": 8}
    return training.train(data, model, out, **{"device": "cpu", "quiet": True} | usual | arguments)


def trainer(dataset, network, context, backend=None, **options):
    model = Checkpoint("custom", network, dataset.names)
    options = DetectionOptions(**{"batch_size": 8, "precision": "float32"} | options)
    return Trainer(Detection(dataset, model, options, context, backend), context)


def figures(history):
    """A run's history without its clock."""
    return [{name: value for name, value in row.items() if name != "seconds"} for row in history]


def same_weights(a, b):
    a, b = (torch.load(path, weights_only=True)["weights"] for path in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def fail_at(monkeypatch, owner, name, call, error):
    """Make this call of a function raise."""
    usual, calls = getattr(owner, name), iter(range(1, 10**6))

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return usual(*arguments)

    monkeypatch.setattr(owner, name, failing)
