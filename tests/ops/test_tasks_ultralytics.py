"""The losses of masks, keypoints and rotated boxes against the installed Ultralytics, on random batches."""

from types import SimpleNamespace

import golden
import pytest
import torch
from loss_cases import random_pred, skip_without_kernel
from task_cases import as_map

from yolo_fast import YOLOv8OBB, YOLOv8Pose, YOLOv8Seg, ops
from yolo_fast.samples import make_targets

library = pytest.importorskip("ultralytics.utils.loss")
pytest.importorskip("ultralytics", minversion="8.4.190")

SIZE, BATCH = (128, 160), 3
GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "pose": 12.0, "kobj": 1.0, "rle": 1.0, "angle": 1.0}
ONE_TO_ONE = {"num_classes": 3, "top_k": 7, "top_k2": 1}
SEG, POSE = ("mask_coefficient", "proto", "semantic"), ("kpts", "kpts_sigma")
CASES = {
    "seg": (YOLOv8Seg(3), "v8SegmentationLoss", SEG),
    "seg26": (YOLOv8Seg.yolo26(num_classes=3), "SegmentLoss26", SEG),
    "seg26-one-to-one": (YOLOv8Seg.yolo26(**ONE_TO_ONE), "SegmentLoss26", SEG),
    "pose": (YOLOv8Pose(3), "v8PoseLoss", POSE),
    "pose26": (YOLOv8Pose.yolo26(num_classes=3, oks_sigmas=[0.5] * 17), "PoseLoss26", POSE),
    "obb": (YOLOv8OBB(3), "v8OBBLoss", ("angle",)),
    "obb26-one-to-one": (YOLOv8OBB.yolo26(**ONE_TO_ONE), "v8OBBLoss", ("angle",)),
}


def library_loss(name, pred, rows, extras):
    """The sum of its terms, times the batch size."""
    head, criterion, outputs = CASES[name]
    model = torch.nn.Linear(1, 1)
    model.args = SimpleNamespace(**GAINS, overlap_mask="mask_map" in extras)
    module = SimpleNamespace(stride=torch.tensor(head.strides).float(), nc=3, reg_max=head.reg_max)
    module.kpt_shape, module.flow_model = [17, 3], SimpleNamespace(log_prob=golden.flow, parameters=list)
    model.model, model.kpt_oks_sigmas = [module], getattr(head, "oks_sigmas", None)
    preds = dict(zip(("boxes", "scores", *outputs), pred, strict=False))
    preds["feats"] = [torch.zeros(BATCH, 1, SIZE[0] // stride, SIZE[1] // stride) for stride in head.strides]
    batch = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]} | extras
    if "mask_map" in extras:
        batch["masks"] = extras["mask_map"]
        classes = torch.nn.functional.pad(rows[:, 1].view(BATCH, -1), (1, 0))
        batch["sem_masks"] = classes.gather(1, batch["masks"].flatten(1).long()).view_as(batch["masks"])
    if "semantic" in preds:
        preds["proto"] = (preds["proto"], preds.pop("semantic"))
    criterion = getattr(library, criterion)(model, tal_topk=head.top_k, tal_topk2=head.top_k2)
    return criterion(preds, batch)[0].sum()


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("seed", "count"), list(enumerate([1, 6, 20])))
def test_random_batches(seed, count, name, backend, device):
    head = CASES[name][0]
    skip_without_kernel(backend, "yolo_loss", head)
    pred, (rows, extras) = random_pred(head, BATCH, SIZE, seed), make_targets(head, BATCH, count, SIZE)
    if name == "pose26":
        pred.append(pred[2][:, :34] / 2)
    if name.startswith("seg26") or (name == "seg" and seed % 2):
        extras = {"mask_map": as_map(rows, extras["masks"], BATCH)[0]}
    pred = [tensor.requires_grad_() for tensor in pred]

    options = {"image_size": SIZE, "reduction": "sum", "backend": backend} | extras
    loss = ops.yolo_loss(pred, rows, head, **options)
    if name == "pose26":
        loss = loss + ops.flow_loss(pred, rows, head, golden.flow, **options)
    expected = library_loss(name, pred, rows, extras)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    for grad, right in zip(*(torch.autograd.grad(each, pred) for each in (loss, expected)), strict=True):
        floor = (1e-3 if "obb" in name else 1e-4) * right.abs().max().item()
        torch.testing.assert_close(grad, right, rtol=0, atol=floor)
