"""How the native modules read a head."""

from types import SimpleNamespace

import pytest
import torch

from yolo_fast import YOLOv1, backends
from yolo_fast.ops.plan import Plan

CPU = torch.device("cpu")


def encode_with(**changes):
    """Calls the kernel with a stand-in for YOLOv1(1, 1, 1). A field that is changed to ... is left out."""
    head = YOLOv1(1, 1, 1)
    plan = Plan(head, head.geometry(1, None), CPU)
    fields = {name: getattr(head, name) for name in (*head.__match_args__, "kind")} | changes
    plan.head = SimpleNamespace(**{name: value for name, value in fields.items() if value is not ...})
    encoded = torch.empty(1, 1, 1, 6)
    backends.load("cpu", CPU).run("encode", plan, torch.tensor([[0, 0, 0.5, 0.5, 0.25, 0.25]]), [encoded])
    return encoded.flatten().tolist()


def test_a_head_is_read_by_the_names_of_its_fields():
    assert encode_with(predicts_sqrt=True) == [0.5, 0.5, 0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lambda_noobj": ...}, AttributeError, "lambda_noobj"),
        ({"rescore": None}, ValueError, "a number as head.rescore"),
        ({"kind": "YOLOv99"}, ValueError, "no kernel is registered for the head YOLOv99"),
    ],
)
def test_a_missing_piece_is_an_error(changes, error, message):
    with pytest.raises(error, match=message):
        encode_with(**changes)
