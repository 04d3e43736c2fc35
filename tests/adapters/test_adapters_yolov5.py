"""The YOLOv5 drop-ins, on mock models."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import golden
import libraries
import pytest
import torch
from doc_examples import run_examples

from yolo_fast import YOLOv5, reference
from yolo_fast.adapters.yolov5 import ComputeLoss, non_max_suppression
from yolo_fast.samples import make_rows

HEAD = YOLOv5(num_classes=4)


def inputs(head=HEAD, boxes=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [
        (2, len(m), 128 // s, 192 // s, 5 + head.num_classes)
        for m, s in zip(head.masks, head.strides, strict=True)
    ]
    pred = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    return pred, make_rows(2, boxes, head.num_classes, seed=seed)


def assert_is_the_loss_of(head, criterion, pred, targets):
    total, items = criterion(pred, targets)
    expected, terms = reference.yolo_loss(pred, targets, head, reduction="sum", return_terms=True)
    assert not items.requires_grad
    torch.testing.assert_close(
        (total, items, torch.autograd.grad(total, pred)),
        (
            expected[None],
            torch.stack([terms[name] for name in head.terms]) / 2,
            torch.autograd.grad(expected, pred),
        ),
        rtol=1e-4,
        atol=1e-6,
    )


def test_loss_matches_the_original():
    case = golden.load("yolov5")
    pred = [level.requires_grad_() for level in case.pred]
    total, items = ComputeLoss(libraries.yolov5_model(case.head))(pred, case.rows)
    assert total.tolist() == pytest.approx([case.loss], rel=1e-4)
    assert items.tolist() == pytest.approx(case.terms, rel=1e-4)
    torch.testing.assert_close(list(torch.autograd.grad(total, pred)), case.grads, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("boxes", [0, 6])
def test_every_hyperparameter_reaches_the_head(boxes):
    hyp = {"box": 0.1, "obj": 0.7, "cls": 0.3, "cls_pw": 2, "obj_pw": 3, "anchor_t": 2.5, "fl_gamma": 1.5}
    criterion = ComputeLoss(SimpleNamespace(module=libraries.yolov5_model(HEAD, **hyp, label_smoothing=0.1)))
    criterion.gr, criterion.balance[0] = 0.5, 2.0
    head = replace(
        HEAD, lambda_box=0.1, lambda_obj=0.7, lambda_class=0.3, class_pos_weight=2, obj_pos_weight=3
    )
    head = replace(head, anchor_threshold=2.5, focal_gamma=1.5, label_smoothing=0.1, iou_ratio=0.5)
    assert_is_the_loss_of(replace(head, balance=(2, 1, 0.4)), criterion, *inputs(boxes=boxes))


def test_four_levels_of_one_class_without_strides():
    head = YOLOv5(1, HEAD.anchors[:8], [(0, 1), (2, 3), (4, 5), (6, 7)], (8, 16, 32, 64))
    model = libraries.yolov5_model(head)
    del model.model[-1].stride
    assert_is_the_loss_of(head, ComputeLoss(model), *inputs(head))


def test_an_option_that_is_not_covered_cannot_be_set():
    with pytest.raises(AttributeError, match="sort_obj_iou"):
        ComputeLoss(libraries.yolov5_model()).sort_obj_iou = True


def test_autobalance_moves_each_levels_weight_after_using_it():
    criterion, balance = ComputeLoss(libraries.yolov5_model(HEAD, obj=0.5), autobalance=True), [4.0, 1.0, 0.4]
    for seed in range(3):
        pred, targets = inputs(seed=seed)
        pred = [level - 7 for level in pred]  # a small objectness loss moves the weights visibly
        assert_is_the_loss_of(replace(HEAD, balance=balance, lambda_obj=0.5), criterion, pred, targets)
        for level, only in enumerate(torch.eye(3)):
            _, terms = reference.yolo_loss(pred, targets, replace(HEAD, balance=only), return_terms=True)
            balance[level] = 0.9999 * balance[level] + 0.0001 / terms["objectness"].item()
        balance = [weight / balance[1] for weight in balance]
        assert criterion.balance.tolist() == pytest.approx(balance, rel=1e-5)
    assert balance != pytest.approx([4.0, 1.0, 0.4], rel=1e-3)
    assert criterion([level * torch.nan for level in pred], targets)[0].isnan()
    assert criterion.balance.tolist() == pytest.approx(balance, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"multi_label": True}, {"agnostic": True}, {"classes": [0, 2, 99], "multi_label": True}],
    ids=str,
)
@pytest.mark.parametrize(("images", "classes", "masks"), [(1, 1, 0), (3, 5, 0), (3, 3, 8)])
@pytest.mark.parametrize("conf", [0.001, 0.25, 1.0])
def test_nms_follows_the_originals_procedure(conf, images, classes, masks, options):
    pytest.importorskip("torchvision")
    prediction = libraries.crowded(images, 200, 1 + classes, masks).mT.contiguous()
    prediction[1:2, :, 4] = 0
    before = prediction.clone()
    found = non_max_suppression((prediction, None), conf, nm=masks, **options)
    assert torch.equal(prediction, before)
    expected = libraries.plain_yolov5_nms(prediction, conf, nm=masks, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("images", [1, 3])
def test_gradients_flow_through_the_kept_rows(images):
    pytest.importorskip("torchvision")
    prediction = libraries.crowded(images, 100, 4, 2).mT.requires_grad_()
    ours, plain = (
        torch.cat(nms(prediction, nm=2)) for nms in (non_max_suppression, libraries.plain_yolov5_nms)
    )
    torch.testing.assert_close(
        *[(x, torch.autograd.grad(x.square().sum(), prediction)) for x in (ours, plain)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_known_boxes_score_one_and_suppress(dtype):
    prediction = torch.tensor([[[10, 10, 8, 8, 0.5, 0, 1]], [[10, 10, 8, 8, 0.5, 0, 1]]], dtype=dtype)
    labels = [torch.tensor([[1, 11, 10, 8, 8], [0, 50, 50, 2, 2.0]]), torch.zeros(0, 5)]
    found = non_max_suppression(prediction, labels=labels)
    assert [rows.tolist() for rows in found] == [
        [[7, 6, 15, 14, 1, 1], [49, 49, 51, 51, 1, 0]],
        [[6, 6, 14, 14, 0.5, 1]],
    ]
    assert [len(rows) for rows in non_max_suppression(prediction, 0.9, labels=labels, max_det=1)] == [1, 0]


def test_nms_errors():
    with pytest.raises(ValueError, match=r"\[N, A, 5 \+ C \+ 32\]"):
        non_max_suppression(torch.zeros(1, 9, 8), nm=32)
    with pytest.raises(ValueError, match="between 0 and 1"):
        non_max_suppression(torch.zeros(1, 9, 8), iou_thres=1.5)


def test_the_example_in_the_docs(monkeypatch):
    train, val, ran = ModuleType("train"), ModuleType("val"), []
    train.run = lambda **options: ran.append((train.ComputeLoss, val.non_max_suppression))
    monkeypatch.setitem(sys.modules, "train", train)
    monkeypatch.setitem(sys.modules, "val", val)
    run_examples("adapters.md", "YOLOv5")
    assert ran == [(ComputeLoss, non_max_suppression)]
