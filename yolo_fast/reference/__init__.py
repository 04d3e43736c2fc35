"""Every op in plain PyTorch: the oracle that the kernels are checked against."""

from yolo_fast.reference.nms import batched_nms, multiclass_nms, nms

__all__ = ["batched_nms", "multiclass_nms", "nms"]
