"""The golden files: inputs, losses and gradients from the original implementations."""

import json
from typing import NamedTuple

import numpy as np
import torch

from yolo_fast import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8

DARKNET = ["darknet_v1", "darknet_v2", "darknet_v2_prior", "darknet_v3"]
OTHERS = ["yolov5", "yolov8", "yolo26", "yolo26_one2one", "yolox", "yolox_l1"]


class Golden(NamedTuple):
    head: Head
    pred: list[torch.Tensor]
    rows: torch.Tensor
    options: dict  # for yolo_loss
    grads: list[torch.Tensor]
    loss: float | None  # darknet has none
    terms: list[float] | None  # means, in the order of head.terms


def load(data_dir, name):
    with np.load(data_dir / "golden" / f"{name}.npz") as file:
        meta = json.loads(str(file["meta"]))
        arrays = {key: torch.from_numpy(file[key]) for key in file if key != "meta"}
    head = _head(name, meta)
    options = {
        "image_size": meta["image_size"],
        "reduction": "mean" if isinstance(head, YOLOX) else "sum",
        "seen": meta["options"].get("seen"),
    }
    pred, grads = (
        [arrays[key] for key in sorted(arrays) if key.startswith(stem)] for stem in ("pred", "grad")
    )
    if name in DARKNET:
        return Golden(head, pred, arrays["targets"], options, grads, None, None)
    terms = arrays["terms"].tolist()[: len(head.terms)]
    return Golden(head, pred, arrays["targets"], options, grads, arrays["loss"].item(), terms)


def _head(name, meta):
    """Only what differs from a head's defaults is passed on, so the files check the defaults too."""
    classes, options = meta["num_classes"], meta["options"]
    if name == "darknet_v1":
        return YOLOv1.darknet(num_classes=classes, grid_size=options["side"])
    if name.startswith("darknet_v2"):
        return YOLOv2(classes, meta["anchors"])
    if name in ("darknet_v3", "yolov5"):
        return (YOLOv5 if name == "yolov5" else YOLOv3)(classes, meta["anchors"])
    if name.startswith("yolox"):
        return YOLOX(classes, use_l1=options["use_l1"])
    return YOLOv8(classes, reg_max=options["reg_max"], top_k=options["tal_topk"], top_k2=options["tal_topk2"])
