"""``encode_targets``."""

import math

import numpy as np
import pytest
import torch
from loss_cases import (
    BAD_VALUES,
    ENCODED,
    HEADS,
    SIZE,
    encode,
    is_simulated,
    over_heads,
    perfect_pred,
    quiet_interpreter,
    random_rows,
    stored,
)

from yolo_fast import YOLOv1, YOLOv2, YOLOv3, ops

pytestmark = quiet_interpreter

ROW = torch.tensor([[0, 1, 0.75, 0.25, 0.25, 0.0625]])


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (YOLOv1(2, (1, 2)), [[[[0] * 12, [0.5, 0.25, 0.25, 0.0625, 1, 0, 0, 0, 0, 0, 0, 1]]]]),
        (YOLOv1(2, (1, 2), 1, predicts_sqrt=True), [[[[0] * 7, [0.5, 0.25, 0.5, 0.25, 1, 0, 1]]]]),
        (
            YOLOv1.darknet(num_classes=2, grid_size=(1, 2)),
            [[0, 0, 0, 1, 0, 0, 1, 0, *[0] * 8, 0.5, 0.25, 0.5, 0.25, 0, 0, 0, 0]],
        ),
    ],
    ids=["cells", "sqrt", "darknet"],
)
def test_v1_layouts(head, expected, backend, device):
    encoded = ops.encode_targets(ROW.to(device), head, batch_size=1, backend=backend)
    assert (encoded.dtype, encoded.device) == (torch.float32, device)
    assert encoded.tolist() == expected


@pytest.mark.parametrize(
    "head",
    [YOLOv2(2, ((30, 30), (8, 4))), YOLOv3(2, ((8, 4), (60, 60), (30, 30)), ((2, 0),), (32,))],
    ids=["v2", "v3"],
)
def test_anchored_layout(head, backend, device):
    encoded = ops.encode_targets(ROW.to(device), head, batch_size=1, image_size=(32, 64), backend=backend)
    expected = torch.zeros(1, 1, 2, 14, device=device)
    expected[0, 0, 1, 7:] = torch.tensor([0.5, 0.25, math.log(2), -math.log(2), 1, 0, 1])
    assert isinstance(encoded, list)
    torch.testing.assert_close(encoded, [expected])


@pytest.mark.backends("cpu", "cuda", "triton")
@over_heads(*ENCODED)
def test_random_rows(head, backend, device):
    for seed in range(1 if is_simulated(backend, device) else 4):
        batch, count, size = [(2, 24, SIZE), (3, 12, (70, 33)), (1, 300, (128, 160)), (70, 200, SIZE)][seed]
        rows = random_rows(head, count, batch, seed)
        given = rows.double().T.contiguous().T if seed % 2 == 0 else rows
        encoded = encode(given, head, backend, device, batch, size)
        torch.testing.assert_close(encoded, stored(rows, head, batch, size), rtol=1e-6, atol=1e-6)
        assert all(level.is_contiguous() for level in encoded)


def test_real_boxes(data_dir, backend, device):
    rows = torch.from_numpy(np.load(data_dir / "voc2007_trainval_targets.npz")["targets"])
    batch = 16 if is_simulated(backend, device) else 5011
    rows = rows[rows[:, 0] < batch].float()
    cells = {
        (image, int(x), int(y)) for image, _, x, y, _, _ in (rows * torch.tensor([1, 1, 7, 7, 1, 1])).tolist()
    }
    (encoded,) = encode(rows, YOLOv1(), backend, device, batch)
    assert {(image, x, y) for image, y, x in encoded[..., 4].nonzero().tolist()} == cells
    assert torch.equal(encoded, stored(rows, YOLOv1(), batch)[0])


def test_centres_on_and_past_the_edges(backend, device):
    rows = torch.tensor([[image, 0, x, x, 0.1, 0.1] for image, x in enumerate([0, 1, -0.125, 1.125])])
    (encoded,) = encode(rows, YOLOv1(), backend, device, 4)
    assert encoded[..., 4].nonzero().tolist() == [[0, 0, 0], [1, 6, 6], [2, 0, 0], [3, 6, 6]]
    assert encoded[..., 0].sum((1, 2)).tolist() == [0, 1, -0.875, 1.875]
    (encoded,) = encode(rows, YOLOv2(1, ((9, 9),)), backend, device, 4, (224, 224))
    assert encoded[..., 4].nonzero().tolist() == [[0, 0, 0], [1, 6, 6], [2, 0, 0], [3, 6, 6]]
    assert encoded[..., 0].sum((1, 2)).tolist() == [0, 1, 0, 1]


def test_rows_are_rounded_to_float32_first(backend, device):
    rows = torch.tensor([[0, 0, 0.5 - 1e-12, 0.1, 0.1, 0.1]], dtype=torch.float64)
    assert encode(rows, YOLOv1(1, 2), backend, device, 1)[0][0, 0, :, 4].tolist() == [0, 1]


def test_equal_anchors_go_to_the_first(backend, device):
    head = YOLOv3(2, ((8, 16), (16, 8), (8, 16)), ((2, 1, 0),), (32,))
    (encoded,) = encode(torch.tensor([[0, 0, 0.5, 0.5, 0.25, 0.25]]), head, backend, device, 1, (32, 32))
    assert encoded.flatten()[4::7].tolist() == [0, 0, 1]


@over_heads("v1", "v1-darknet", "v2", "v3")
def test_nothing_to_encode(head, backend, device):
    for batch in (0, 1):
        for rows in (torch.zeros(0, 6), torch.full((2, 6), -1.0)):
            encoded = encode(rows, head, backend, device, batch)
            assert [level.shape for level in encoded] == [level.shape for level in stored(rows, head, batch)]
            assert all(len(level) == batch and not level.any() for level in encoded)


@pytest.mark.parametrize("name", ["v1", "v1-darknet", "v1-sqrt", "v2", "v2-tree", "v3"])
def test_decoding_gives_the_boxes_back(name):
    head = HEADS[name]
    rows = random_rows(head, 3, 1, seed=2)
    rows[0, 4:] = 1e-4
    boxes, scores = ops.decode(perfect_pred(encode(rows, head, None, "cpu", 1), head), head, image_size=SIZE)
    found, pixels = scores[0].amax(1) > 0.5, torch.tensor(SIZE[::-1])
    expected = torch.cat([(rows[:, 2:4] + sign * rows[:, 4:] / 2) * pixels for sign in (-1, 1)], 1)
    distance, nearest = (boxes[0, found] - expected[:, None]).abs().amax(2).min(1)
    assert found.sum() == 3
    assert distance.max() < 1e-4
    assert (scores[0, found][nearest, rows[:, 1].long()] > 0.999).all()


@pytest.mark.parametrize("name", ["v1", "v1-darknet", "v1-sqrt"])
def test_detect_gives_the_v1_boxes_back(name):
    head = HEADS[name]
    rows = torch.tensor([[0, 0, 0.1, 0.1, 0.1, 0.05], *([0, 0, 0.5, y, 0.9, 0.6] for y in (0.45, 0.8))])
    encoded = ops.encode_targets(rows, head, batch_size=1)
    (found,) = ops.detect(encoded, head, iou_threshold=1).to_list()
    corners = torch.cat([rows[:, 2:4] - rows[:, 4:] / 2, rows[:, 2:4] + rows[:, 4:] / 2], 1)
    torch.testing.assert_close(found["boxes"], 448 * corners, rtol=0, atol=1e-4)
    assert (found["scores"].tolist(), found["labels"].tolist()) == ([1] * 3, [0] * 3)


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize(("column", "value", "message"), BAD_VALUES)
@over_heads("v1", "v3")
def test_bad_row_is_named(head, column, value, message, backend, device):
    rows = random_rows(head)
    rows[[6, 10], column] = value
    with pytest.raises(ValueError, match=f"row 6 .*{message}"):
        encode(rows, head, backend, device)


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *[
            ({"head": HEADS[name]}, ValueError, "no target encoding")
            for name in ("v5", "v8", "yolox", "v3-truth")
        ],
        ({"head": HEADS["v8"], "image_size": None}, ValueError, "no target encoding"),
        ({"head": HEADS["v2"], "image_size": None}, ValueError, "needs image_size"),
        ({"head": "v1"}, TypeError, "head must be"),
        ({"batch_size": -1}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, (TypeError, ValueError), "batch_size"),
        ({"batch_size": 0}, ValueError, "row 0 "),
        ({"image_size": (64, 0)}, ValueError, "image_size"),
        ({"targets": torch.zeros(3, 5)}, ValueError, r"\[T, 6\]"),
        ({"targets": torch.zeros(3, 6, dtype=torch.float16)}, TypeError, "float32"),
        ({"targets": [[0, 0, 0.5, 0.5, 0.1, 0.1]]}, TypeError, "tensor"),
    ],
)
def test_bad_arguments(change, error, message, backend):
    good = {"targets": ROW, "head": HEADS["v1"], "batch_size": 1, "image_size": SIZE, "backend": backend}
    with pytest.raises(error, match=message):
        ops.encode_targets(**(good | change))
