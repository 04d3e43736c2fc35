"""What ``yolo_loss`` promises about types, strides, NaN, bad input and determinism."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loss_cases import (
    ANCHORS,
    BAD_VALUES,
    HEADS,
    MAIN,
    SIZE,
    assert_close,
    assert_equal,
    by_slot,
    check,
    exact,
    is_simulated,
    over_heads,
    quiet_interpreter,
    random_pred,
    random_rows,
    run,
    shapes,
    stored,
)
from task_cases import POSE_AND_OBB, over_tasks, task_case

from yolo_fast import YOLOv1, YOLOv5, YOLOv8, ops
from yolo_fast.backends import Unavailable

pytestmark = quiet_interpreter


def reversed_strides(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(tensor):
    """Every second element of a larger tensor, which is otherwise NaN."""
    larger = tensor.new_full([2 * size + 1 for size in tensor.shape], math.nan)
    return larger[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@over_tasks(*MAIN, *POSE_AND_OBB)
def test_half_types_compute_in_float32_and_scale_before_rounding(head, dtype, backend, device):
    pred, rows, extras = task_case(head, batch=1)
    pred = [tensor.to(dtype) for tensor in pred]
    with torch.autocast(device.type, dtype):
        result = run(pred, rows, head, backend, device, upstream=3, **extras)
    expected = exact(pred, rows, head, upstream=3, **extras)
    assert result.loss.dtype == torch.float32
    assert_close(result._replace(grads=expected.grads), expected)
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    steps = 1 if backend == "triton" and is_simulated(backend, device) else 0.51
    for grad, wanted in zip(result.grads, expected.grads, strict=True):
        assert grad.dtype == dtype
        torch.testing.assert_close(grad.double(), wanted, rtol=steps * torch.finfo(dtype).eps, atol=1e-5)


@over_heads(*MAIN)
def test_loss_scaling_saves_small_gradients(head, backend, device):
    pred = [
        torch.full(
            shape, 2**-24 if isinstance(head, YOLOv1) else -9.5 if head.kind == "YOLOv2" else -19
        ).half()
        for shape in shapes(head, 2)
    ]
    rows = torch.zeros(0, 6)
    assert not any(grad.half().any() for grad in exact(pred, rows, head).grads)
    expected = exact(pred, rows, head, upstream=2.0**24).grads
    assert any(grad.half().any() for grad in expected)
    grads = run(pred, rows, head, backend, device, upstream=2.0**24).grads
    torch.testing.assert_close(grads, expected, rtol=2e-3, atol=1e-7, check_dtype=False)


@over_heads("v3", "v8")
def test_tensors_of_different_types(head, backend, device):
    pred, rows = random_pred(head, 1), random_rows(head, batch=1)
    pred[0] = pred[0].half()
    assert_close(run(pred, rows.double(), head, backend, device), exact(pred, rows, head), 1e-3)


@over_heads(*MAIN)
def test_float64_runs_the_reference(head):
    pred, rows = [tensor.double() for tensor in random_pred(head)], random_rows(head)
    result = run(pred, rows, head, None, "cpu")
    assert result.loss.dtype == result.grads[0].dtype == torch.float64
    assert_equal(result, exact(pred, rows, head))
    with pytest.raises(TypeError, match="float64"):
        run(pred, rows, head, "cpu", "cpu")


@pytest.mark.parametrize("layout", [channels_last, reversed_strides, sliced])
@over_tasks(*MAIN, *POSE_AND_OBB, "v1-darknet")
def test_any_strides(head, layout, backend, device):
    pred, rows, extras = task_case(head)
    extras = {name: layout(tensor.to(device)) for name, tensor in extras.items()}
    inputs = [layout(tensor.to(device)) for tensor in (*pred, rows)]
    assert_close(
        run(inputs[:-1], inputs[-1], head, backend, device, **extras), exact(pred, rows, head, **extras)
    )
    torch.testing.assert_close(inputs, [*pred, rows], rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [channels_last, sliced])
@over_tasks(*MAIN, *POSE_AND_OBB)
def test_half_types_with_any_strides(head, layout, dtype, backend, device):
    pred, rows, extras = task_case(head)
    pred = [tensor.to(dtype) for tensor in pred]
    result = run(list(map(layout, pred)), rows, head, backend, device, **extras)
    expected = exact(pred, rows, head, **extras)
    assert_close(result._replace(grads=expected.grads), expected)
    assert_close(result, expected, torch.finfo(dtype).eps)


@pytest.mark.backends("cpu", "cuda")
@over_heads(*MAIN)
def test_one_image_expanded_to_a_batch(head, backend, device):
    pred = [tensor.to(device).expand(3, *tensor.shape[1:]) for tensor in random_pred(head, 1)]
    check(pred, random_rows(head, batch=3), head, backend, device)


@over_heads("v1", "v1-darknet", "v2", "v3")
def test_encoded_targets_of_any_type_and_strides(head, backend, device):
    encoded = [sliced(level.to(device, torch.float16)) for level in stored(random_rows(head), head)]
    check(random_pred(head), encoded, head, backend, device)


@over_tasks(*MAIN, *POSE_AND_OBB, "v1-darknet", "v2-tree", "v3-codings", "v5-one-class")
def test_nan_in_unused_elements_changes_nothing(head, backend, device):
    pred, (_, rows, extras) = random_pred(head), task_case(head, 6, batch=1)
    expected = exact(pred, rows, head, **extras)
    unused = [grad == 0 for grad in expected.grads]
    # Beside objects, a box with NaN would win an assignment, or leave the ignore mask.
    for mask in unused:
        if head.kind in ("YOLOv2", "YOLOv3"):
            slots = by_slot(mask, head)
            slots[..., :4] &= ~slots[..., 4:5]
        elif head.kind != "YOLOv5":
            mask[0] = False
    if head == HEADS["v2-tree"]:  # a class alone in its group has no gradient, yet is used
        by_slot(unused[0], head)[..., 5 + 5] = False
    spoiled = [tensor.masked_fill(mask, math.nan) for tensor, mask in zip(pred, unused, strict=True)]
    result = run(spoiled, rows, head, backend, device, **extras)
    assert_close(result, expected)
    assert unused[0].any()
    assert not any(grad[mask].any() for grad, mask in zip(result.grads, unused, strict=True))


@over_tasks(*MAIN, *POSE_AND_OBB, "v1-darknet", "v2-tree", "v3-codings", "v5-focal", "yolo26", "yolox-l1")
def test_nan_in_a_used_element_reaches_loss_and_gradient(head, backend, device):
    pred, rows, extras = task_case(head, batch=1)
    generator = torch.Generator().manual_seed(0)
    used = [grad.flatten().nonzero()[:, 0] for grad in exact(pred, rows, head, **extras).grads]
    for trial in range(max(len(pred), 2) if is_simulated(backend, device) else 24):
        level = trial % len(pred)
        index = used[level][torch.randint(len(used[level]), (), generator=generator)]
        spoiled = [tensor.clone() for tensor in pred]
        spoiled[level].view(-1)[index] = math.nan
        result = run(spoiled, rows, head, backend, device, **extras)
        assert result.loss.isnan(), (level, index)
        assert result.grads[level].flatten()[index].isnan(), (level, index)


@over_tasks("v1", "v8", "yolo26-one-to-one", "yolox", "pose", "obb")
def test_candidate_with_nan_wins(head, backend, device):
    """Each candidate in turn: v1's boxes in the object's cell, or points around its centre."""
    rows = torch.tensor([[0, 0, 0.5, 0.5, 0.7, 0.7, 0]])[:, : len(head.columns)]
    extras = task_case(head, 1)[2]
    if isinstance(head, YOLOv1):
        places = [(0, 1, 2, 0), (0, 1, 2, 7)]
    elif isinstance(head, YOLOv8):
        places = [(0, 0, 1 * 12 + 2), (0, 3, 4 * 12 + 6)]
    else:
        places = [(0, 0, 3, 5), (0, 3, 4, 6), (0, 8, 4, 5)]
    for place in places:
        pred = random_pred(head, 1)
        pred[0][place] = math.nan
        result = run(pred, rows, head, backend, device, **extras)
        assert result.loss.isnan(), place
        assert result.grads[0][place].isnan(), place


def test_nan_iou_does_not_ignore(backend, device):
    head = dataclasses.replace(HEADS["v3"], ignore_threshold=0)
    pred, rows = random_pred(head, 1), torch.tensor([[0, 0, 0.5, 0.5, 1, 1]])
    pred[1][0, 4, 0, 0] = math.nan
    assert check(pred, rows, head, backend, device).grads[1][0, 4, 0, 0] == 0
    pred[1][0, 2, 0, 0] = math.nan
    assert run(pred, rows, head, backend, device).loss.isnan()


@pytest.mark.parametrize(("column", "value", "message"), BAD_VALUES)
def test_bad_row_on_the_cpu_is_named(column, value, message, backend, device):
    head = HEADS["v1"]
    rows = random_rows(head)
    rows[[6, 10], column] = value
    with pytest.raises(ValueError, match=f"row 6 .*{message}"):
        ops.yolo_loss(random_pred(head)[0].to(device), rows, head, backend=backend)


def test_rows_are_checked_once_rounded_to_float32(backend, device):
    head = HEADS["v1"]
    pred, rows = random_pred(head), random_rows(head).double()
    rows[:, :2] -= 1e-12 * rows[:, :2]
    assert_close(check(pred, rows, head, backend, device), exact(pred, rows.float(), head))


@over_heads(*MAIN)
def test_every_head_checks_its_rows(head, backend, device):
    pred = [tensor.to(device) for tensor in random_pred(head)]
    for row in ([0, 4, 0.5, 0.5, 0.1, 0.1], [2, 0, 0.5, 0.5, 0, 0], [1, 1, 0.5, 0.5, 1e300, 0.1]):
        rows = torch.cat([random_rows(head).double(), torch.tensor([row], dtype=torch.float64)])
        with pytest.raises(ValueError, match="row 12 "):
            ops.yolo_loss(pred, rows, head, image_size=SIZE, backend=backend)


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("v1", {"pred": torch.zeros(2, 5, 3, 14)}, ValueError, r"\[2, 3, 5, 14\]"),
        ("v1", {"pred": torch.zeros(2, 3, 5, 14, dtype=torch.int32)}, TypeError, "float32"),
        ("v1", {"pred": None}, TypeError, "pred must be a tensor"),
        ("v1", {"targets": torch.zeros(3, 5)}, ValueError, r"\[T, 6\]"),
        ("v1", {"targets": torch.zeros(6)}, ValueError, r"\[T, 6\]"),
        ("v1", {"targets": torch.zeros(3, 6, dtype=torch.float16)}, TypeError, "float32"),
        ("v1", {"targets": torch.zeros(3, 6, dtype=torch.int64)}, TypeError, "float32"),
        ("v1", {"targets": torch.zeros(3, 6, device="meta")}, ValueError, "must be on"),
        ("v1", {"targets": torch.zeros(1, 3, 5, 14)}, ValueError, r"\[2, 3, 5, 14\]"),
        ("v1", {"targets": torch.zeros(2, 3, 5, 14, dtype=torch.int64)}, TypeError, "float32"),
        ("v1", {"head": YOLOv1}, TypeError, "head must be"),
        ("v1", {"reduction": "none"}, ValueError, "reduction"),
        ("v1", {"backend": "gpu"}, ValueError, "backend"),
        ("v1", {"backend": "cuda"}, Unavailable, "cuda"),
        ("v2", {"seen": torch.zeros(2, dtype=torch.int64)}, (TypeError, ValueError), "seen"),
        ("v2", {"seen": "many"}, TypeError, "seen"),
        ("v3", {"pred": random_pred(HEADS["v3"])[:1]}, ValueError, "2 tensors"),
        ("v3", {"pred": random_pred(HEADS["v3"])[::-1]}, ValueError, "strides"),
        ("v3", {"pred": [torch.zeros(2, 27, 2, 3), torch.zeros(1, 27, 4, 6)]}, ValueError, "one N"),
        ("v3", {"image_size": (96, 64)}, ValueError, "does not fit"),
        ("v3", {"image_size": 64}, (TypeError, ValueError), "image_size"),
        ("v5", {"head": YOLOv5(5, ANCHORS, ((0, 1, 2), (3, 4, 5)), (16, 32))}, ValueError, "5 classes"),
        ("v5", {"targets": torch.zeros(2, 4, 6, 27)}, ValueError, "no target encoding"),
        ("v8", {"image_size": None}, ValueError, "needs image_size"),
        ("v8", {"image_size": (64, 64)}, ValueError, r"\[2, 32, 84\]"),
        ("v8", {"backend": "triton"}, Unavailable, "triton backend has no kernel"),
        ("v2-tree", {"backend": "triton"}, Unavailable, "triton backend has no kernel"),
    ],
)
def test_bad_arguments(name, change, error, message, backend):
    head = HEADS[name]
    good = {"pred": random_pred(head), "targets": random_rows(head), "head": head, "image_size": SIZE}
    with pytest.raises(error, match=message):
        ops.yolo_loss(**(good | {"backend": backend} | change))


@pytest.mark.backends("cpu")
@over_tasks(*MAIN, *POSE_AND_OBB, "v2-tree", "v3-truth")
def test_any_thread_count_gives_the_same_bits(head, backend, device):
    """Large enough for the kernels to use every thread."""
    size, batch = (256, 320), 600 if isinstance(head, YOLOv1) else 11
    pred, rows, extras = task_case(head, 900, batch, size)
    usual, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results.append(run(pred, rows, head, backend, device, image_size=size, **extras))
    finally:
        torch.set_num_threads(usual)
    for result in results[1:]:
        assert_equal(result, results[0])


@over_heads(*MAIN)
def test_calls_from_several_threads(head):
    batches = [(random_pred(head, seed=seed), random_rows(head, 40, seed=seed)) for seed in range(4)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: run(*batch, head, "cpu", "cpu"), batches))
    for result, batch in zip(results, batches, strict=True):
        assert_equal(result, run(*batch, head, "cpu", "cpu"))


@pytest.mark.backends("cpu", "reference")
@over_heads("v1", "v3")
def test_targets_get_no_gradient(head, backend):
    pred, rows = [tensor.requires_grad_() for tensor in random_pred(head)], random_rows(head)
    for targets in ([rows], stored(rows, head)):
        targets = [tensor.clone().requires_grad_() for tensor in targets]
        ops.yolo_loss(pred, targets, head, backend=backend).backward()
        assert all(tensor.grad is None for tensor in targets)


@pytest.mark.backends("cpu", "reference")
@over_heads(*MAIN)
def test_default_dtype_does_not_matter(head, backend, device):
    pred, rows = random_pred(head), random_rows(head)
    expected = run(pred, rows, head, backend, device)
    torch.set_default_dtype(torch.float64)
    try:
        assert_equal(run(pred, rows, head, backend, device), expected)
    finally:
        torch.set_default_dtype(torch.float32)
