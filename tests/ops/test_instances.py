"""The masks, keypoints and rotated boxes that ``decode`` and ``detect`` lead to."""

import math

import pytest
import torch
from loss_cases import HEADS, SIZE, random_pred, skip_without_kernel
from task_cases import TASK_HEADS, over_tasks

from yolo_fast import Detections, YOLOv8, YOLOv8OBB, YOLOv8Pose, YOLOv8Seg, ops
from yolo_fast.reference import v8_seg


def detected(head):
    pred = random_pred(head)
    return pred, ops.detect(pred, head, image_size=SIZE, score_threshold=0.8, max_detections=40)


def listed(boxes, indices):
    indices = torch.tensor([indices])
    return Detections(torch.tensor([boxes]), indices.float(), indices, indices, (indices >= 0).sum(1))


@over_tasks("seg", "pose26")
def test_boxes_are_those_of_yolov8(head, backend, device):
    skip_without_kernel(backend, "detect", head)
    pred, options = random_pred(head), {"image_size": SIZE, "score_threshold": 0.8, "max_detections": 40}
    found = ops.detect([tensor.to(device) for tensor in pred], head, backend=backend, **options)
    plain = YOLOv8(head.num_classes, reg_max=head.reg_max)
    expected = ops.detect(pred[:2], plain, **options)
    assert 0 < found.counts.min() < 40
    torch.testing.assert_close(found, expected, check_device=False)


def test_masks_by_hand():
    """The logits -1 and 3, resized to four columns, are -1, 0, 2 and 3."""
    head = YOLOv8Seg(1, (4,), reg_max=1, num_prototypes=1)
    pred = [torch.zeros(1, 4, 1), torch.zeros(1, 1, 1), torch.ones(1, 1, 1), torch.tensor([[[[-1.0, 3]]]])]
    found = listed([[0, 0.5, 4, 3], [0, 0, 2.1, 4], [0, 0, 4, 4]], [0, 0, -1])
    masks = ops.masks(pred, found, head, image_size=(4, 4))
    assert masks.dtype == torch.uint8
    assert masks[0, 0].tolist() == [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]]
    assert masks[0, 1].tolist() == [[0, 0, 1, 0]] * 4
    assert not masks[0, 2].any()
    coarse = ops.masks(pred, found, head, image_size=(4, 4), upsample=False)
    assert coarse[0].tolist() == [[[0, 0]], [[0, 1]], [[0, 0]]]


@pytest.mark.parametrize("upsample", [True, False])
def test_masks_are_those_of_ultralytics(upsample, monkeypatch):
    pytest.importorskip("ultralytics", minversion="8.4.190")
    from ultralytics.utils.ops import process_mask

    monkeypatch.setattr(v8_seg, "BLOCK", 30_000)
    head = TASK_HEADS["seg26"]
    pred, found = detected(head)
    masks = ops.masks(pred, found, head, image_size=SIZE, upsample=upsample)
    for image, count in enumerate(found.counts.tolist()):
        coefficients = pred[2][image].T[found.indices[image, :count]]
        expected = process_mask(pred[3][image], coefficients, found.boxes[image, :count], SIZE, upsample)
        assert expected.any()
        assert torch.equal(masks[image, :count], expected)
        assert not masks[image, count:].any()


@pytest.mark.parametrize(("from_centre", "position"), [(False, [32.0, 8]), (True, [32.0, 20])])
def test_keypoints_by_hand(from_centre, position):
    """Point 3 is at column 1 and row 1."""
    head = YOLOv8Pose(1, (16,), reg_max=1, num_keypoints=2, from_centre=from_centre)
    pred = [torch.zeros(1, 4, 4), torch.zeros(1, 1, 4), torch.zeros(1, 6, 4)]
    pred[2][0, 3:, 3] = torch.tensor([0.5, -0.25, math.log(3)])
    keypoints = ops.keypoints(pred, listed([[0.0] * 4] * 2, [3, -1]), head, image_size=(32, 32))
    assert keypoints.shape == (1, 2, 2, 3)
    torch.testing.assert_close(keypoints[0, 0, 1], torch.tensor([*position, 0.75]))
    assert not keypoints[0, 1].any()


def test_a_rotated_box_by_hand():
    """A quarter turn clockwise takes the width's direction from right to down."""
    pred = [
        torch.tensor([1.0, 0.5, 3, 0.5]).view(1, 4, 1),
        torch.zeros(1, 1, 1),
        torch.full((1, 1, 1), math.pi / 2),
    ]
    boxes, scores = ops.decode(pred, YOLOv8OBB.yolo26(num_classes=1, strides=(8,)), image_size=(8, 8))
    torch.testing.assert_close(boxes, torch.tensor([[[4, 12, 32, 8, math.pi / 2]]]))
    assert scores.tolist() == [[[0.5]]]


@over_tasks("obb", "obb26")
@pytest.mark.parametrize("overlap", ["iou", "probiou"])
def test_rotated_detections_are_decoded_boxes_that_do_not_overlap(overlap, head):
    pred, options = random_pred(head), {"overlap": overlap, "iou_threshold": 0.3, "class_agnostic": True}
    found = ops.detect(pred, head, image_size=SIZE, score_threshold=0, **options)
    boxes, scores = ops.decode(pred, head, image_size=SIZE)
    for image, count in enumerate(found.counts.tolist()):
        kept = ops.nms_rotated(boxes[image], scores[image].amax(1), 0.3, overlap=overlap)
        assert 0 < len(kept) < boxes.shape[1]
        assert torch.equal(found.indices[image, :count], kept)
        torch.testing.assert_close(found.boxes[image, :count], boxes[image, kept])


@pytest.mark.parametrize(("op", "name"), [(ops.masks, "seg"), (ops.keypoints, "pose")])
def test_bad_arguments(op, name):
    head = TASK_HEADS[name]
    pred, found = detected(head)
    with pytest.raises(ValueError, match=f"YOLOv8 has no {op.__name__}: only {head.kind}"):
        op(pred[:2], found, HEADS["v8"], image_size=SIZE)
    with pytest.raises(TypeError, match="what detect gives"):
        op(pred, found.to_list(), head, image_size=SIZE)
    with pytest.raises(ValueError, match=r"boxes \[2, K, 4\]"):
        op(pred, Detections(*(field[:1] for field in found)), head, image_size=SIZE)
    with pytest.raises(ValueError, match="from this pred"):
        op(pred, found._replace(indices=found.indices + 1000), head, image_size=SIZE)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("overlap", ["iou", "probiou"])
@pytest.mark.parametrize("multi_label", [False, True])
@over_tasks("obb", "obb26")
def test_rotated_detections_are_the_references(head, multi_label, overlap, backend, device):
    pred = random_pred(head)
    options = {"image_size": SIZE, "score_threshold": 0.6, "multi_label": multi_label, "overlap": overlap}
    expected = ops.detect(pred, head, iou_threshold=0.2, backend="reference", **options)
    unsuppressed = ops.detect(pred, head, iou_threshold=1, backend="reference", **options)
    assert 0 < expected.counts.sum() < unsuppressed.counts.sum()
    found = ops.detect([x.to(device) for x in pred], head, iou_threshold=0.2, backend=backend, **options)
    assert found.boxes.shape[2] == 5
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4, check_device=False)
