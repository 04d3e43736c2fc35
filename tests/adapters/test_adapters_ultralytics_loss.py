"""``DetectionLoss`` against the installed Ultralytics."""

import copy
import functools
import itertools
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from libraries import signature, ultralytics_batch, ultralytics_model, ultralytics_preds

from yolo_fast import YOLOv8, ops
from yolo_fast.adapters.ultralytics import DetectionLoss, criterion, probes
from yolo_fast.samples import make_rows

ultralytics = pytest.importorskip("ultralytics")
stock_loss = pytest.importorskip("ultralytics.utils.loss")
pytestmark = pytest.mark.usefixtures("tame_ultralytics")


def inputs(model, boxes=5, seed=0):
    rows = make_rows(4, boxes, model.model[-1].nc, seed=seed)
    return ultralytics_preds(model, 4, (96, 160), seed), ultralytics_batch(rows)


def outcome(criterion, preds, batch):
    """The losses, the logged items, and the gradients under unequal weights for the three losses."""
    branches = preds.values() if "one2one" in preds else [preds]
    leaves = [branch[name] for branch in branches for name in ("boxes", "scores")]
    losses, items = criterion(preds, batch)
    return losses.detach(), items, torch.autograd.grad(losses @ torch.tensor([1.0, 2.0, 3.0]), leaves)


def assert_same(ours, theirs, preds, batch):
    torch.testing.assert_close(
        outcome(ours, preds, batch), outcome(theirs, preds, batch), rtol=1e-4, atol=1e-5
    )


def ran_ours(criterion, preds, batch):
    """Only ours checks its rows."""
    try:
        criterion(preds, batch | {"bboxes": batch["bboxes"] + 50})
    except ValueError:
        return True
    return False


def test_its_signature_is_ultralytics():
    assert signature(DetectionLoss) == signature(stock_loss.v8DetectionLoss)


@pytest.mark.parametrize("boxes", [0, 1, 6])
@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({}, ()),
        ({"classes": 1, "reg_max": 1}, (7, 1)),
        ({"classes": 3, "class_weights": torch.tensor([0.5, 1, 3])}, (13,)),
        ({"classes": 2, "strides": (4, 8, 16, 32)}, ()),
        ({"classes": 2, "strides": (16,)}, ()),
    ],
)
def test_loss_equals_ultralytics(options, limits, boxes, caplog):
    model = ultralytics_model(**options)
    assert_same(
        DetectionLoss(model, *limits),
        stock_loss.v8DetectionLoss(model, *limits),
        *inputs(model, boxes, boxes),
    )
    assert not caplog.records


@pytest.mark.parametrize("make", [DetectionLoss, lambda model: stock_loss.E2ELoss(model, DetectionLoss)])
def test_two_branches_follow_the_stock_schedule(make):
    model = ultralytics_model(classes=3, reg_max=1)
    model.model[-1].one2one_cv2 = torch.nn.Identity()
    (many, batch), (one, _) = inputs(model), inputs(model, seed=1)
    preds, ours, theirs = {"one2many": many, "one2one": one}, make(model), stock_loss.E2ELoss(model)
    for _ in range(2):
        assert_same(ours, theirs, preds, batch)
        ours.update()
        theirs.update()
    assert ran_ours(ours, preds, batch)
    assert_same(pickle.loads(pickle.dumps(ours)), theirs, preds, batch)


@pytest.mark.parametrize("make", [DetectionLoss, criterion])
def test_a_copy_is_ours_and_a_pickle_is_stock(make):
    model = ultralytics_model(classes=3)
    ours = make(model)
    assert ran_ours(copy.deepcopy(ours), *inputs(model))
    assert b"yolo_fast" not in pickle.dumps(ours)
    assert type(pickle.loads(pickle.dumps(ours))) is stock_loss.v8DetectionLoss


def test_building_it_draws_no_random_numbers():
    model = ultralytics_model(args={"box": 7.5, "cls": 0.5, "dfl": 1.5})
    state = torch.get_rng_state()
    assert ran_ours(DetectionLoss(model), *inputs(model))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("make", [DetectionLoss, criterion])
def test_later_changes_to_its_settings_count(make, caplog):
    model = ultralytics_model(classes=2)
    ours, theirs = make(model), stock_loss.v8DetectionLoss(model)
    edits = [
        lambda loss: None,
        lambda loss: setattr(loss, "hyp", SimpleNamespace(box=1.0, cls=2.0, dfl=3.0)),
        lambda loss: setattr(loss, "class_weights", torch.tensor([[[2.0, 0.5]]])),
        lambda loss: loss.class_weights.data.add_(1),
        lambda loss: setattr(loss.hyp, "box", 4),
        lambda loss: setattr(loss.assigner, "topk2", 3),
        lambda loss: setattr(loss, "assigner", stock_loss.TaskAlignedAssigner(5, 2, 1.0, 4.0)),
    ]
    for edit in edits:
        edit(ours)
        edit(theirs)
        assert_same(ours, theirs, *inputs(model))
        assert ran_ours(ours, *inputs(model))
    assert not caplog.records


class Doubled(stock_loss.BboxLoss):
    def forward(self, *args):
        return [2 * loss for loss in super().forward(*args)]


def halved(function):
    return lambda *args, **options: function(*args, **options) / 2


class HalvedDFL(stock_loss.DFLoss):
    __call__ = halved(stock_loss.DFLoss.__call__)


CUSTOMISATIONS = {
    "a part": lambda loss, _: setattr(loss, "bbox_loss", Doubled(16)),
    "a part's class": lambda loss, _: setattr(loss.bbox_loss, "__class__", Doubled),
    "a part's part": lambda loss, _: setattr(loss.bbox_loss.dfl_loss, "__class__", HalvedDFL),
    "a stock part": lambda loss, _: setattr(loss, "bce", torch.nn.MSELoss(reduction="none")),
    "a part's setting": lambda loss, _: setattr(loss.assigner, "stride_val", 0),
    "a part's buffer": lambda loss, _: setattr(loss.bce, "pos_weight", torch.tensor(3.0)),
    "a hook": lambda loss, _: loss.bce.register_forward_hook(lambda _, __, output: 2 * output),
    "a method": lambda loss, _: setattr(loss, "bbox_decode", halved(loss.bbox_decode)),
    "a tensor": lambda loss, _: loss.proj.mul_(0.5),
    "a class's method": lambda loss, patch: patch.setattr(stock_loss.DFLoss, "__call__", HalvedDFL.__call__),
    "a function": lambda loss, patch: patch.setattr(stock_loss, "bbox_iou", halved(stock_loss.bbox_iou)),
    "a learned gain": lambda loss, _: setattr(loss.hyp, "box", torch.tensor(2.0, requires_grad=True)),
    "a gain out of range": lambda loss, _: setattr(loss.hyp, "box", -1.0),
    "learned weights": lambda loss, _: setattr(loss, "class_weights", torch.ones(2).requires_grad_()),
}


@pytest.mark.parametrize("name", CUSTOMISATIONS)
def test_a_customisation_in_the_middle_of_a_run_is_followed(name, monkeypatch, caplog):
    model = ultralytics_model(classes=2)
    ours, theirs = criterion(model), stock_loss.v8DetectionLoss(model)
    assert_same(ours, theirs, *inputs(model))
    assert ran_ours(ours, *inputs(model))
    for loss in (ours, theirs):
        CUSTOMISATIONS[name](loss, monkeypatch)
    for seed in range(2):
        assert_same(ours, theirs, *inputs(model, seed=seed))
    assert not ran_ours(ours, *inputs(model))
    assert [line.startswith("yolo_fast: keeping Ultralytics' loss: ") for line in caplog.messages] == [True]


def test_a_subclass_under_the_stock_name_is_left(monkeypatch, caplog):
    monkeypatch.setattr(
        stock_loss, "v8DetectionLoss", type("v8DetectionLoss", (stock_loss.v8DetectionLoss,), {})
    )
    model = ultralytics_model(classes=2)
    assert not ran_ours(criterion(model), *inputs(model))
    assert caplog.messages == ["yolo_fast: keeping Ultralytics' loss: v8DetectionLoss is not covered"]


def test_a_criterion_built_from_the_class_of_ours_works():
    model = ultralytics_model(classes=2)
    assert_same(type(criterion(model))(model), stock_loss.v8DetectionLoss(model), *inputs(model))


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda loss, images: 1.01, "a test batch"),
        (lambda loss, images: 1.01 if images > probes.IMAGES else 1, "the first batch"),
        (lambda loss, images: setattr(loss, "calls", [getattr(loss, "calls", 0)]) or 1, "keeps state"),
    ],
)
def test_an_edited_ultralytics_never_silently_differs(factor, reason, monkeypatch, caplog):
    stock = stock_loss.v8DetectionLoss.loss

    @functools.wraps(stock)
    def edited(self, preds, batch):
        losses, items = stock(self, preds, batch)
        return losses * factor(self, len(preds["scores"])), items

    monkeypatch.setattr(stock_loss.v8DetectionLoss, "loss", edited)
    model = ultralytics_model(classes=2)
    ours = DetectionLoss(model)
    for seed in range(2):
        assert_same(ours, stock_loss.v8DetectionLoss(model), *inputs(model, seed=seed))
    assert len(caplog.messages) == 1
    assert reason in caplog.text


def test_an_ultralytics_with_the_same_loss_and_another_gradient_is_noticed(monkeypatch, caplog):
    stock = stock_loss.bbox_iou

    @functools.wraps(stock)
    def edited(*args, **options):
        iou = stock(*args, **options)
        return 1.1 * iou - 0.1 * iou.detach()

    monkeypatch.setattr(stock_loss, "bbox_iou", edited)
    model = ultralytics_model(classes=2)
    assert_same(DetectionLoss(model), stock_loss.v8DetectionLoss(model), *inputs(model))
    assert caplog.messages == [
        "yolo_fast: keeping Ultralytics' loss: on a test batch it has another gradient"
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_can_be_built_and_called_while_validating(mode, caplog):
    model = ultralytics_model(classes=2)
    expected = stock_loss.v8DetectionLoss(model)(*inputs(model))
    with mode():
        torch.testing.assert_close(DetectionLoss(model)(*inputs(model)), expected, rtol=1e-4, atol=0)
    assert not caplog.records


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)])
@pytest.mark.parametrize("limits", [(10, None), (7, 1), (1, None)])
@pytest.mark.parametrize(("classes", "reg_max"), [(1, 1), (3, 1), (3, 16), (80, 16)])
def test_the_test_batch_tells_the_rules_for_small_boxes_apart(classes, reg_max, limits, strides):
    preds, batch = probes.loss_batch(strides, reg_max, classes, "cpu")
    head = YOLOv8(num_classes=classes, strides=strides, reg_max=reg_max, top_k=limits[0], top_k2=limits[1])
    inputs, size = (
        ((preds["boxes"], preds["scores"]), torch.column_stack(list(batch.values()))),
        16 * strides[0],
    )
    terms = [
        ops.yolo_loss(*inputs, replace(head, widen_below=rule), image_size=(size, size), return_terms=True)[1]
        for rule in (None, strides[0], 0)
    ]
    for a, b in itertools.combinations(terms, 2):
        assert not all(a[name].allclose(b[name], rtol=2e-3) for name in head.terms)


def test_the_interface_and_small_box_rule_of_early_releases(monkeypatch, caplog):
    """They log a tensor, and widen only the sides under the first stride."""
    loss, assigner = stock_loss.v8DetectionLoss, stock_loss.TaskAlignedAssigner
    stock, select = loss.loss, assigner.select_candidates_in_gts

    @functools.wraps(stock)
    def logs_a_tensor(self, preds, batch):
        losses, items = stock(self, preds, batch)
        return losses, torch.stack(list(items.values()))

    @functools.wraps(select)
    def widens_less(self, points, boxes, valid):
        centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        sizes = sizes.masked_fill((sizes < 8) & valid.bool(), 16)
        return ((points - centres[:, :, None]).abs() < sizes[:, :, None] / 2).all(3)

    monkeypatch.setattr(loss, "loss", logs_a_tensor)
    monkeypatch.setattr(assigner, "select_candidates_in_gts", widens_less)
    model = ultralytics_model(classes=2)
    ours = criterion(model)
    assert_same(ours, loss(model), *inputs(model))
    assert ran_ours(ours, *inputs(model))
    assert not caplog.records
