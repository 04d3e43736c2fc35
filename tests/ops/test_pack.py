"""``pack_targets``."""

import pytest
import torch

from yolo_fast import YOLOv1, ops

SIZE = (100, 200)
ROWS = torch.tensor([[0, 3, 0.15, 0.4, 0.2, 0.4], [2, 0, 0.5, 0.5, 1, 1], [2, 1, 0.15, 0.4, 0.2, 0.4]])
BOXES = {
    "xyxy": [[10, 20, 50, 60], [0, 0, 200, 100]],
    "xywh": [[10, 20, 40, 40], [0, 0, 200, 100]],
    "cxcywh": [[30, 40, 40, 40], [100, 50, 200, 100]],
}


@pytest.mark.parametrize("box_format", BOXES)
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_lists(box_format, dtype):
    boxes = torch.tensor(BOXES[box_format], dtype=dtype)
    labels = [torch.tensor([3]), torch.tensor([]), torch.tensor([[0], [1]])]
    rows = ops.pack_targets([boxes[:1], torch.tensor([]), boxes.flip(0)], labels, SIZE, box_format)
    assert rows.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    torch.testing.assert_close(rows.float(), ROWS)


def test_padded_tensors_give_padding_rows():
    boxes = torch.tensor(BOXES["xyxy"], dtype=torch.float32)[torch.tensor([[0, 0], [0, 0], [1, 0]])]
    boxes[1] = torch.nan
    rows = ops.pack_targets(boxes, torch.tensor([[3, -1], [-1, -1], [0, 1]]), SIZE)
    torch.testing.assert_close(rows[[0, 4, 5]], ROWS)
    assert rows[1:4].tolist() == [[-1, 0, 0, 0, 0, 0]] * 3
    assert boxes[1].isnan().all()


def test_only_padded_tensors_have_padding():
    box = torch.tensor(BOXES["xyxy"][:1])
    assert ops.pack_targets(box[None], torch.tensor([[255]], dtype=torch.uint8), SIZE)[0, :2].tolist() == [
        0,
        255,
    ]
    rows = ops.pack_targets([box], [torch.tensor([-1])], SIZE)
    with pytest.raises(ValueError, match=r"row 0 .*class"):
        ops.encode_targets(rows, YOLOv1(), batch_size=1)


def test_no_boxes():
    assert ops.pack_targets([], [], SIZE).shape == (0, 6)
    assert ops.pack_targets([torch.zeros(0, 4)], [torch.zeros(0)], SIZE).shape == (0, 6)
    assert ops.pack_targets(torch.zeros(2, 0, 4), torch.zeros(2, 0), SIZE).shape == (0, 6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"box_format": "yxyx"}, ValueError, "box_format"),
        ({"image_size": 100}, ValueError, "image_size"),
        ({"labels": []}, ValueError, "same images"),
        ({"labels": [torch.zeros(3)]}, ValueError, "image 0"),
        ({"boxes": [torch.zeros(4, 2)]}, ValueError, "image 0"),
        ({"boxes": [BOXES["xyxy"]]}, TypeError, "image 0"),
        ({"boxes": torch.zeros(2, 4), "labels": torch.zeros(2)}, ValueError, r"\[N, G, 4\]"),
        ({"boxes": torch.zeros(1, 2, 4), "labels": torch.zeros(2, 1)}, ValueError, r"\[N, G\]"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.pack_targets(
            **({"boxes": [torch.zeros(2, 4)], "labels": [torch.zeros(2)], "image_size": SIZE} | change)
        )
