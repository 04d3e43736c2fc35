"""Masks, keypoints and rotated boxes beside Ultralytics: losses, mask assembly, NMS and a whole step."""

import functools
from functools import partial

import libraries
import pytest
import torch
from harness.cases import cases, need
from harness.gpu import rotating
from harness.results import FLOOR, GRAPH, OURS
from loss_peers import assert_same_step, training_step, zeroing
from nms_peers import assert_nearly_same
from nms_scenes import scene

from yolo_fast import YOLOv8OBB, YOLOv8Pose, YOLOv8Seg, ops
from yolo_fast.adapters import ultralytics
from yolo_fast.samples import make_pred, make_rows, make_targets

HEADS = {"masks": YOLOv8Seg(80), "keypoints": YOLOv8Pose(1), "rotated boxes": YOLOv8OBB(15)}
SIZES = {"masks": (16, 640), "keypoints": (16, 640), "rotated boxes": (4, 1024)}


@functools.lru_cache(maxsize=1)
def inputs(task, images, side, objects, device):
    """Our step and Ultralytics', and the tensors that they differentiate."""
    head, size = HEADS[task], (side, side)
    model, preds, batch = libraries.ultralytics_task(head, images, size, objects, device=device)
    rows = torch.column_stack([batch["batch_idx"], batch["cls"], batch["bboxes"]])
    extras = {"mask_map": batch.get("masks"), "keypoints": batch.get("keypoints")}
    extras = {name: tensor for name, tensor in extras.items() if tensor is not None}
    names, criterion = [name for name in preds if name != "feats"], model.init_criterion()
    if side <= 64:  # a rehearsal, on so few points that Ultralytics' ties would show
        libraries.without_ties(criterion)

    def theirs(pred):
        return criterion(preds | dict(zip(names, pred, strict=True)), batch)[0].sum()

    ours = partial(ops.yolo_loss, targets=rows, head=head, image_size=size, reduction="sum", **extras)
    pred = libraries.outputs_of(preds)
    return training_step(ours, pred), training_step(theirs, pred), pred


@cases(
    "task images side objects",
    [(task, *SIZES[task], objects) for task in HEADS for objects in (7, 50, 300)],
    [GRAPH, FLOOR, "Ultralytics"],
    headline=[("masks", 16, 640, 50)],
    small=[(task, 1, 64, 2) for task in HEADS],
)
def test_loss(measure, task, images, side, objects, device, contender):
    need("ultralytics")
    case = f"Task loss, {task}, batch {images}, {objects} objects per image"
    ours, theirs, pred = inputs(task, images, side, objects, device)
    if contender == FLOOR:
        measure(case, f"{FLOOR}: zeroing the gradient", zeroing(pred))
    elif contender.startswith(OURS):
        assert measure(case, contender, ours, peak=True)[0].isfinite()
    else:
        assert_same_step(ours(), measure(case, contender, theirs, peak=True, slow=task == "masks"))


@cases("count side upsample", [(100, 640, True), (300, 640, False)], ["Ultralytics"], small=[(3, 64, True)])
def test_mask_assembly(measure, count, side, upsample, device, contender):
    stock, head, size = need("ultralytics.utils.ops").process_mask, HEADS["masks"], (side, side)
    pred = make_pred(head, 1, size, device)
    found = ops.detect(pred, head, image_size=size, score_threshold=0, iou_threshold=1, max_detections=count)
    centres, sides = (side * make_rows(1, count, 1, device)[None, :, 2:]).chunk(2, 2)
    found = found._replace(boxes=torch.cat([centres - sides / 2, centres + sides / 2], 2))

    def ours(prototypes):
        return partial(ops.masks, [*pred[:3], prototypes], found, head, image_size=size, upsample=upsample)

    def theirs(prototypes):
        coefficients = pred[2][0].T[found.indices[0]]
        return partial(stock, prototypes[0], coefficients, found.boxes[0], size, upsample)

    case = f"Masks, assembling {count} at {side if upsample else side // 4} px"
    masks = measure(case, contender, rotating(ours if contender == OURS else theirs, [pred[3]]))
    expected = theirs(pred[3])()
    assert (
        masks != expected
    ).sum() <= 1e-4 * expected.sum()  # a logit within rounding of 0 may fall either way


@cases("labels", [(7,), (50,)], ["Ultralytics"])
def test_mask_iou(measure, labels, device, contender):
    stock = need("ultralytics.utils.metrics").mask_iou
    masks = make_targets(HEADS["masks"], 1, 300 + labels, (640, 640), device)[1]["masks"]
    truth, found = masks[:labels].float().flatten(1), masks[labels:]

    def theirs():
        return stock(truth, found.flatten(1).float())  # as the validator calls it

    call = partial(ops.mask_iou, truth, found.flatten(1)) if contender == OURS else theirs
    torch.testing.assert_close(
        measure(f"Masks, the IoU of 300 with {labels} labels", contender, call), theirs()
    )


@cases("count", [(1000,), (10_000,)], ["Ultralytics"], small=[(50,)])
def test_rotated_nms(measure, count, device, contender):
    """Candidates of 15 classes, around objects of all angles."""
    stock, generator = need("ultralytics.utils.nms").non_max_suppression, torch.Generator().manual_seed(0)
    corners, score = scene("clustered", count)
    centres, sides = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    place = (centres / 150).floor().sum(1, keepdim=True)  # neighbours have much the same class and angle
    scores = torch.zeros(count, 15).scatter(1, place.long() % 15, 0.3 + 0.7 * score[:, None])
    angles = (place + 0.1 * torch.randn(count, 1, generator=generator)) % 3
    prediction = torch.cat([centres, sides, scores, angles], 1).T[None].contiguous().to(device)

    def call(nms):
        return nms(prediction, 0.25, 0.7, nc=15, rotated=True, max_time_img=60, return_idxs=True)[1][0]

    nms = ultralytics.non_max_suppression if contender == OURS else stock
    case, slow = f"Ultralytics' NMS, rotated, {count:,} candidates", contender != OURS and count > 1000
    kept = measure(case, contender, partial(call, nms), peak=True, slow=slow)
    assert_nearly_same(kept.tolist(), call(ultralytics.non_max_suppression).tolist())


@pytest.mark.parametrize("objects", [7, pytest.param(50, marks=pytest.mark.headline), 300])
def test_training_step(measure_in_turns, tame_ultralytics, device, objects):
    images = libraries.smooth_images(4, 640)
    model = libraries.calibrated("yolo11n-seg.yaml", images).model.to(device).train()
    model.args = need("ultralytics.cfg").get_cfg()
    batch = libraries.ultralytics_task(HEADS["masks"], 4, (640, 640), objects, device=device)[2]
    images, optimizer = images.to(device), torch.optim.SGD(model.parameters(), 0.0, momentum=0.9)

    def step(criterion):
        optimizer.zero_grad()
        loss = criterion(model(images), batch)[0].sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    ours, theirs = partial(step, ultralytics.criterion(model)), partial(step, model.init_criterion())
    case = f"Whole step, yolo11n-seg, training, {objects} objects per image"
    losses = measure_in_turns(case, ours, "Ultralytics", theirs, 3 if objects > 7 else 5)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)  # at a learning rate of 0
