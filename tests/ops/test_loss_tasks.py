"""The losses of masks, keypoints and rotated boxes: the original's values, and every loss's contracts."""

import math

import golden
import pytest
import torch
from loss_cases import SIZE, assert_close, assert_equal, check, exact, run, skip_without_kernel
from task_cases import MAIN_TASKS, TASK_HEADS, as_map, over_tasks, task_case, tolerance

from yolo_fast import YOLOv8, YOLOv8OBB, YOLOv8Pose, YOLOv8Seg, ops
from yolo_fast.reference import v8_obb, v8_pose, v8_seg

everywhere = pytest.mark.backends("cpu", "cuda", "reference")


@everywhere
@pytest.mark.parametrize("name", golden.TASKS)
def test_golden(name, backend, device):
    case = golden.load_task(name)
    head, rows = case.head, case.rows.to(device)
    skip_without_kernel(backend, "yolo_loss", head)
    pred = [tensor.to(device).requires_grad_() for tensor in case.pred]
    options = case.options | {"reduction": "sum", "backend": backend}
    loss, terms = ops.yolo_loss(pred, rows, head, return_terms=True, **options)
    assert terms.pop("dropped") == isinstance(head, YOLOv8OBB)
    if "flow" in case.terms:
        terms["flow"] = ops.flow_loss(pred, rows, head, golden.flow, **options)
        loss = loss + terms["flow"]
    found = {term: terms[term].item() / len(pred[0]) if term in terms else 0 for term in case.terms}
    assert found == pytest.approx(case.terms, rel=1e-4)
    for grad, expected in zip(torch.autograd.grad(loss, pred), case.grads, strict=True):
        floor = tolerance(head) * expected.abs().max().item()
        torch.testing.assert_close(grad.cpu(), expected, rtol=0, atol=floor)


@everywhere
@over_tasks(*TASK_HEADS)
@pytest.mark.parametrize(("seed", "count"), list(enumerate([3, 12, 40])))
def test_agrees_with_float64(seed, count, head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head, count, seed=seed)
    result = run(pred, rows, head, backend, device, **extras)
    assert_close(result, exact(pred, rows, head, **extras), tolerance(head))
    assert list(result.terms) == [*head.terms, "dropped"]
    torch.testing.assert_close(sum(result.terms[name] for name in head.terms), result.loss)


@everywhere
@over_tasks(*MAIN_TASKS)
@pytest.mark.parametrize("batch", [2, 0])
def test_without_objects_only_scores_learn(batch, head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head, 0, batch)
    result = run(pred, rows, head, backend, device, **extras)
    assert result.loss.isfinite()
    assert {name for name, term in result.terms.items() if term != 0} <= {"class"}
    assert [i for i, grad in enumerate(result.grads[:4]) if grad.any()] == ([1] if batch else [])


@everywhere
@over_tasks(*MAIN_TASKS)
def test_the_order_of_images_and_padding_do_not_matter(head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head)
    order = rows[:, 0].argsort(stable=True)[1:]  # the first is padding
    tidy = run(
        pred, rows[order], head, backend, device, **{name: each[order] for name, each in extras.items()}
    )
    assert_close(run(pred, rows, head, backend, device, **extras), tidy)


@everywhere
@over_tasks("seg", "seg26")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_a_map_is_its_masks(dtype, head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head)
    painted, masks = as_map(rows, extras["masks"], 2)
    masks[4] = 0  # a row without a size is no object, but it keeps its number in the map
    expected = run(pred, rows, head, backend, device, masks=masks.bool())
    assert_close(run(pred, rows, head, backend, device, mask_map=painted.to(dtype)), expected)
    assert_equal(run(pred, rows, head, backend, device, masks=255 * masks.to(dtype)), expected)


@everywhere
@over_tasks("seg", "seg26")
@pytest.mark.parametrize("size", [(64, 96), (7, 13)])
def test_masks_of_another_size_than_the_prototypes(size, head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, _ = task_case(head)
    masks = torch.rand(len(rows), *size, generator=torch.Generator().manual_seed(0)) < 0.5
    check(pred, rows, head, backend, device, masks=masks)


@everywhere
def test_mask_term_by_hand(backend, device):
    """One point, whose crop is columns 1 and 2 of row 1, in a box of 2 x 1 of the 4 x 4 pixels."""
    head = YOLOv8Seg(1, (16,), reg_max=1, num_prototypes=1, lambda_mask=1)
    skip_without_kernel(backend, "yolo_loss", head)
    prototypes = torch.full((1, 1, 4, 4), math.nan)
    prototypes[0, 0, 1, 1:3] = torch.tensor([0.5, -1.5])
    pred = [torch.full((1, 4, 1), 0.2), torch.zeros(1, 1, 1), torch.full((1, 1, 1), 2.0), prototypes]
    rows, masks = torch.tensor([[0, 0, 0.5, 0.375, 0.5, 0.25]]), torch.zeros(1, 4, 4)
    masks[0, 1, 1] = 1
    result = run(pred, rows, head, backend, device, image_size=(16, 16), masks=masks)
    assert result.terms["mask"].item() == pytest.approx(
        (math.log1p(math.exp(-1)) + math.log1p(math.exp(-3))) / 2
    )
    assert torch.equal(result.grads[3] != 0, prototypes.isfinite())
    assert all(grad.isfinite().all() for grad in result.grads)


@everywhere
def test_the_semantic_target_is_the_smallest_object(backend, device):
    head = YOLOv8Seg.yolo26(num_classes=2, num_prototypes=2)
    skip_without_kernel(backend, "yolo_loss", head)
    pred, _, _ = task_case(head, batch=1)
    rows, masks = (
        torch.tensor([[0, 1, 0.5, 0.5, 0.2, 0.2], [0, 0, 0.5, 0.5, 0.9, 0.9]]),
        torch.zeros(2, 8, 12),
    )
    masks[0, 3:5, 5:7], masks[1, 1:7, 1:11] = 1, 1
    grad = run(pred, rows, head, backend, device, masks=masks).grads[4]
    assert torch.equal(grad[0] < 0, torch.stack([masks[1] - masks[0], masks[0]]).bool())
    assert run(pred[:4], rows, head, backend, device, masks=masks).terms["semantic"] == 0


@everywhere
@over_tasks("pose", "pose26")
def test_what_a_pose_loss_does_not_read(head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head)
    expected = run(pred, rows, head, backend, device, **extras)
    keypoints = extras["keypoints"].clone()
    keypoints[..., :2][keypoints[..., 2] == 0] = math.nan
    sigmas = torch.full((2, 34, pred[0].shape[2]), math.nan)
    result = run([*pred, sigmas], rows, head, backend, device, keypoints=keypoints)
    assert not result.grads.pop().any()
    assert_equal(result, expected)


@over_tasks(*MAIN_TASKS)
def test_blocks_do_not_change_the_reference(head, monkeypatch):
    pred, rows, extras = task_case(head)
    expected = exact(pred, rows, head, **extras)
    for module in (v8_seg, v8_pose, v8_obb):
        monkeypatch.setattr(module, "BLOCK", 2000 if module is v8_seg else 300)
    assert_close(exact(pred, rows, head, **extras), expected, 1e-12)


@everywhere
@over_tasks("seg26", "pose26", "obb")
def test_autocast_changes_nothing(head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, extras = task_case(head)
    pred = [tensor.bfloat16() for tensor in pred]
    with torch.autocast(device.type, torch.bfloat16):
        loss = ops.yolo_loss(
            [x.to(device) for x in pred], rows, head, image_size=SIZE, backend=backend, **extras
        )
    torch.testing.assert_close(loss.cpu(), exact(pred, rows, head, **extras).loss.float(), rtol=2e-5, atol=0)


@pytest.mark.backends("cpu", "reference")
@over_tasks("seg26", "pose26", "obb")
def test_compiles_whole(head, backend, device):
    skip_without_kernel(backend, "yolo_loss", head)
    torch.compiler.reset()
    compiled = torch.compile(ops.yolo_loss, fullgraph=True, backend="eager")
    pred, rows, extras = task_case(head)
    expected = run(pred, rows, head, backend, device, **extras)
    assert_close(run(pred, rows, head, backend, device, function=compiled, **extras), expected)


def test_a_flow_without_keypoints_gets_zero_gradients():
    head, flow = TASK_HEADS["pose26"], torch.nn.Linear(2, 1)
    pred, rows, extras = task_case(head)
    pred.append(torch.zeros(2, 34, pred[0].shape[2]))
    keypoints = extras["keypoints"] * torch.tensor([1, 1, 0])
    loss = ops.flow_loss(pred, rows, head, lambda x: flow(x)[:, 0], keypoints=keypoints, image_size=SIZE)
    assert loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, list(flow.parameters())))


MASKS, POINTS = torch.zeros(12, 4, 6), torch.full((12, 17, 3), 0.5)


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize(
    ("name", "given", "error", "message"),
    [
        ("seg", {}, ValueError, "needs masks= or mask_map="),
        ("seg", {"masks": MASKS, "mask_map": MASKS[:2]}, ValueError, "not both"),
        ("seg", {"masks": MASKS[:2]}, ValueError, r"masks must be \[12, h, w\], one per target row"),
        ("seg", {"mask_map": MASKS}, ValueError, r"mask_map must be \[2, h, w\], one per image"),
        ("seg", {"masks": MASKS[:2, None]}, ValueError, r"masks must be \[T, h, w\]"),
        ("seg", {"masks": MASKS[:, :0]}, ValueError, "masks must be"),
        ("seg", {"masks": list(MASKS)}, TypeError, "masks must be a tensor"),
        ("seg", {"keypoints": POINTS}, TypeError, "takes masks= or mask_map="),
        ("pose", {}, ValueError, "needs keypoints="),
        ("pose", {"keypoints": POINTS[:, :5]}, ValueError, r"\[12, 17, 3\]"),
        ("pose", {"keypoints": POINTS.long()}, TypeError, "float32"),
        ("pose", {"keypoints": POINTS.index_fill(0, torch.tensor([3, 6]), 93)}, ValueError, "row 6 .*pixels"),
        ("pose", {"keypoints": POINTS * math.nan}, ValueError, "row 0 must be finite"),
        ("obb", {"masks": MASKS}, TypeError, "takes no extra targets"),
        ("obb", {"targets": torch.zeros(3, 6)}, ValueError, r"\[T, 7\] of .*angle"),
        (
            "obb",
            {"targets": torch.tensor([[0, 0, 0.5, 0.5, 1, 1, math.inf]])},
            ValueError,
            "angle must be finite",
        ),
    ],
)
def test_bad_targets(name, given, error, message, backend):
    head = TASK_HEADS[name]
    skip_without_kernel(backend, "yolo_loss", head)
    pred, rows, _ = task_case(head)
    with pytest.raises(error, match=message):
        ops.yolo_loss(pred, **{"targets": rows} | given, head=head, image_size=SIZE, backend=backend)


@over_tasks(*MAIN_TASKS)
def test_a_missing_or_unknown_output_is_an_error(head):
    pred, rows, extras = task_case(head)
    for wrong in (pred[:2], [*pred, pred[1]], [*pred[:2], pred[1], *pred[3:]]):
        with pytest.raises(ValueError, match=f"pred for {head.kind}"):
            ops.yolo_loss(wrong, rows, head, image_size=SIZE, **extras)


@pytest.mark.parametrize("kind", [YOLOv8, YOLOv8Seg, YOLOv8Pose, YOLOv8OBB])
def test_yolo26_takes_fields(kind):
    head = kind.yolo26(num_classes=3, top_k2=1)
    assert (type(head), head.reg_max, head.num_classes, head.top_k2) == (kind, 1, 3, 1)
