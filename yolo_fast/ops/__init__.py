"""The verbs that work on every head. Importing this registers ``torch.ops.yolo_fast``."""

from yolo_fast.ops.multiclass_nms import multiclass_nms
from yolo_fast.ops.nms import batched_nms, nms

__all__ = ["batched_nms", "multiclass_nms", "nms"]
