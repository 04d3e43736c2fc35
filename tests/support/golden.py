"""The golden files: inputs, losses and gradients from the original implementations."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from yolo_fast import YOLOX, Head, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, YOLOv8OBB, YOLOv8Pose, YOLOv8Seg

DARKNET = ["darknet_v1", "darknet_v2", "darknet_v2_prior", "darknet_v3"]
OTHERS = ["yolov5", "yolov8", "yolo26", "yolo26_one2one", "yolox", "yolox_l1"]
TASKS = [
    "yolov8_seg", "yolov8_seg_separate_ratio2", "yolo26_seg", "yolo26_seg_one2one",
    "yolov8_pose", "yolov8_pose_xy", "yolo26_pose", "yolo26_pose_one2one",
    "yolov8_obb", "yolo26_obb", "yolo26_obb_one2one",
]  # fmt: skip

# The files' names of the terms.
_TERMS = {
    "box_loss": "box", "cls_loss": "class", "dfl_loss": "distance", "l1_loss": "distance", "seg_loss": "mask",
    "sem_loss": "semantic", "pose_loss": "keypoint", "kobj_loss": "visibility", "rle_loss": "flow",
    "angle_loss": "angle",
}  # fmt: skip


class Golden(NamedTuple):
    head: Head
    pred: list[torch.Tensor]
    rows: torch.Tensor
    options: dict  # for yolo_loss
    grads: list[torch.Tensor]
    loss: float | None  # darknet has none
    terms: list[float] | None  # means, in the order of head.terms


class GoldenTask(NamedTuple):
    head: Head
    pred: list[torch.Tensor]
    rows: torch.Tensor
    options: dict  # the image size and the extra targets
    grads: list[torch.Tensor]  # of the sum over the batch, with any flow term
    terms: dict  # means
    matches: torch.Tensor
    weights: torch.Tensor


def flow(errors):
    """The log-density that the pose files were made with."""
    return -(1 + errors.square()).sqrt().sum(1) - 0.1 * errors[:, 0].tanh()


def _read(name):
    with np.load(Path(__file__).parents[1] / "golden" / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file if key != "meta"}
        pred, grads = (
            [arrays[key] for key in sorted(arrays) if key.startswith(stem)] for stem in ("pred", "grad")
        )
        return json.loads(str(file["meta"])), arrays, pred, grads


def load_task(name):
    meta, arrays, pred, grads = _read(name)
    given, rows, matches = meta["options"], arrays["targets"], arrays["owner"]
    fields = {"num_classes": meta["num_classes"], "top_k": given["tal_topk"], "top_k2": given["tal_topk2"]}
    options = {"image_size": meta["image_size"]}
    if "seg" in name:
        kind, fields["num_prototypes"] = YOLOv8Seg, pred[2].shape[1]
        options["mask_map" if given["overlap_mask"] else "masks"] = arrays["masks"]
    elif "pose" in name:
        kind, options["keypoints"] = YOLOv8Pose, arrays["keypoints"]
        fields["num_keypoints"], fields["keypoint_dims"] = given["kpt_shape"]
    else:  # the files number the rows that are left once the thin ones are dropped
        kind, kept = YOLOv8OBB, (rows[:, 4:6] * torch.tensor(meta["image_size"][::-1]) >= 2).all(1)
        matches = kept.nonzero()[matches, 0].where(matches >= 0, -1)
    head = (kind.yolo26 if name.startswith("yolo26") else kind)(**fields)
    terms = dict(zip(map(_TERMS.get, meta["term_names"]), arrays["terms"].tolist(), strict=True))
    return GoldenTask(head, pred, rows, options, grads, terms, matches, arrays["weight"])


def load(name):
    meta, arrays, pred, grads = _read(name)
    head = _head(name, meta)
    options = {
        "image_size": meta["image_size"],
        "reduction": "mean" if isinstance(head, YOLOX) else "sum",
        "seen": meta["options"].get("seen"),
    }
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
