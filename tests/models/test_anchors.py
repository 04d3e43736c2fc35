import numpy as np
import pytest
import torch

from yolo_fast import YOLOv2, YOLOv3, anchors, fit_anchors


@pytest.mark.parametrize(("k", "least"), [(5, 0.60), (9, 0.67)])
def test_voc_reaches_the_papers_mean_iou(data_dir, k, least):
    sizes = np.load(data_dir / "voc2007_trainval_targets.npz")["targets"][:, 4:]
    assert anchors.mean_best_iou(sizes, fit_anchors(sizes, k)) >= least


@pytest.mark.parametrize("seed", range(3))
def test_clusters_are_found_in_order_of_area(seed):
    centres = torch.tensor([[10.0, 12], [20, 80], [90, 30], [200, 220]])
    noise = 0.05 * torch.randn(400, 2, generator=torch.Generator().manual_seed(seed))
    sizes = torch.cat([centres.repeat(100, 1) * noise.exp(), torch.zeros(300, 2)])
    found = fit_anchors(sizes, 4, seed)
    torch.testing.assert_close(found, centres, rtol=0.03, atol=0)
    assert torch.equal(found, fit_anchors(sizes.tolist(), 4, seed))


def test_fewer_different_sizes_than_anchors():
    assert fit_anchors([(3, 4)] * 5, 2).tolist() == [[3, 4], [3, 4]]


def test_mean_best_iou_leaves_out_boxes_without_area():
    assert anchors.mean_best_iou([(2, 2), (4, 1), (0, 3)], [(2, 2), (8, 8)]) == pytest.approx((1 + 1 / 3) / 2)


def test_boxes_collide_in_one_image_cell_and_anchor():
    rows = torch.tensor(
        [
            [0, 0, 0.1, 0.1, 0.1, 0.1],
            [0, 1, 0.4, 0.4, 0.1, 0.1],  # in the first box's cell at stride 32, but not at 16
            [0, 0, 0.1, 0.1, 0.9, 0.9],  # another anchor
            [1, 0, 0.1, 0.1, 0.1, 0.1],  # another image
            [1, 0, 0.1, 0.1, 0.0, 0.1],  # no area
            [-1, 0, 0.1, 0.1, 0.1, 0.1],  # padding
        ]
    )
    sizes = ((6, 6), (60, 60))
    assert anchors.collision_share(rows, YOLOv2(anchors=sizes), (64, 64)) == 1 / 4
    fine = YOLOv3(anchors=sizes, masks=((1,), (0,)), strides=(32, 16))
    assert anchors.collision_share(rows, fine, (64, 64)) == 0
    assert anchors.collision_share(rows[:0], fine, (64, 64)) == 0


@pytest.mark.parametrize(
    ("sizes", "k", "message"),
    [
        ([(1, 2)], 2, "number of boxes, 1"),
        ([(1, 2)], 0, "k must be"),
        ([1, 2], 1, r"\[n, 2\]"),
        ([(1, 2), (float("nan"), 1)], 1, "row 1"),
    ],
)
def test_errors_say_what_is_wrong(sizes, k, message):
    with pytest.raises(ValueError, match=message):
        fit_anchors(sizes, k)
