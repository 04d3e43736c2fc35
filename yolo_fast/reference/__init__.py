"""Every op in plain PyTorch: the oracle that the kernels are checked against."""

from yolo_fast.reference.assign import assign
from yolo_fast.reference.decode import decode
from yolo_fast.reference.detect import detect
from yolo_fast.reference.encode import encode_targets
from yolo_fast.reference.instances import flow_loss, keypoints, masks
from yolo_fast.reference.loss import yolo_loss
from yolo_fast.reference.mask_iou import mask_iou
from yolo_fast.reference.nms import batched_nms, multiclass_nms, nms, nms_rotated, soft_nms
from yolo_fast.reference.pack import pack_targets
from yolo_fast.reference.registry import register

__all__ = [
    "assign",
    "batched_nms",
    "decode",
    "detect",
    "encode_targets",
    "flow_loss",
    "keypoints",
    "mask_iou",
    "masks",
    "multiclass_nms",
    "nms",
    "nms_rotated",
    "pack_targets",
    "register",
    "soft_nms",
    "yolo_loss",
]
