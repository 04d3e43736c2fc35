"""``DetectionLoss`` and ``non_max_suppression`` against the installed Ultralytics."""

import copy
import inspect
import itertools
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hosts import crowded, ultralytics_batch, ultralytics_model, ultralytics_preds

from yolo_fast import YOLOv8
from yolo_fast.adapters.ultralytics import DetectionLoss, non_max_suppression, probes
from yolo_fast.adapters.ultralytics.nms import CheckedNms
from yolo_fast.ops.loss import loss_terms
from yolo_fast.samples import make_rows

ultralytics = pytest.importorskip("ultralytics")
host_loss = pytest.importorskip("ultralytics.utils.loss")
host_nms = pytest.importorskip("ultralytics.utils.nms")
pytest.importorskip("torchvision")  # without it the host's NMS is a loop of its own, with an unstable sort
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
    [(DetectionLoss, host_loss.v8DetectionLoss), (non_max_suppression, host_nms.non_max_suppression)],
)
def test_signatures_are_the_hosts(ours, theirs):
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
def test_loss_equals_the_hosts(options, limits, boxes, caplog):
    model = ultralytics_model(**options)
    assert_same(
        DetectionLoss(model, *limits), host_loss.v8DetectionLoss(model, *limits), *inputs(model, boxes, boxes)
    )
    assert not caplog.records


@pytest.mark.parametrize("make", [DetectionLoss, lambda model: host_loss.E2ELoss(model, DetectionLoss)])
def test_two_branches_follow_the_hosts_schedule(make):
    model = ultralytics_model(classes=3, reg_max=1)
    model.model[-1].one2one_cv2 = torch.nn.Identity()
    (many, batch), (one, _) = inputs(model), inputs(model, seed=1)
    preds, ours, theirs = {"one2many": many, "one2one": one}, make(model), host_loss.E2ELoss(model)
    for _ in range(2):
        assert_same(ours, theirs, preds, batch)
        ours.update()
        theirs.update()
    assert ran_ours(ours, preds, batch)
    assert_same(pickle.loads(pickle.dumps(ours)), theirs, preds, batch)


def test_a_copy_is_ours_and_a_pickle_is_the_hosts():
    model = ultralytics_model(classes=3)
    criterion = DetectionLoss(model)
    assert ran_ours(copy.deepcopy(criterion), *inputs(model))
    assert b"yolo_fast" not in pickle.dumps(criterion)
    assert type(pickle.loads(pickle.dumps(criterion))) is host_loss.v8DetectionLoss


def test_building_it_draws_no_random_numbers():
    model = ultralytics_model(args={"box": 7.5, "cls": 0.5, "dfl": 1.5})
    state = torch.get_rng_state()
    assert ran_ours(DetectionLoss(model), *inputs(model))
    assert torch.equal(torch.get_rng_state(), state)


def test_later_changes_to_its_settings_count():
    model = ultralytics_model(classes=2)
    ours, theirs = DetectionLoss(model), host_loss.v8DetectionLoss(model)
    for criterion in (ours, theirs):
        criterion.hyp = SimpleNamespace(box=1.0, cls=2.0, dfl=3.0)
        criterion.class_weights = torch.tensor([[[2.0, 0.5]]])
        criterion.hyp.box, criterion.assigner.topk2 = 4.0, 3
    assert_same(ours, theirs, *inputs(model))
    assert ran_ours(ours, *inputs(model))


def test_a_custom_part_keeps_the_hosts_code(caplog):
    class Doubled(host_loss.BboxLoss):
        def forward(self, *args):
            return [2 * loss for loss in super().forward(*args)]

    model = ultralytics_model(classes=2)
    ours, theirs = DetectionLoss(model), host_loss.v8DetectionLoss(model)
    ours.bbox_loss = theirs.bbox_loss = Doubled(16)
    assert_same(ours, theirs, *inputs(model))
    assert caplog.messages == ["yolo_fast: keeping Ultralytics' loss: it has a custom Doubled"]


@pytest.mark.parametrize(
    ("version", "applies", "where"),
    [
        (ultralytics.__version__, lambda images: True, "a test batch"),
        ("99.0", lambda images: images > probes.IMAGES, "the first batch"),
    ],
)
def test_a_host_with_other_rules_never_silently_differs(version, applies, where, monkeypatch, caplog):
    stock = host_loss.v8DetectionLoss.loss

    def edited(self, preds, batch):
        losses, items = stock(self, preds, batch)
        return losses * (1.01 if applies(len(preds["scores"])) else 1), items

    monkeypatch.setattr(ultralytics, "__version__", version)
    monkeypatch.setattr(host_loss.v8DetectionLoss, "loss", edited)
    model = ultralytics_model(classes=2)
    ours = DetectionLoss(model)
    for seed in range(2):
        assert_same(ours, host_loss.v8DetectionLoss(model), *inputs(model, seed=seed))
    assert len(caplog.messages) == 1
    assert where in caplog.text


def test_a_host_with_the_same_loss_and_another_gradient_is_noticed(monkeypatch, caplog):
    stock = host_loss.bbox_iou

    def edited(*args, **options):
        iou = stock(*args, **options)
        return 1.1 * iou - 0.1 * iou.detach()

    monkeypatch.setattr(host_loss, "bbox_iou", edited)
    model = ultralytics_model(classes=2)
    assert_same(DetectionLoss(model), host_loss.v8DetectionLoss(model), *inputs(model))
    assert caplog.messages == [
        "yolo_fast: keeping Ultralytics' loss: on a test batch it has another gradient"
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_can_be_built_and_called_while_validating(mode, caplog):
    model = ultralytics_model(classes=2)
    expected = host_loss.v8DetectionLoss(model)(*inputs(model))
    with mode():
        torch.testing.assert_close(DetectionLoss(model)(*inputs(model)), expected, rtol=1e-4, atol=0)
    assert not caplog.records


def test_an_unknown_version_with_the_same_rules_is_accelerated(monkeypatch, caplog):
    monkeypatch.setattr(ultralytics, "__version__", "99.0")
    model = ultralytics_model(classes=2)
    ours = DetectionLoss(model)
    assert_same(ours, host_loss.v8DetectionLoss(model), *inputs(model))
    assert ran_ours(ours, *inputs(model))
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
        loss_terms(*inputs, replace(head, widen_below=rule), image_size=(size, size))[0]
        for rule in (None, strides[0], 0)
    ]
    assert not any(a.allclose(b, rtol=2e-3) for a, b in itertools.combinations(terms, 2))


def test_the_oldest_interface_and_small_box_rule(monkeypatch, caplog):
    stock = host_loss.v8DetectionLoss

    class Old:
        """Takes a list of levels, logs a tensor, and never widens a box."""

        def __init__(self, model, tal_topk=10):
            self.new = stock(model, tal_topk)
            self.new.assigner.stride_val = 0
            vars(self).update(vars(self.new))

        def __call__(self, levels, batch):
            boxes, scores = torch.cat([level.flatten(2) for level in levels], 2).split([64, 2], 1)
            losses, items = self.new({"boxes": boxes, "scores": scores, "feats": levels}, batch)
            return losses, torch.stack(list(items.values()))

    monkeypatch.setattr(host_loss, "v8DetectionLoss", Old)
    model, generator = ultralytics_model(classes=2), torch.Generator().manual_seed(0)
    levels = [torch.randn(4, 66, 96 // s, 160 // s, generator=generator) for s in (8, 16, 32)]
    ours, (_, batch) = DetectionLoss(model), inputs(model)
    torch.testing.assert_close(ours(levels, batch), Old(model)(levels, batch), rtol=1e-4, atol=1e-5)
    assert ran_ours(ours, levels, batch)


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
def test_nms_equals_the_hosts(options, classes, extras):
    prediction = crowded(3, 150, classes, extras)
    prediction[1, 4 : 4 + classes] = 0
    before, options = prediction.clone(), options | {"nc": classes if extras else 0, "return_idxs": True}
    ours = non_max_suppression((prediction, None), **options)
    assert torch.equal(prediction, before)
    torch.testing.assert_close(ours, host_nms.non_max_suppression(prediction, **options), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"nc": 3, "multi_label": True}, {"end2end": True}], ids=str)
def test_gradients_flow_through_the_kept_rows(options):
    prediction = crowded(3, 50, 3, 2 if "nc" in options else 0)
    prediction[1, 4:7] = 0
    prediction = (prediction.mT if "end2end" in options else prediction).requires_grad_()
    ours, theirs = (
        torch.cat(nms(prediction, **options)) for nms in (non_max_suppression, host_nms.non_max_suppression)
    )
    weights = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, prediction, weights)) for x in (ours, theirs)])
    with torch.no_grad():
        assert torch.equal(torch.cat(non_max_suppression(prediction, **options)), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nms_rounds_half_types_as_the_host_does(dtype):
    prediction = crowded(2, 60, 1, 2).to(dtype)
    prediction[:, :4] += torch.rand(2, 4, 60, generator=torch.Generator().manual_seed(0)).to(dtype)
    prediction[0, :5, 0] = torch.tensor(
        [900, 900, 9, 9, 0.3]
    )  # above 0.3 once rounded, but so is the threshold
    ours, theirs = (nms(prediction, 0.3, nc=1) for nms in (non_max_suppression, host_nms.non_max_suppression))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"classes": [0, 2], "max_det": 2, "return_idxs": True}])
def test_finished_rows_are_only_filtered(options):
    rows = torch.rand(2, 20, 8, generator=torch.Generator().manual_seed(0))
    rows[..., 5] = (3 * rows[..., 5]).floor()
    ours, theirs = (
        nms(rows, end2end=True, **options) for nms in (non_max_suppression, host_nms.non_max_suppression)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_rotated_boxes_go_to_the_host_even_when_its_function_is_rebound(monkeypatch):
    prediction = crowded(2, 40, 3, 1)
    expected = host_nms.non_max_suppression(prediction, nc=3, rotated=True)
    monkeypatch.setattr(host_nms, "non_max_suppression", non_max_suppression)
    torch.testing.assert_close(non_max_suppression(prediction, nc=3, rotated=True), expected)


def test_nms_is_exact_where_the_hosts_shortcuts_are_not():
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
        ({}, {"rotated": True, "nc": 2}, "rotated"),
        ({}, {"soft": True}, "options that we do not know"),
    ],
)
def test_a_call_that_ours_would_answer_differently_stays_with_the_host(edit, options, reason, caplog):
    def host(prediction, soft=False, **options):
        return host_nms.non_max_suppression(prediction, **(options | edit))

    checked, prediction = CheckedNms(), crowded(2, 50, 3)
    for _ in range(2):
        torch.testing.assert_close(checked(host, prediction, **options), host(prediction, **options))
    assert len(caplog.messages) == 1
    assert reason in caplog.text


def test_one_check_serves_all_thresholds_even_if_the_first_lets_nothing_pass(caplog):
    prediction, sizes = crowded(2, 50, 3), []

    def stock(prediction, *args, **options):
        sizes.append(len(prediction))
        return host_nms.non_max_suppression(prediction, *args, **options)

    def edited(prediction, *args, **options):
        return [rows[::2] for rows in stock(prediction, *args, **options)]

    for host, calls in ((stock, [1, 1]), (edited, [1, 1, 2, 2, 2])):
        checked, expected = CheckedNms(), [host(prediction, conf) for conf in (1.0, 0.5, 0.1)]
        sizes.clear()
        torch.testing.assert_close([checked(host, prediction, conf) for conf in (1.0, 0.5, 0.1)], expected)
        assert sizes == calls
    assert len(caplog.messages) == 1
