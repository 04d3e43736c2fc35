"""The one table from a head to its Triton launchers: ``forward``, ``backward`` and ``encode``."""

from types import ModuleType

from yolo_fast.kernels import darknet_loss, v1

MODULES: dict[str, ModuleType] = {"YOLOv1": v1, "YOLOv2": darknet_loss, "YOLOv3": darknet_loss}
