"""The one table from a head to its reference.

A head's reference is a module, or a class of static methods. ``pred`` reaches it as a list of float32 or
float64 tensors whose shapes have been checked, and the rows as ``Objects``. Every one has:

- ``loss(pred, objects, head, geometry)``: a scalar for each of ``head.terms``, by name. ``"dropped"`` may
  count the objects that lost their place to another. ``seen=`` is added in the head's prior phase,
  and ``targets=``, the list of the rows and the extra targets, if it has any.
- ``decode(pred, head, geometry)``: pixel boxes ``[N, A, head.box_columns]`` and scores ``[N, A, C]``.

With ``head.has_encoding`` it also has ``encode``, ``encoded_loss`` and ``encoding_faults``, and with
``head.has_assignment``, ``assign(pred, objects, head, geometry)``. If ``detect`` does not give a box its
highest score, ``decode_one_label`` is ``decode`` with NaN for the scores that are left out.
"""

from typing import Any

from yolo_fast.heads import BUILT_IN, Head
from yolo_fast.reference import darknet, v1, v5, v8, v8_obb, v8_pose, v8_seg, yolox

_MODULES: dict[str, Any] = {
    "YOLOv1": v1,
    "YOLOv2": darknet,
    "YOLOv3": darknet,
    "YOLOv5": v5,
    "YOLOv8": v8,
    "YOLOv8Seg": v8_seg,
    "YOLOv8Pose": v8_pose,
    "YOLOv8OBB": v8_obb,
    "YOLOX": yolox,
}


def register(head_class: type[Head], module: Any) -> None:
    """Make ``module``'s ``loss`` and ``decode`` the reference of a head from outside the package."""
    if "kind" not in vars(head_class) or head_class.kind in BUILT_IN:
        raise ValueError(f'{head_class.__name__} needs a kind of its own: kind = "..." in the class')
    for name in ("loss", "decode"):
        if not hasattr(module, name):
            raise TypeError(f"the reference of {head_class.kind} needs a function {name}")
    _MODULES[head_class.kind] = module


def module_of(head: Head) -> Any:
    if head.kind not in _MODULES:
        raise NotImplementedError(f"{head.kind} has no reference: give it one with reference.register")
    return _MODULES[head.kind]


def function_of(head: Head, name: str) -> Any:
    """A function that only some heads' references have."""
    function = getattr(module_of(head), name, None)
    if function is None:
        able = [kind for kind, module in _MODULES.items() if hasattr(module, name)]
        raise ValueError(f"{head.kind} has no {name}: only {' and '.join(able)} does")
    return function
