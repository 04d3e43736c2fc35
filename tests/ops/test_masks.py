"""The kernels of ``masks`` and ``mask_iou``."""

import math
import random

import pytest
import torch
from fuzz_loss import relaid
from loss_cases import poisoned_memory
from task_cases import mask_case

from yolo_fast import Detections, ops, reference

pytestmark = pytest.mark.backends("cpu", "cuda")


def assemble(pred, found, head, backend, device, function=ops.masks, **options):
    pred, found = [x.to(device) for x in pred], Detections(*(x.to(device) for x in found))
    with poisoned_memory(backend):
        return function(pred, found, head, backend=backend, **options).cpu()


def assert_right(masks, pred, found, head, **options):
    """A logit within rounding of 0 may fall either way. A further prototype of ones shifts the logits."""
    head = type(head)(1, reg_max=1, num_prototypes=head.num_prototypes + 1)

    def shifted(by):
        more = [
            torch.cat([x, torch.full_like(x[:, :1], y)], 1)
            for x, y in ((pred[2].float(), by), (pred[3].float(), 1))
        ]
        return reference.masks([*pred[:2], *more], found, head, **options)

    least, most = shifted(-1e-4), shifted(1e-4)
    assert least.any()
    assert (masks.dtype, masks.shape) == (torch.uint8, least.shape)
    assert ((least <= masks) & (masks <= most)).all()


@pytest.mark.parametrize("upsample", [True, False])
@pytest.mark.parametrize(
    ("prototypes", "size"),
    [
        ((32, 16, 24), (64, 96)),
        ((3, 37, 70), (45, 131)),
        ((19, 40, 90), (13, 17)),
        ((2, 1, 1), (9, 70)),
        ((33, 9, 40), (9, 40)),
    ],
)
def test_masks_agree_with_the_reference(prototypes, size, upsample, backend, device):
    case, options = mask_case(prototypes, size), {"image_size": size, "upsample": upsample}
    assert_right(assemble(*case, backend, device, **options), *case, **options)


@pytest.mark.parametrize("upsample", [True, False])
def test_more_masks_than_one_task_takes(upsample, backend, device):
    case, options = (
        mask_case((2, 10, 18), (12, 20), count=520),
        {"image_size": (12, 20), "upsample": upsample},
    )
    assert_right(assemble(*case, backend, device, **options), *case, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_masks_of_any_type_and_strides(dtype, backend, device):
    (pred, found, head), rng = mask_case((32, 8, 20), (32, 80)), random.Random(0)
    pred = [x.to(dtype) for x in pred]
    strided = (
        [relaid(x.to(device), rng) for x in pred],
        Detections(*(relaid(x.to(device), rng) for x in found)),
    )
    assert_right(
        assemble(*strided, head, backend, device, image_size=(32, 80)), pred, found, head, image_size=(32, 80)
    )


def test_masks_of_odd_boxes(backend, device):
    pred, found, head = mask_case((2, 4, 4), (16, 16))
    pred[2:] = [torch.ones_like(x) for x in pred[2:]]
    boxes = [
        [-math.inf, -1e30, math.inf, 1e30],
        [math.nan, 0, 9, 9],
        [9, 9, 3, 3],
        [3.2, 0, 3.9, 9],
        [16, 0, 20, 9],
    ]
    found.boxes[0, :5] = torch.tensor(boxes)
    masks = assemble(pred, found, head, backend, device, image_size=(16, 16))
    assert masks[0, :5].sum((1, 2)).tolist() == [256, 0, 0, 0, 0]


@pytest.mark.parametrize(("batch", "count"), [(0, 3), (2, 0)])
def test_no_masks(batch, count, backend, device):
    masks = assemble(*mask_case((2, 4, 4), (16, 16), batch, count), backend, device, image_size=(16, 16))
    assert masks.shape == (batch, count, 16, 16)


def iou(masks, others, backend, device):
    with poisoned_memory(backend):
        return ops.mask_iou(masks.to(device), others.to(device), backend=backend).cpu()


@pytest.mark.backends("cpu", "cuda", "reference")
def test_iou_by_hand(backend, device):
    masks = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    others = torch.tensor([[0, 0.5, -1, 9, 0], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    assert iou(masks, others, backend, device).tolist() == [[0.5, 1, 0], [0, 0, 0]]


def test_iou_counts_every_byte_but_0(backend, device):
    bytes_, ones = torch.arange(256, dtype=torch.uint8)[None], torch.eye(256)
    assert torch.equal(iou(bytes_, ones, backend, device), reference.mask_iou(bytes_, ones))


def test_iou_of_more_small_masks_than_a_vector_holds(backend, device):
    masks = torch.rand(40, 5, 9, generator=torch.Generator().manual_seed(0)) < 0.5
    assert torch.equal(iou(masks[:3], masks[3:], backend, device), reference.mask_iou(masks[:3], masks[3:]))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bool, torch.int16, torch.int64, torch.float16, torch.float32]
)
@pytest.mark.parametrize("size", [(1,), (2100,), (7, 45), (70, 33)])
def test_iou_agrees_with_the_reference(size, dtype, backend, device):
    generator, rng = torch.Generator().manual_seed(0), random.Random(len(size))
    masks = torch.rand(7, *size, generator=generator) < 0.6
    masks[1, : size[0] // 2], masks[5, size[0] // 3 :], masks[6] = False, False, True
    expected = reference.mask_iou(masks[:3], masks[3:])
    assert torch.equal(iou(masks[:3].to(dtype), masks[3:].byte(), backend, device), expected)
    assert torch.equal(iou(masks[:3], relaid(masks[3:].to(device, dtype), rng), backend, device), expected)
    assert iou(masks[:0], masks, backend, device).shape == (0, 7)


@pytest.mark.parametrize(
    ("others", "error", "message"),
    [
        (torch.zeros(2, 5, 4), ValueError, r"\[n, h, w\] and \[m, h, w\]"),
        (torch.zeros(2, 20), ValueError, r"\[n, h, w\] and \[m, h, w\]"),
        (torch.zeros(2, 4, 5, device="meta"), ValueError, "must be on cpu"),
        (torch.zeros(1, 4, 5).expand(2**31, 4, 5), ValueError, "there may be"),
        ([], TypeError, "others must be a tensor"),
    ],
)
def test_iou_of_bad_arguments(others, error, message):
    with pytest.raises(error, match=message):
        ops.mask_iou(torch.zeros(3, 4, 5), others)


def test_both_compile_whole():
    def overlaps(pred, found, head):
        masks = ops.masks(pred, found, head, image_size=(16, 24))
        return masks, ops.mask_iou(masks[0], masks[1])

    torch.compiler.reset()
    case = mask_case((3, 4, 6), (16, 24))
    torch.testing.assert_close(
        torch.compile(overlaps, fullgraph=True, backend="aot_eager")(*case), overlaps(*case)
    )
