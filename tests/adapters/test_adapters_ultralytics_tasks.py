"""The losses, masks and NMS of segment, pose and obb against the installed Ultralytics."""

import pytest
import torch
from libraries import crowded, outputs_of, ultralytics_task, without_ties

from yolo_fast import YOLOv8OBB, YOLOv8Pose, YOLOv8Seg
from yolo_fast.adapters.ultralytics import criterion, masks, non_max_suppression
from yolo_fast.adapters.ultralytics.criteria import take_over
from yolo_fast.adapters.ultralytics.mask_iou import CheckedMaskIou
from yolo_fast.adapters.ultralytics.report import Report
from yolo_fast.adapters.ultralytics.ties import our_ties

stock_ops = pytest.importorskip("ultralytics.utils.ops")
stock_nms = pytest.importorskip("ultralytics.utils.nms")
pytestmark = pytest.mark.usefixtures("tame_ultralytics")

TASKS = {
    "segment": (YOLOv8Seg(3), {}),
    "segment, a mask per row": (YOLOv8Seg(1, num_prototypes=5), {"overlap": False}),
    "segment 26": (YOLOv8Seg.yolo26(num_classes=3), {"is_26": True}),
    "segment 26, a mask per row": (YOLOv8Seg.yolo26(num_classes=3), {"is_26": True, "overlap": False}),
    "pose": (YOLOv8Pose(1), {}),
    "pose in 2D": (YOLOv8Pose(2, (8, 16, 32, 64), num_keypoints=4, keypoint_dims=2), {}),
    "pose 26": (YOLOv8Pose.yolo26(num_classes=1), {"is_26": True}),
    "pose 26 in 2D": (YOLOv8Pose.yolo26(num_classes=2, num_keypoints=4, keypoint_dims=2), {"is_26": True}),
    "obb": (YOLOv8OBB(3), {}),
    "obb 26": (YOLOv8OBB.yolo26(num_classes=3), {}),
}


def task(name, boxes=4, seed=0):
    head, options = TASKS[name]
    return ultralytics_task(head, 3, (128, 192), boxes, seed=seed, **options)


def assert_same(ours, theirs, preds, batch):
    """The losses, the logged items, and the gradients under unequal weights, those of the flow included."""
    flow = getattr(theirs, "flow_model", None) if "kpts_sigma" in preds else None
    leaves, outcomes = [*outputs_of(preds), *(flow.parameters() if flow else [])], []
    for loss in (ours, theirs):
        losses, items = loss(preds, batch)
        outcomes.append(
            (losses, items, torch.autograd.grad(losses @ torch.arange(1.0, len(losses) + 1), leaves))
        )
    torch.testing.assert_close(*(outcome[:2] for outcome in outcomes), rtol=1e-4, atol=1e-6)
    for found, expected in zip(*(outcome[2] for outcome in outcomes), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()
    assert ours._checked_loss.covered


@pytest.mark.parametrize("limits", [(), (7, 1)], ids=str)
@pytest.mark.parametrize("name", TASKS)
def test_loss_equals_ultralytics(name, limits):
    model = task(name)[0]
    ours, theirs = (
        take_over(model.init_criterion(*limits), Report()),
        without_ties(model.init_criterion(*limits)),
    )
    for boxes in (0, 1, 6):
        assert_same(ours, theirs, *task(name, boxes, seed=boxes)[1:])


def test_a_crowded_batch_whose_mask_candidates_tie_stays_with_the_kernels():
    head = YOLOv8Seg.yolo26(num_classes=80)
    model, preds, batch = ultralytics_task(head, 2, (256, 256), 200, is_26=True)
    ours, theirs = criterion(model), model.init_criterion()
    losses, tied = ours(preds, batch)[0], theirs(preds, batch)[0]
    assert ours._checked_loss.covered
    assert not losses.allclose(tied, rtol=1e-3)
    with our_ties(theirs.assigner):
        torch.testing.assert_close(losses, theirs(preds, batch)[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 7, 40])
def test_the_comparisons_top_k_takes_what_a_stable_sort_does(k, largest):
    values = torch.randint(5, (6, 40, 3), generator=torch.Generator().manual_seed(k)).float()
    with our_ties(task("segment")[0].init_criterion().assigner):
        found = torch.topk(values, k, dim=1, largest=largest)
    expected = values.sort(dim=1, descending=largest, stable=True)
    assert torch.equal(found.values, expected.values[:, :k])
    assert torch.equal(found.indices.sort(1).values, expected.indices[:, :k].sort(1).values)


@pytest.mark.parametrize("name", ["segment 26", "pose 26"])
def test_validation_lacks_the_outputs_that_only_training_has(name):
    model, preds, batch = task(name)
    preds.pop("kpts_sigma", None)
    if "proto" in preds:
        preds["proto"] = preds["proto"][0]
    with torch.inference_mode():
        ours, theirs = criterion(model), without_ties(model.init_criterion())
        torch.testing.assert_close(ours(preds, batch), theirs(preds, batch), rtol=1e-4, atol=1e-6)
    assert ours._checked_loss.covered


@pytest.mark.parametrize("name", ["segment", "segment 26"])
def test_masks_of_another_size_than_the_prototypes(name):
    model, preds, batch = task(name)
    for labels in ("masks", "sem_masks"):
        batch[labels] = batch[labels].repeat_interleave(2, 1).repeat_interleave(2, 2)
    assert_same(criterion(model), without_ties(model.init_criterion()), preds, batch)


@pytest.mark.parametrize("name", ["segment 26", "pose 26", "obb"])
def test_every_gain_counts_when_it_changes(name):
    model, preds, batch = task(name)
    model.kpt_oks_sigmas = torch.linspace(0.05, 0.2, 17)
    ours, theirs = criterion(model), without_ties(model.init_criterion())
    assert_same(ours, theirs, preds, batch)
    vars(model.args).update(box=2.0, cls=3.0, dfl=4.0, pose=5.0, kobj=6.0, rle=7.0, angle=8.0)
    assert_same(ours, theirs, preds, batch)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("segment 26", lambda loss: setattr(loss.bcedice_loss, "weight_dice", 2.0)),
        ("pose 26", lambda loss: setattr(loss, "target_weights", torch.ones(17))),
        ("obb", lambda loss: setattr(loss.bbox_loss, "floor", 1.0)),
    ],
)
def test_a_changed_rule_of_a_task_is_left_to_ultralytics(name, edit, caplog):
    model, preds, batch = task(name)
    ours, theirs = criterion(model), model.init_criterion()
    ours(preds, batch)
    for loss in (ours, theirs):
        edit(loss)
    torch.testing.assert_close(ours(preds, batch), theirs(preds, batch), rtol=0, atol=0)
    assert "keeping Ultralytics' loss: on a test batch" in caplog.text


def detections(count, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corners = (1.4 * torch.rand(count, 2, 2, generator=generator) - 0.2).sort(1).values
    boxes = (corners * torch.tensor(size[::-1])).flatten(1)
    return torch.randn(8, 24, 32, generator=generator), torch.randn(count, 8, generator=generator), boxes


def assert_same_masks(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours != theirs).sum() <= 1e-4 * theirs.sum()  # a logit within rounding of 0 may fall either way


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("count", [0, 1, 50, 300])
def test_masks_equal_ultralytics(count, upsample):
    arguments = (*detections(count, (96, 128)), (96, 128), upsample)
    assert_same_masks(masks.process_mask(*arguments), stock_ops.process_mask(*arguments))


@pytest.mark.parametrize("count", [0, 3, 20])
@pytest.mark.parametrize("size", [(96, 128), (160, 256), (184, 256), (300, 211), (7, 30), (1, 2), (400, 1)])
def test_masks_at_the_original_size_equal_ultralytics(size, count):
    arguments = (*detections(count, size), size)
    assert_same_masks(masks.process_mask_native(*arguments), stock_ops.process_mask_native(*arguments))


def test_an_edited_mask_assembly_is_left_to_ultralytics(caplog):
    def edited(*arguments, **options):
        return 1 - stock_ops.process_mask(*arguments, **options)

    checked, arguments = masks.CheckedMasks(masks.process_mask, Report()), detections(3, (96, 128))
    assert torch.equal(checked(edited, *arguments, shape=(96, 128)), edited(*arguments, (96, 128)))
    assert caplog.messages == [
        "yolo_fast: keeping Ultralytics' mask assembly: on a test batch it gives other masks"
    ]


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_validators_mask_iou_is_ours_unless_it_differs(is_edited, monkeypatch, caplog):
    from ultralytics.models.yolo.segment import val

    stock, sizes = val.mask_iou, []

    def counted(labels, found):
        sizes.append(found.shape[1])
        return stock(labels, found) ** (1 + is_edited)

    monkeypatch.setattr(val, "mask_iou", counted)
    found = masks.process_mask(*detections(9, (96, 128)), (96, 128))
    preds = {"masks": found, "cls": torch.zeros(9), "bboxes": torch.zeros(9, 4)}
    batch = {name: tensor[:4].float() for name, tensor in preds.items()}
    batch["masks"][:, :9] = 0
    validator = val.SegmentationValidator()
    expected = validator._process_batch(preds, batch)["tp_m"]
    assert 0 < expected.sum() < 40
    with CheckedMaskIou(validator, Report())():
        for _ in range(3):
            assert (validator._process_batch(preds, batch)["tp_m"] == expected).all()
    assert sizes == [24 * 32] * (4 if is_edited else 2)
    assert ("other IoUs" in caplog.text) == is_edited


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conf_thres": 0.01, "iou_thres": 0.7, "multi_label": True},
        {"agnostic": True, "max_det": 5},
        {"classes": [1, 99]},
        {"conf_thres": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [1, 4])
def test_rotated_nms_equals_ultralytics(options, classes):
    prediction = crowded(3, 150, classes, 1)
    prediction[1, 4 : 4 + classes] = 0
    ours, theirs = (
        nms(prediction, nc=classes, rotated=True, return_idxs=True, **options)
        for nms in (non_max_suppression, stock_nms.non_max_suppression)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
