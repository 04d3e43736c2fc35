"""The mask loss's kernels: tiles, packs and bands at their edges, and the contracts of every loss."""

import math
import random

import pytest
import torch
from fuzz_loss import relaid
from loss_cases import SIZE, assert_close, assert_equal, exact, is_simulated, run
from task_cases import TASK_HEADS, as_map, over_tasks, task_case

from yolo_fast import YOLOv8Seg, ops

pytestmark = pytest.mark.backends("cpu", "cuda")


def check(pred, rows, head, backend, device, **options):
    result = run(pred, rows, head, backend, device, **options)
    assert result.terms["mask"] > 0
    assert_close(result, exact(pred, rows, head, **options), 1e-4)
    return result


@pytest.mark.parametrize("prototypes", [1, 32, 33, 70])
def test_any_number_of_prototypes(prototypes, backend, device):
    head = YOLOv8Seg.yolo26(num_classes=2, num_prototypes=prototypes, top_k=4)
    pred, rows, extras = task_case(head, 3, 1)
    check(pred, rows, head, backend, device, **extras)


@pytest.mark.parametrize("top_k", [1, 6, 50])
def test_any_number_of_points_per_object(top_k, backend, device):
    head = YOLOv8Seg.yolo26(num_classes=2, num_prototypes=3, top_k=top_k)
    pred, rows, extras = task_case(head, 3, 1)
    rows[0, 2:] = torch.tensor([0.5, 0.5, 1.2, 1.2])
    check(pred, rows, head, backend, device, **extras)


@pytest.mark.parametrize(
    ("prototypes", "masks", "logits"),
    [
        ((1, 1), (1, 1), (1, 1)),
        ((13, 37), (13, 37), (13, 37)),
        ((5, 90), (9, 35), (20, 3)),
        ((3, 5), (2, 70), (2, 40)),
    ],
)
@pytest.mark.parametrize("form", ["masks", "mask_map"])
def test_planes_of_any_sizes(form, prototypes, masks, logits, backend, device):
    head, generator = YOLOv8Seg.yolo26(num_classes=3, num_prototypes=2), torch.Generator().manual_seed(0)
    pred, rows, _ = task_case(head)
    pred[3:] = [torch.randn(2, *shape, generator=generator) for shape in ((2, *prototypes), (3, *logits))]
    rows[0, 2:] = torch.tensor([0.5, 0.5, 1, 1])
    given = torch.rand(len(rows), *masks, generator=generator) < 0.3
    given = given if form == "masks" else as_map(rows, given, 2)[0]
    check(pred, rows, head, backend, device, **{form: given})


def test_a_map_of_more_than_255_objects(backend, device):
    head = YOLOv8Seg(2, reg_max=1, top_k=1, num_prototypes=2, semantic=True)
    pred, rows, _ = task_case(head, 300, 1)
    numbers = torch.randint(250, 310, (1, 16, 24), generator=torch.Generator().manual_seed(0))
    check(pred, rows, head, backend, device, mask_map=numbers.int())


@over_tasks("seg", "seg26")
@pytest.mark.parametrize("seed", range(3))
def test_strides_change_nothing(seed, head, backend, device):
    rng, (pred, rows, extras) = random.Random(seed), task_case(head)
    extras = {"mask_map": as_map(rows, extras["masks"], 2)[0].int()} if seed % 2 else extras
    expected = run(pred, rows, head, backend, device, **extras)
    extras = {name: relaid(tensor.to(device), rng) for name, tensor in extras.items()}
    pred = [relaid(tensor.to(device), rng) for tensor in pred]
    assert_close(run(pred, rows, head, backend, device, **extras), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("prototypes", [(16, 24), (8, 12)])
def test_a_half_gradient_is_scaled_and_then_rounded(prototypes, layout, dtype, backend, device):
    head = YOLOv8Seg.yolo26(num_classes=2)
    pred, rows, extras = task_case(head, 3)
    pred[3] = pred[3][..., : prototypes[0], : prototypes[1]]
    pred = [x.to(dtype, memory_format=layout) if x.dim() == 4 else x.to(dtype) for x in pred]
    result = run(pred, rows, head, backend, device, 1024.0, **extras)
    wide = run([tensor.float() for tensor in pred], rows, head, backend, device, 1024.0, **extras)
    assert_equal(result, wide._replace(grads=[grad.to(dtype) for grad in wide.grads]))


@pytest.mark.large
def test_a_crowd_gives_the_same_bits_every_time(backend, device):
    """The emulator turns the order of blocks around at each launch, and a CPU here changes its threads."""
    head = YOLOv8Seg.yolo26(num_classes=3)
    count, size = (20, SIZE) if is_simulated(backend, device) else (200, (160, 224))
    pred, rows, extras = task_case(head, count, 2, size)
    first, threads = (
        check(pred, rows, head, backend, device, image_size=size, **extras),
        torch.get_num_threads(),
    )
    try:
        for number in (1, 3):
            torch.set_num_threads(number)
            assert_equal(run(pred, rows, head, backend, device, image_size=size, **extras), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("masks", [(16, 24), (32, 48)])
def test_what_no_crop_uses_may_hold_anything(masks, value, backend, device):
    head = TASK_HEADS["seg"]
    pred, rows, _ = task_case(head, 3)
    masks = torch.ones(3, *masks)
    expected = run(pred, rows, head, backend, device, masks=masks)
    for i in (2, 3):
        unused = expected.grads[i] == 0
        if masks.shape[1] > 16 and i == 3:  # resizing also reads neighbours that weigh 0
            unused = torch.max_pool2d((~unused).float(), 3, 1, 1) == 0
        assert unused.any()
        pred[i][unused] = value
    assert_equal(run(pred, rows, head, backend, device, masks=masks), expected)


@pytest.mark.parametrize("output", [2, 3])
def test_a_nan_that_is_used_shows_only_in_what_is_used(output, backend, device):
    head = TASK_HEADS["seg"]
    pred, rows, extras = task_case(head, 3)
    clean = run(pred, rows, head, backend, device, **extras)
    pred[output].view(-1)[clean.grads[output].abs().argmax()] = math.nan
    result = run(pred, rows, head, backend, device, **extras)
    assert result.loss.isnan()
    for grad, before in zip(result.grads[2:], clean.grads[2:], strict=True):
        assert grad.isnan().any()
        assert not grad[before == 0].any()


@over_tasks("seg26")
def test_each_term_has_its_own_gradient(head, backend, device):
    pred, rows, extras = task_case(head)

    def weighted(pred, rows, head, return_terms, **options):
        terms, _ = ops.loss.loss_terms(pred, rows, head, **options)
        return terms @ torch.arange(1, 6).to(terms), {"mask": terms[3].detach()}

    check(pred, rows, head, backend, device, function=weighted, **extras)


@over_tasks("seg26")
def test_without_matched_points_the_semantic_term_is_zero(head, backend, device):
    pred, rows, extras = task_case(head, 0)
    for result in (run(pred, rows, head, backend, device, **extras), exact(pred, rows, head, **extras)):
        assert result.terms["semantic"] == 0
        assert not result.grads[4].any()


def test_saved_may_match_every_point(backend, device):
    """That is more than the scratch memory was sized for."""
    head = TASK_HEADS["seg"]
    pred, rows, extras = task_case(head, 1, 1)
    arguments = [x.to(device) for x in pred], [rows.to(device), extras["masks"].to(device)], None
    options = head.spec, SIZE, True, backend
    loss, _, _, saved = torch.ops.yolo_fast.yolo_loss(*arguments, *options)
    saved[1:] = 1
    grads = torch.ops.yolo_fast.yolo_loss_backward(loss, None, *arguments, saved, *options)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("name", ["masks", r"pred\[3\]"])
def test_too_long_a_side_is_refused(name, backend, device):
    head = TASK_HEADS["seg"]
    pred, rows, extras = task_case(head, 1, 1)
    if name == "masks":
        extras["masks"] = torch.zeros(1, 1, 2**15)
    else:
        pred[3] = torch.zeros(1, 5, 2**15, 1)
    with pytest.raises(ValueError, match=f"{name} may have 32767 pixels per side"):
        run(pred, rows, head, backend, device, **extras)
