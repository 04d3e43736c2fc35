"""The verbs that work on every head. Importing this registers ``torch.ops.yolo_fast``."""

from yolo_fast.ops.assign import assign
from yolo_fast.ops.decode import decode
from yolo_fast.ops.detect import detect
from yolo_fast.ops.encode import encode_targets
from yolo_fast.ops.flow_loss import flow_loss
from yolo_fast.ops.keypoints import keypoints
from yolo_fast.ops.loss import yolo_loss
from yolo_fast.ops.mask_iou import mask_iou
from yolo_fast.ops.masks import masks
from yolo_fast.ops.multiclass_nms import multiclass_nms
from yolo_fast.ops.nms import batched_nms, nms
from yolo_fast.ops.nms_rotated import nms_rotated
from yolo_fast.ops.pack import pack_targets
from yolo_fast.ops.soft_nms import soft_nms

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
    "soft_nms",
    "yolo_loss",
]
