"""Targets in another library's form are refused, with the way to convert them."""

import sys

import numpy as np
import pytest
import torch
from loss_cases import (
    ENCODED,
    HEADS,
    SIZE,
    assert_equal,
    over_heads,
    quiet_interpreter,
    random_pred,
    random_rows,
    run,
    stored,
)

from yolo_fast import YOLOv1, ops

pytestmark = quiet_interpreter
ROW = torch.tensor([[1, 0, 0.45, 0.55, 0.3, 0.4]])


def relaid(name, head):
    """An encoding with each cell or slot in another layout or unit."""
    encoded = stored(random_rows(head, 4), head)
    boxes = getattr(head, "boxes_per_cell", 1)
    changed = []
    for level in encoded:
        slots = level.unflatten(3, (-1, 5 * boxes + head.num_classes))
        box, one, others, classes = slots.split([4, 1, 5 * boxes - 5, head.num_classes], 4)
        parts = {
            "classes, objectness, box": [classes, one, box, others],
            "classes, box, objectness": [classes, box, one, others],
            "objectness, box, classes": [one, box, others, classes],
            "box, classes, objectness": [box, others, classes, one],
            "centre in pixels": [box * torch.tensor([96, 64, 1, 1]), one, others, classes],
            "class as a number": [
                box,
                one,
                others,
                torch.nn.functional.pad(one * 3, (0, head.num_classes - 1)),
            ],
            "no class": [box, one, others, 0 * classes],
        }[name]
        changed.append(torch.cat(parts, 4).flatten(3))
    return changed


def assert_refused(targets, head, backend, device, monkeypatch):
    pred = random_pred(head)
    with pytest.raises(ValueError, match=f"not this {head.kind}'s encoding: at .*image, row, column"):
        ops.yolo_loss([tensor.to(device) for tensor in pred], targets, head, backend=backend)
    if backend == "cpu":
        return
    with monkeypatch.context() as patch:  # as on a GPU, where to raise would be to wait
        patch.setattr(sys.modules["yolo_fast.ops.loss_passes"], "check_encoding", lambda *arguments: None)
        patch.setattr(sys.modules["yolo_fast.reference.loss"], "can_read", lambda tensor: False)
        result = run(pred, targets, head, backend, device)
    assert result.loss.isnan()
    assert any(grad.isnan().any() for grad in result.grads)


@over_heads("v1", "v1-rescore", "v2-logistic", "v3")
@pytest.mark.parametrize(
    "name",
    [
        "classes, objectness, box",
        "classes, box, objectness",
        "objectness, box, classes",
        "box, classes, objectness",
        "centre in pixels",
        "class as a number",
        "no class",
    ],
)
def test_another_layout_or_unit_is_refused(name, head, backend, device, monkeypatch):
    assert_refused(relaid(name, head), head, backend, device, monkeypatch)


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize("label", range(20))
def test_the_widespread_classes_first_target_is_refused(label, backend):
    target = torch.zeros(8, 7, 7, 30)
    target[7, 3, 2, label], target[7, 3, 2, 20:25] = 1, torch.tensor([1, 0.5, 0.4, 1.4, 2.1])
    with pytest.raises(ValueError, match=r"\(7, 3, 2\).*The layout is 2 x \(x, y, w, h, confidence\)"):
        ops.yolo_loss(torch.rand(8, 7, 7, 30), target, backend=backend)


def test_yolov1s_sizes_in_cells_and_its_other_layout_are_refused(backend, device, monkeypatch):
    cells, flat = YOLOv1(3), YOLOv1(3, layout="darknet")
    (target,) = stored(ROW, cells)
    assert_refused([target * torch.tensor([1, 1, 7, 7] + [1] * 9)], cells, backend, device, monkeypatch)
    assert_refused([target.flatten(1)], flat, backend, device, monkeypatch)
    assert_refused(stored(ROW, flat), cells, backend, device, monkeypatch)


def test_yolov1s_object_may_be_repeated_in_every_box(backend, device):
    head = HEADS["v1"]
    pred, (target,) = random_pred(head), stored(random_rows(head), head)
    repeated = torch.cat([target[..., :5], target[..., :5], target[..., 10:]], 3)
    assert_equal(run(pred, repeated, head, backend, device), run(pred, target, head, backend, device))


@pytest.mark.backends("cpu", "reference")
@over_heads(*ENCODED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_encoding_passes(dtype, head, backend, device):
    for seed in range(5):
        rows = random_rows(head, 60, seed=seed)
        rows[20:26, 2:] = torch.tensor([[0, 0, 2, 2], [1, 1, 1e-4, 1], [-1, 2, 0.1, 0.1]]).repeat(2, 1)
        encoded = [level.to(dtype) for level in stored(rows, head)]
        assert ops.yolo_loss(random_pred(head), encoded, head, backend=backend).isfinite()


@pytest.mark.backends("cpu", "reference")
@over_heads("v1", "v3", "v8")
@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (ROW.tolist(), r"a list of list: use torch.tensor\(targets"),
        (np.zeros((1, 6)), r"ndarray: use torch.tensor\(targets"),
        (list(ROW), r"a list of rows: use torch.stack\(targets\)"),
        ([ROW, ROW], r"a list of tensors: use torch.cat\(targets\) .* or else ops.pack_targets"),
        (
            [{"boxes": ROW[:, 2:], "labels": ROW[:, 1]}],
            r'a list of dicts: use ops.pack_targets\(\[t\["boxes"\]',
        ),
        ({"batch_idx": ROW[:, 0]}, r'a dict: use torch.column_stack\(\[targets\["batch_idx"\]'),
        ([], r"an empty list: use torch.zeros\(0, 6\)"),
    ],
    ids=["lists", "array", "rows", "per-image", "dicts", "batch-dict", "empty"],
)
def test_other_containers_are_told_the_conversion(targets, message, head, backend):
    with pytest.raises((TypeError, ValueError), match=rf"one tensor of rows \[T, 6\] .*, got {message}"):
        ops.yolo_loss(random_pred(head), targets, head, image_size=SIZE, backend=backend)
