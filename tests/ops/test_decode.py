"""``decode``."""

import math

import numpy as np
import pytest
import torch
from loss_cases import HEADS, MAIN, SIZE, TREE, over_heads, random_pred, shapes

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, ops

LN2, LN3 = math.log(2), math.log(3)  # a logit of ln 3 is a probability of 3/4


@pytest.mark.parametrize(
    ("head", "values", "box", "scores"),
    [
        (YOLOv1(2, 2, 1), [0.5, 0.25, 0.25, 0.5, 0.5, 0.2, 0.6], [40, -8, 56, 24], [0.1, 0.3]),
        (
            YOLOv1(2, 2, 1, predicts_sqrt=True),
            [0.5, 0.25, -0.5, 0.5, 0.5, 0.2, 0.6],
            [40, 0, 56, 16],
            [0.1, 0.3],
        ),
        (YOLOv2(2, ((10, 20),)), [LN3, 0, LN2, 0, 0, 0, LN3], [46, 6, 66, 26], [1 / 8, 3 / 8]),
        (
            YOLOv3(2, ((10, 20),), ((0,),), (32,)),
            [LN3, 0, LN2, 0, 0, 0, LN3],
            [46, 6, 66, 26],
            [1 / 4, 3 / 8],
        ),
        (
            YOLOv3(1, ((10, 20),), ((0,),), (32,), scale_x_y=1.5),
            [LN3, -LN3, LN2, 0, 0, 0],
            [50, -6, 70, 14],
            [1 / 4],
        ),
        (
            YOLOv3(2, ((8, 20),), ((0,),), (32,), scale_x_y=2, new_coords=True),
            [LN3, 0, LN3, 0, 0, 0, LN3],
            [55, 6, 73, 26],
            [1 / 4, 3 / 8],
        ),
        (YOLOv5(2, ((8, 20),), ((0,),), (32,)), [LN3, 0, LN3, 0, 0, 0, LN3], [55, 6, 73, 26], [1 / 4, 3 / 8]),
        (YOLOv5(1, ((8, 20),), ((0,),), (32,)), [0, 0, 0, 0, LN3, math.nan], [44, 6, 52, 26], [3 / 4]),
        (YOLOX(2, (32,)), [0.25, 0.5, LN2, 0, 0, 0, LN3], [8, 0, 72, 32], [1 / 4, 3 / 8]),
        (YOLOv8(2, (32,), 1), [0.5, 0.25, 1, -0.125, 0, LN3], [32, 8, 80, 12], [1 / 2, 3 / 4]),
        (YOLOv8(2, (32,), 2), [0, 0, LN3, 0, 0, LN3, 0, 0, 0, LN3], [32, 8, 72, 32], [1 / 2, 3 / 4]),
    ],
)
def test_box_in_the_top_right_cell(head, values, box, scores):
    cells = torch.tensor(values).expand(1, 2, 2, -1)
    if isinstance(head, YOLOv8):
        pred = cells.flatten(1, 2).transpose(1, 2).split([4 * head.reg_max, 2], 1)
    else:
        pred = {"YOLOv1": cells, "YOLOv5": cells[:, None]}.get(head.kind, cells.permute(0, 3, 1, 2))
    found_boxes, found_scores = ops.decode(pred, head, image_size=(64, 64))
    assert found_boxes[0, 1].tolist() == pytest.approx(box, abs=1e-4)
    assert found_scores[0, 1].tolist() == pytest.approx(scores)


@pytest.mark.parametrize("name", ["v1", "v1-darknet", "v2", "v3", "v5", "yolo26", "yolox"])
def test_boxes_are_listed_by_level_anchor_row_and_column(name):
    head = HEADS[name]
    boxes, _ = ops.decode([torch.zeros(shape) for shape in shapes(head, 1)], head, image_size=SIZE)
    within = 0 if head.kind in ("YOLOv1", "YOLOX") else 0.5
    expected = [
        [(column + within) * SIZE[1] / columns, (row + within) * SIZE[0] / rows]
        for anchors, rows, columns in head.geometry(1, SIZE).levels
        for _, row, column in np.ndindex(anchors, rows, columns)
    ]
    torch.testing.assert_close((boxes[0, :, :2] + boxes[0, :, 2:]) / 2, torch.tensor(expected))


def test_tree_scores_are_products_along_the_path():
    _, scores = ops.decode(torch.zeros(1, 17, 1, 1), YOLOv2(len(TREE), ((9, 9),), tree=TREE))
    assert (1 / scores[0, 0]).tolist() == pytest.approx([4, 4, 12, 12, 12, 4, 24, 24, 8, 8, 48, 48])


@over_heads(*MAIN, "v2-tree", "v1-darknet")
def test_types_extremes_and_no_images(head):
    pred = [(100 * tensor.sign()).half() for tensor in random_pred(head)]
    with torch.autocast("cpu", torch.bfloat16):
        found = ops.decode(pred, head, image_size=SIZE)
    assert all(part.dtype == torch.float32 and part.isfinite().all() for part in found)
    wide = ops.decode([tensor.double() for tensor in pred], head, image_size=SIZE)
    assert all(part.dtype == torch.float64 for part in wide)
    torch.testing.assert_close(found, wide, check_dtype=False, rtol=1e-5, atol=1e-3)
    empty = ops.decode(random_pred(head, 0), head, image_size=SIZE)
    assert [part.shape for part in empty] == [part[:0].shape for part in found]
