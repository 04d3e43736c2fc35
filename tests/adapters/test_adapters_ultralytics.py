"""``DetectionLoss`` and ``non_max_suppression`` against the installed Ultralytics."""

import copy
import functools
import inspect
import itertools
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from libraries import crowded, ultralytics_batch, ultralytics_model, ultralytics_preds

from yolo_fast import YOLOv8, ops
from yolo_fast.adapters.ultralytics import DetectionLoss, criterion, non_max_suppression, probes
from yolo_fast.adapters.ultralytics.nms import CheckedNms
from yolo_fast.adapters.ultralytics.report import Report
from yolo_fast.samples import make_rows

ultralytics = pytest.importorskip("ultralytics")
stock_loss = pytest.importorskip("ultralytics.utils.loss")
stock_nms = pytest.importorskip("ultralytics.utils.nms")
pytest.importorskip("torchvision")  # without it Ultralytics' NMS is a loop of its own, with an unstable sort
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


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(DetectionLoss, stock_loss.v8DetectionLoss), (non_max_suppression, stock_nms.non_max_suppression)],
)
def test_signatures_are_ultralytics(ours, theirs):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
    )
    assert ours == theirs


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


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True},
        {"agnostic": True, "max_det": 5},
        {"agnostic": True, "multi_label": True, "max_det": 10**9},
        {"classes": [1, 99]},
        {"classes": 0, "multi_label": True},
        {"classes": []},
        {"conf_thres": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize(("classes", "extras"), [(1, 0), (5, 0), (3, 32)])
def test_nms_equals_ultralytics(options, classes, extras):
    prediction = crowded(3, 150, classes, extras)
    prediction[1, 4 : 4 + classes] = 0
    before, options = prediction.clone(), options | {"nc": classes if extras else 0, "return_idxs": True}
    ours = non_max_suppression((prediction, None), **options)
    assert torch.equal(prediction, before)
    torch.testing.assert_close(ours, stock_nms.non_max_suppression(prediction, **options), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"nc": 3, "multi_label": True}, {"end2end": True}], ids=str)
def test_gradients_flow_through_the_kept_rows(options):
    prediction = crowded(3, 50, 3, 2 if "nc" in options else 0)
    prediction[1, 4:7] = 0
    prediction = (prediction.mT if "end2end" in options else prediction).requires_grad_()
    ours, theirs = (
        torch.cat(nms(prediction, **options)) for nms in (non_max_suppression, stock_nms.non_max_suppression)
    )
    weights = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, prediction, weights)) for x in (ours, theirs)])
    with torch.no_grad():
        assert torch.equal(torch.cat(non_max_suppression(prediction, **options)), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nms_rounds_half_types_as_ultralytics_does(dtype):
    prediction = crowded(2, 60, 1, 2).to(dtype)
    prediction[:, :4] += torch.rand(2, 4, 60, generator=torch.Generator().manual_seed(0)).to(dtype)
    prediction[0, :5, 0] = torch.tensor(
        [900, 900, 9, 9, 0.3]
    )  # above 0.3 once rounded, but so is the threshold
    ours, theirs = (
        nms(prediction, 0.3, nc=1) for nms in (non_max_suppression, stock_nms.non_max_suppression)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"classes": [0, 2], "max_det": 2, "return_idxs": True}])
def test_finished_rows_are_only_filtered(options):
    rows = torch.rand(2, 20, 8, generator=torch.Generator().manual_seed(0))
    rows[..., 5] = (3 * rows[..., 5]).floor()
    ours, theirs = (
        nms(rows, end2end=True, **options) for nms in (non_max_suppression, stock_nms.non_max_suppression)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_nms_is_exact_where_the_stock_shortcuts_are_not():
    six = torch.tensor([[[20.0 * i, 0, 10, 10, 0.9 - 0.1 * i] for i in range(6)]]).mT
    assert non_max_suppression(six)[0][:, 0].tolist() == [-5, 15, 35, 55, 75, 95]
    far = torch.tensor([[[7685.0, 7685, 10, 10, 0.9, 0], [5, 5, 10, 10, 0, 0.8]]]).mT
    assert non_max_suppression(far)[0][:, 5].tolist() == [0, 1]
    assert len(non_max_suppression(six, max_nms=2, max_time_img=0)[0]) == 6
    assert non_max_suppression(six[:0]) == []
    assert non_max_suppression(six[..., :0])[0].shape == (0, 6)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 9, 8), {"conf_thres": 2}, "between 0 and 1"),
        ((9, 8), {}, "must be"),
        ((1, 9, 8), {"nc": 6}, r"4 \+ 6"),
    ],
)
def test_nms_errors(shape, options, message):
    with pytest.raises(ValueError, match=message):
        non_max_suppression(torch.zeros(shape), **options)


@pytest.mark.parametrize(
    ("edit", "options", "reason"),
    [
        ({"iou_thres": 0.3}, {}, "keeps other boxes"),
        ({"iou_thres": 0.3}, {"rotated": True, "nc": 2}, "keeps other boxes"),
        ({}, {"soft": True}, "options that we do not know"),
    ],
)
def test_a_call_that_ours_would_answer_differently_stays_with_ultralytics(edit, options, reason, caplog):
    def library(prediction, soft=False, **options):
        return stock_nms.non_max_suppression(prediction, **(options | edit))

    checked, prediction = CheckedNms(Report()), crowded(2, 50, 3)
    for _ in range(2):
        torch.testing.assert_close(checked(library, prediction, **options), library(prediction, **options))
    assert len(caplog.messages) == 1
    assert reason in caplog.text


def test_one_check_serves_all_thresholds_even_if_the_first_lets_nothing_pass(caplog):
    prediction, sizes = crowded(2, 50, 3), []

    def stock(prediction, *args, **options):
        sizes.append(len(prediction))
        return stock_nms.non_max_suppression(prediction, *args, **options)

    def edited(prediction, *args, **options):
        return [rows[::2] for rows in stock(prediction, *args, **options)]

    for library, calls in ((stock, [1, 1]), (edited, [1, 1, 2, 2, 2])):
        checked, expected = CheckedNms(Report()), [library(prediction, conf) for conf in (1.0, 0.5, 0.1)]
        sizes.clear()
        torch.testing.assert_close([checked(library, prediction, conf) for conf in (1.0, 0.5, 0.1)], expected)
        assert sizes == calls
    assert len(caplog.messages) == 1
