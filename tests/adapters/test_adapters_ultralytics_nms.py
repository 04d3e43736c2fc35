"""``non_max_suppression`` against the installed Ultralytics."""

import pytest
import torch
from libraries import crowded, signature

from yolo_fast.adapters.ultralytics import non_max_suppression
from yolo_fast.adapters.ultralytics.nms import CheckedNms
from yolo_fast.adapters.ultralytics.report import Report

stock_nms = pytest.importorskip("ultralytics.utils.nms")
pytest.importorskip("torchvision")  # without it Ultralytics' NMS is a loop of its own, with an unstable sort
pytestmark = pytest.mark.usefixtures("tame_ultralytics")


def test_its_signature_is_ultralytics():
    assert signature(non_max_suppression) == signature(stock_nms.non_max_suppression)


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
