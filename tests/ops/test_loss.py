"""The values of ``yolo_loss``: known ones, and the float64 reference's on random batches."""

import dataclasses
import math
import random

import fuzz_loss
import golden
import pytest
import torch
from loss_cases import (
    ENCODED,
    HEADS,
    MAIN,
    SIZE,
    TREE,
    assert_close,
    assert_equal,
    check,
    encode,
    exact,
    is_simulated,
    over_heads,
    perfect_pred,
    quiet_interpreter,
    random_pred,
    random_rows,
    run,
    stored,
)
from task_cases import tolerance

from yolo_fast import YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, backends, ops, reference

pytestmark = quiet_interpreter


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, 0.195), ({"lambda_obj": 5}, 0.355), ({"rescore": True}, 0.30741216)]
)
def test_worked_example(fields, expected, backend, device):
    pred = torch.tensor([[[[0.5, 0.5, 0.25, 0.25, 0.8, 0.5, 0.5, 0.04, 0.04, 0.3, 0.9]]]], device=device)
    rows = torch.tensor([[0, 0, 0.5, 0.5, 0.16, 0.16]], device=device)
    loss = ops.yolo_loss(pred, rows, YOLOv1(1, 1, **fields), backend=backend)
    assert (loss.shape, loss.dtype, loss.device) == ((), torch.float32, device)
    assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_worked_example_in_darknet(backend, device):
    pred = torch.tensor([[0.9, 0.8, 0.3, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.2, 0.2]])
    rows = torch.tensor([[0, 0, 0.5, 0.5, 0.16, 0.16]])
    result = run(pred, rows, YOLOv1.darknet(num_classes=1, grid_size=1), backend, device)
    assert result.loss.item() == pytest.approx(0.15370608, abs=1e-6)
    assert result.grads[0].square().sum().item() == pytest.approx(
        0.68491216, abs=1e-6
    )  # the cost that it prints


@pytest.mark.parametrize(
    "name", [*golden.DARKNET, *(pytest.param(name, marks=pytest.mark.native_only) for name in golden.OTHERS)]
)
def test_golden(name, backend, device):
    case = golden.load(name)
    result = run(case.pred, case.rows, case.head, backend, device, **case.options)
    torch.testing.assert_close(result.grads, case.grads, rtol=1e-4, atol=1e-5)
    if case.loss is not None:
        images = len(case.pred[0]) if case.options["reduction"] == "sum" else 1
        assert result.loss.item() == pytest.approx(case.loss, rel=1e-4)
        assert [result.terms[term].item() / images for term in case.head.terms] == pytest.approx(
            case.terms, rel=1e-4
        )


@over_heads(*HEADS)
def test_random_batches(head, backend, device):
    for seed in range(1 if is_simulated(backend, device) else 4):
        batch, count, size = [(2, 24, SIZE), (3, 12, (96, 32)), (1, 70, (128, 160)), (9, 5, (32, 64))][seed]
        pred, rows = random_pred(head, batch, size, seed), random_rows(head, count, batch, seed)
        options = {
            "image_size": size,
            "seen": 100 + seed,
            "reduction": ["mean", "sum"][seed % 2],
            "upstream": -1.5,
        }
        result = check(pred, rows, head, backend, device, **options)
        assert list(result.terms) == [*head.terms, "dropped"]
        assert result.terms["dropped"].dtype == torch.int64
        torch.testing.assert_close(sum(result.terms[name] for name in head.terms), result.loss)


@pytest.mark.backends("cpu", "cuda", "triton")
def test_random_heads_and_layouts(backend, device):
    """In float32, as YOLOX's costs of a million round too coarsely to rank as they do in float64."""
    for seed in range(12 if is_simulated(backend, device) else 100):
        rng = random.Random(seed)
        head, size, pred, rows, extras = fuzz_loss.random_case(rng)
        options = {"image_size": size, "seen": 0, **extras}
        if backends.supports(backend, "yolo_loss", head.spec):
            given = [fuzz_loss.relaid(tensor.to(device), rng) for tensor in pred]
            result = run(given, rows, head, backend, device, **options)
            assert_close(result, run(pred, rows, head, "reference", "cpu", **options), tolerance(head))


@over_heads(*MAIN)
def test_crowded_image_that_the_strides_do_not_divide(head, backend, device):
    size = (70, 90)
    check(random_pred(head, 1, size), random_rows(head, 150, 1), head, backend, device, image_size=size)


@pytest.mark.backends("cpu")
@over_heads(*MAIN)
def test_many_classes(head, backend, device):
    head = dataclasses.replace(head, num_classes=1203)
    check(random_pred(head), random_rows(head), head, backend, device)


@pytest.mark.backends("cpu", "reference")
@over_heads(*MAIN)
def test_sum_is_batch_times_mean(head, backend, device):
    pred, rows = random_pred(head, 3), random_rows(head, batch=3)
    mean, total = (
        ops.yolo_loss(pred, rows, head, image_size=SIZE, reduction=reduction, backend=backend)
        for reduction in ("mean", "sum")
    )
    torch.testing.assert_close(total, 3 * mean)
    assert (
        total == run(pred, rows, head, backend, device, reduction="sum").loss
    )  # with a gradient and terms too


@pytest.mark.backends("cpu", "reference")
@over_heads("v2", "v3", "v5", "yolox")
def test_image_size_is_inferred(head, backend, device):
    pred, rows = random_pred(head), random_rows(head)
    assert_equal(
        run(pred, rows, head, backend, device, image_size=None), run(pred, rows, head, backend, device)
    )


@over_heads(*MAIN)
def test_terms_are_detached(head):
    pred = [tensor.requires_grad_() for tensor in random_pred(head)]
    loss, terms = ops.yolo_loss(pred, random_rows(head), head, image_size=SIZE, return_terms=True)
    assert loss.requires_grad
    assert not any(term.requires_grad for term in terms.values())


def test_prior_lasts_while_seen_is_below_its_limit(backend, device):
    head = YOLOv2(1, ((32, 32),))
    pred, rows = torch.ones(1, 6, 1, 1, device=device), torch.zeros(0, 6, device=device)
    prior = 0.01 * ((1 / (1 + math.exp(-1)) - 0.5) ** 2 + 1)
    counts = [None, 12800, 2**40, torch.tensor(12800), 0, 12799, torch.tensor(12799, device=device)]
    found = [
        ops.yolo_loss(pred, rows, head, seen=seen, return_terms=True, backend=backend)[1]["box"]
        for seen in counts
    ]
    assert [term.item() for term in found] == pytest.approx([0, 0, 0, 0, prior, prior, prior])


@pytest.mark.native_only
@pytest.mark.parametrize(
    ("labels", "nodes"),
    [
        ([10], [0, 2, 6, 10]),
        ([9], [0, 9]),
        ([10, 3], [0, 3, 6, 10]),
        ([7, 5], [1, 2, 5, 7]),
        ([8, 11], [0, 2, 6, 8, 11]),
    ],
)
def test_word_tree(labels, nodes, backend, device):
    """In a collision the later row overwrites the groups on its own path, and no others."""
    head = YOLOv2(len(TREE), ((32, 32),), tree=TREE)
    pred = random_pred(head, 1, (32, 32))[0]
    rows = torch.tensor([[0, label, 0.5, 0.5, 0.9, 0.9] for label in labels])
    logits = pred.flatten()[5:].requires_grad_()
    groups = [range(2), range(2, 5), range(5, 6), range(6, 8), range(8, 10), range(10, 12)]
    expected = sum(
        logits[list(group)].logsumexp(0) - logits[node] for group in groups for node in nodes if node in group
    )

    result = run(pred, rows, head, backend, device, image_size=None)
    torch.testing.assert_close(result.terms["class"], expected.detach())
    torch.testing.assert_close(result.grads[0].flatten()[5:], torch.autograd.grad(expected, logits)[0])
    assert stored(rows, head, 1, (32, 32))[0].flatten()[5:].nonzero().flatten().tolist() == nodes


def test_truth_threshold_makes_a_positive_for_the_first_best_row(backend, device):
    """Both rows own the first anchor's slot; the second anchor's box overlaps them equally, by 0.81."""
    head = YOLOv3(2, ((28, 28), (32, 32)), ((0, 1),), (32,), truth_threshold=0.8)
    rows = torch.tensor([[0, 1, 0.5, 0.5, 0.9, 0.9], [0, 0, 0.5, 0.5, 0.9, 0.9]])
    result = run(torch.zeros(1, 14, 1, 1), rows, head, backend, device, image_size=None)
    assert result.grads[0].view(2, 7)[:, 4:].tolist() == [[-0.5, -0.5, -0.5], [-0.5, 0.5, -0.5]]
    assert result.terms["dropped"] == 1


@pytest.mark.backends("cpu", "cuda", "reference")
def test_v5_smoothing_weights_and_focal_factor(backend, device):
    """One entry, whose box is exact, so that its CIoU is 1."""
    fields = {
        "label_smoothing": 0.2,
        "class_pos_weight": 3,
        "obj_pos_weight": 2,
        "focal_gamma": 1.5,
        "focal_alpha": 0.4,
    }
    head = YOLOv5(2, ((16, 16),), ((0,),), (32,), **fields)
    pred = torch.tensor([0, 0, 0, 0, 0.3, -0.8, 1.1]).view(1, 1, 1, 1, 7)

    def focal(logit, target, weight):
        p = 1 / (1 + math.exp(-logit))
        entropy = -weight * target * math.log(p) - (1 - target) * math.log(1 - p)
        return (
            entropy * (0.4 * target + 0.6 * (1 - target)) * (1 - p * target - (1 - p) * (1 - target)) ** 1.5
        )

    terms = run(
        pred, torch.tensor([[0, 1, 0.5, 0.5, 0.5, 0.5]]), head, backend, device, image_size=None
    ).terms
    assert terms["objectness"].item() == pytest.approx(4 * focal(0.3, 1, 2), rel=1e-5)
    assert terms["class"].item() == pytest.approx(
        0.5 * (focal(-0.8, 0.1, 3) + focal(1.1, 0.9, 3)) / 2, rel=1e-5
    )


@pytest.mark.backends("cpu", "cuda", "reference")
def test_v8_ties_go_to_the_lower_point_and_row(backend, device):
    """All four points predict the whole image, which two rows of different classes both cover."""
    head = YOLOv8(2, (16,), reg_max=1, top_k=2)
    near, far = torch.tensor([[0.5, 1.5, 0.5, 1.5], [0.5, 0.5, 1.5, 1.5]]), 2
    pred = [torch.cat([near, far - near])[None], torch.zeros(1, 2, 4)]
    rows = torch.tensor([[0, 1, 0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5, 1, 1]])
    grad = run(pred, rows, head, backend, device, image_size=(32, 32)).grads[1]
    assert (grad[0] < 0).tolist() == [[False] * 4, [True, True, False, False]]


@over_heads(*ENCODED)
def test_encoded_targets_are_compared_as_stored(head, backend, device):
    generator = torch.Generator().manual_seed(0)
    encoded = stored(random_rows(head), head)
    soft = [level * (0.5 + 0.5 * torch.rand(level.shape, generator=generator)) for level in encoded]
    if isinstance(head, YOLOv1):
        noise = 0.1 * (torch.rand(soft[0].shape, generator=generator) < 0.2)
        reference.v1.split(noise, head)[1][..., 0] = 0  # box 0's confidence would make an object of it
        soft = [0.9 * soft[0] + noise]
    else:
        for level in soft:
            classes = level.unflatten(3, (-1, 5 + head.num_classes))[..., 5:]
            classes.mul_(0.9).add_(0.1 * (torch.rand(classes.shape, generator=generator) < 0.2))
    assert check(random_pred(head), soft, head, backend, device, seen=100).terms["dropped"] == 0


@over_heads("v1", "v1-darknet", "v2", "v2-tree", "v3", "v3-codings")
def test_encoded_targets_agree_with_rows(head, backend, device):
    pred, rows = random_pred(head), random_rows(head, 6)
    rows[:, 2:4] = torch.cartesian_prod(torch.tensor([0.1, 0.45, 0.9]), torch.tensor([0.3, 0.8]))
    expected = exact(pred, rows, head)
    assert expected.terms["dropped"] == 0
    assert_close(run(pred, encode(rows, head, backend, device), head, backend, device), expected)


@over_heads("v1", "v1-darknet", "v1-rescore", "v1-sqrt", "v2", "v2-logistic", "v2-tree", "v3", "v3-codings")
def test_perfect_prediction(head, backend, device):
    # One class keeps the labels of colliding rows from merging, which no tree could then predict.
    rows = random_rows(head, 150, 1)[6:].clamp(max=head.num_classes).index_fill(1, torch.tensor([1]), 0)
    encoded = encode(rows, head, backend, device, 1)
    pred = [level.to(device) for level in perfect_pred(encoded, head)]
    limit = (1e-10 if head.rescore else 0) if isinstance(head, YOLOv1) else 1e-6
    for targets in (rows.to(device), [level.to(device) for level in encoded]):
        assert abs(ops.yolo_loss(pred, targets, head, image_size=SIZE, backend=backend)) <= limit


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize("head", [YOLOv1.darknet(), YOLOv2(), YOLOv3()], ids=lambda head: head.kind)
def test_perfect_prediction_of_three_hundred_boxes(head, backend, device):
    """Each object's rounding error adds to the sum."""
    size, rows = (416, 416), random_rows(head, 300, 1)
    encoded = encode(rows, head, backend, device, 1, size)
    for targets in (rows, encoded):
        loss = ops.yolo_loss(perfect_pred(encoded, head), targets, head, image_size=size, backend=backend)
        assert abs(loss) < 1e-6


def test_v1_takes_flat_tensors(backend, device):
    head = HEADS["v1"]
    (pred,), (encoded,) = random_pred(head), stored(random_rows(head), head)
    expected = run(pred, encoded, head, backend, device)
    for output, targets in [(pred.flatten(1), encoded), (pred, encoded.flatten(1))]:
        result = run(output, targets, head, backend, device)
        assert_close(result, expected._replace(grads=[expected.grads[0].view_as(output)]))


@pytest.mark.parametrize("name", ["v1", "v2-logistic", "v3", "v3-codings"])
def test_reference_gradient_is_the_slope_of_its_value(name):
    """These heads have no target that depends on the prediction."""
    head = HEADS[name]
    pred, rows = [tensor.double().requires_grad_() for tensor in random_pred(head)], random_rows(head)
    assert torch.autograd.gradcheck(
        lambda *pred: reference.yolo_loss(pred, rows, head, seen=0), pred, fast_mode=True
    )


@pytest.mark.native_only
@pytest.mark.parametrize(("width", "log_size"), [(0.25, 0), (2, math.log(8))], ids=["usual", "out of reach"])
def test_scale_x_y_and_new_coords_worked_example(width, log_size, backend, device):
    """Logits of ln 3 have a sigmoid of 3/4: an offset of 1 and 2.25 times the anchor's size."""
    head = YOLOv3(1, [(8, 8)], [(0,)], [32], scale_x_y=2, new_coords=True)
    pred, rows = torch.full((1, 6, 1, 1), math.log(3)), torch.tensor([[0, 0, 0.5, 1, width, 0.25]])
    result = run(pred, rows, head, backend, device, image_size=(32, 32))
    weight, misses = 2 - min(width, 1) / 4, [math.log(2.25) - log_size, math.log(2.25)]
    x_term = -math.log(3 / 16) / 2 - math.log(2)  # the cross-entropy against 1/2, less its entropy
    assert result.terms["box"].item() == pytest.approx(weight * (x_term + sum(m * m for m in misses) / 2))
    slopes = [weight * slope for slope in (1 / 4, 0, misses[0] / 2, misses[1] / 2)]
    assert result.grads[0].flatten()[:4].tolist() == pytest.approx(slopes, abs=1e-6)
