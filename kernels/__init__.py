"""Triton kernels, installed as ``yolo_fast.kernels`` and imported on first use."""

from yolo_fast.kernels.encode import encode
from yolo_fast.kernels.loss import loss_backward, loss_forward
from yolo_fast.kernels.nms_batch import multiclass_nms
from yolo_fast.kernels.nms_list import nms

__all__ = ["encode", "loss_backward", "loss_forward", "multiclass_nms", "nms"]
