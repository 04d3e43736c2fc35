"""Small heads, seeded inputs and comparisons for the tests of the loss and the encoding."""

import contextlib
import math
from typing import NamedTuple

import pytest
import torch

from yolo_fast import YOLOX, YOLOv1, YOLOv2, YOLOv3, YOLOv5, YOLOv8, backends, geometry, ops, reference

SIZE = (64, 96)
ANCHORS = ((9, 13), (22, 15), (17, 31), (38, 27), (33, 49), (70, 45))
# Two roots, a node with one child, and two separate runs of classes under class 0.
TREE = (-1, -1, 0, 0, 0, 1, 2, 2, 0, 0, 6, 6)

HEADS = {
    "v1": YOLOv1(4, (3, 5)),
    "v2": YOLOv2(4, ANCHORS[1:], 16, ignore_threshold=0.4),
    "v3": YOLOv3(4, ANCHORS, ((3, 4, 5), (0, 1, 2)), (32, 16), ignore_threshold=0.4),
    "v5": YOLOv5(4, ANCHORS, ((0, 1, 2), (3, 4, 5)), (16, 32)),
    "v8": YOLOv8(4, reg_max=8),
    "yolox": YOLOX(4),
    # Between them, these move every field off its default.
    "v1-darknet": YOLOv1.darknet(num_classes=11, grid_size=(4, 3), boxes_per_cell=3),
    "v1-rescore": YOLOv1(
        21, 2, 4, lambda_coord=3, lambda_obj=5, lambda_noobj=0.3, lambda_class=2, rescore=True
    ),
    "v1-sqrt": YOLOv1(1, 9, 1, predicts_sqrt=True),
    "v1-darknet-plain": YOLOv1(3, 1, layout="darknet"),
    "v2-logistic": YOLOv2(11, ANCHORS[2:4], softmax=False, rescore=False, ignore_threshold=0.3),
    "v2-weights": YOLOv2(
        19, ANCHORS, lambda_coord=2, lambda_obj=3, lambda_noobj=0.5, lambda_class=0.7, lambda_prior=0.2,
        prior_images=101,
    ),
    "v2-tree": YOLOv2(len(TREE), ANCHORS[2:4], tree=TREE),
    "v3-one-class": YOLOv3(1, ANCHORS[3:4], ((0,),), (8,)),
    "v3-shared-anchors": YOLOv3(19, ANCHORS, ((4, 1), (3, 4)), (16, 32), ignore_threshold=0.3),
    "v3-truth": YOLOv3(4, ANCHORS, ((1, 2, 3, 4),), (16,), ignore_threshold=0.3, truth_threshold=0.45),
    "v3-codings": YOLOv3(
        4, ANCHORS, ((3, 4, 5), (0, 1), (2,)), (32, 16, 8), ignore_threshold=0.4, scale_x_y=(1.2, 1, 2),
        new_coords=(False, True, True),
    ),
    "v3-truth-codings": YOLOv3(4, ANCHORS, ((1, 2, 3, 4),), (16,), 0.3, 0.45, scale_x_y=2, new_coords=True),
    "v5-one-class": YOLOv5(1, ANCHORS, ((0, 1), (2,), (3, 4, 5))),
    "v5-weights": YOLOv5(
        19, ANCHORS, ((0, 1, 2), (2, 5)), (8, 32), anchor_threshold=2.5, lambda_box=0.3, lambda_obj=0.7,
        lambda_class=0.2, balance=(2, 0.3), iou_ratio=0.6, label_smoothing=0.1, obj_pos_weight=1.7,
        class_pos_weight=0.6,
    ),
    "v5-focal": YOLOv5(
        3, ANCHORS, ((1, 3, 4),), (16,), focal_gamma=1.5, label_smoothing=0.1, obj_pos_weight=2
    ),
    "v5-focal-root": YOLOv5(3, ANCHORS, ((1, 3, 4),), (16,), focal_gamma=0.5, focal_alpha=0.6),
    "v8-bins": YOLOv8(19, (16, 32), top_k=3),
    "v8-weights": YOLOv8(
        3, reg_max=3, top_k=40, alpha=1, beta=2.5, lambda_box=2, lambda_class=0.8, lambda_distance=3,
        class_weights=(0.5, 2, 1.25), widen_below=8,
    ),
    "v8-one-level": YOLOv8(1, (8,), reg_max=19, top_k=6, top_k2=3, widen_below=0),
    "yolo26": YOLOv8(4, reg_max=1),
    "yolo26-one-to-one": YOLOv8(4, reg_max=1, top_k=7, top_k2=1),
    "yolox-l1": YOLOX(19, use_l1=True),
    "yolox-weights": YOLOX(1, (8, 16), center_radius=2.5, top_k=20, iou_cost=1.5, lambda_box=2),
}  # fmt: skip
MAIN = list(HEADS)[:6]
ENCODED = [name for name in HEADS if name[:2] in ("v1", "v2", "v3") and "truth" not in name]

# A column of a row, a value that it may not hold for these heads at batch 2, and what the error says.
BAD_VALUES = [
    (0, 2, "batch size"), (0, -2, "batch size"), (0, 0.5, "whole"), (0, math.nan, "image"),
    (0, 1e30, "image"),
    (1, -1, "class"), (1, 4, "4 classes"), (1, 1.5, "whole"), (1, math.inf, "class"),
    (2, 93, "units"), (3, -1.5, "units"), (4, 2.5, "units"),
    (2, math.nan, "finite"), (5, -math.inf, "finite"),
]  # fmt: skip

# Triton's interpreter computes with NumPy, in the lanes that are masked off too.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


def over_heads(*names, heads=HEADS):
    """Parametrises ``head``."""
    return pytest.mark.parametrize(
        "head",
        [
            pytest.param(
                heads[name],
                id=name,
                marks=()
                if backends.supports("triton", "yolo_loss", heads[name].spec)
                else pytest.mark.native_only,
            )
            for name in names
        ],
    )


def skip_without_kernel(backend, op, head):
    if not backends.supports(backend, op, head.spec):
        pytest.skip(f"{backend} has no {op} for {head.kind}")


def shapes(head, batch, size=SIZE):
    return head.shapes(head.geometry(batch, size))


def random_pred(head, batch=2, size=SIZE, seed=0):
    """Boxes of about the objects' sizes, so that many overlap them well."""
    generator = torch.Generator().manual_seed(seed)
    pred = [0.7 * torch.randn(shape, generator=generator) for shape in shapes(head, batch, size)]
    if isinstance(head, YOLOv1):
        return [0.35 + 0.4 * pred[0]]
    if isinstance(head, YOLOv8):
        bins = torch.arange(head.reg_max).repeat(4)[:, None]
        pred[0] += 1.5 if head.reg_max == 1 else -0.5 * bins
    if isinstance(head, YOLOX):
        for level in pred:
            level[:, 2:4] += 0.8
    return pred


def random_rows(head, count=12, batch=2, seed=0):
    """Unsorted rows. From 12 up they include collisions, padding, a box of no size and a centre outside."""
    generator = torch.Generator().manual_seed(seed + 1000)
    rows = torch.rand(count, 6, generator=generator)
    rows[:, :2] = (rows[:, :2] * torch.tensor([batch, head.num_classes])).floor()
    rows[:, 4:] = 0.04 + 0.7 * rows[:, 4:] ** 1.5
    if count >= 12:
        rows[7:10, 0] = rows[2, 0]
        rows[7:10, 2:] = rows[2, 2:] + 0.02 * torch.rand(3, 4, generator=generator)
        rows[3] = torch.tensor([-1, 999, torch.nan, torch.inf, 50, -7])
        rows[4, 4 + seed % 2] = -0.1 * (seed % 3)
        rows[5, 2:] = torch.tensor([1.03, -0.02, 1.21, 0.43])
    return rows


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def poisoned_memory(backend):
    """In this mode ``torch.empty`` gives NaN, or the highest integer, so an element left unwritten shows."""
    torch.set_deterministic_debug_mode("default" if backend == "reference" else "error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


def encode(rows, head, backend, device, batch=2, size=SIZE):
    """A list, on the CPU."""
    with poisoned_memory(backend):
        encoded = ops.encode_targets(
            rows.to(device), head, batch_size=batch, image_size=size, backend=backend
        )
    return [tensor.cpu() for tensor in geometry.as_tensors(encoded)]


class Result(NamedTuple):
    loss: torch.Tensor
    terms: dict
    grads: list


def run(pred, targets, head, backend, device, upstream=1.0, function=None, **options):
    """The loss and its gradient, on the CPU."""
    leaves = [tensor.to(device).detach().requires_grad_() for tensor in geometry.as_tensors(pred)]
    targets = [tensor.to(device) for tensor in geometry.as_tensors(targets)]
    options = {"image_size": SIZE, "return_terms": True, "backend": backend} | options
    options |= {name: options[name].to(device) for name in head.extra_targets if name in options}
    with poisoned_memory(backend):
        loss, terms = (function or ops.yolo_loss)(
            leaves, targets if len(targets) > 1 else targets[0], head, **options
        )
        grads = torch.autograd.grad(loss, leaves, torch.full_like(loss, upstream))
    return Result(
        loss.detach().cpu(),
        {name: term.cpu() for name, term in terms.items()},
        [grad.cpu() for grad in grads],
    )


def exact(pred, targets, head, **options):
    """What the reference gives in float64."""
    return run(
        [tensor.double() for tensor in geometry.as_tensors(pred)],
        targets,
        head,
        "reference",
        "cpu",
        **options,
    )


def stored(rows, head, batch=2, size=SIZE):
    """The reference's encoding, as a list."""
    return geometry.as_tensors(reference.encode_targets(rows, head, batch_size=batch, image_size=size))


def assert_close(result, expected, tolerance=2e-5):
    """Gradients may be off by ``tolerance`` of their own size and a tenth of that of the largest."""
    values, wanted = ({"loss": each.loss} | each.terms for each in (result, expected))
    torch.testing.assert_close(values, wanted, rtol=tolerance, atol=1e-6, check_dtype=False)
    floor = (
        tolerance / 10 * max((grad.abs().max().item() for grad in expected.grads if grad.numel()), default=0)
    )
    torch.testing.assert_close(result.grads, expected.grads, rtol=tolerance, atol=floor, check_dtype=False)


def assert_equal(result, expected):
    torch.testing.assert_close(tuple(result), tuple(expected), rtol=0, atol=0)


def check(pred, targets, head, backend, device, **options):
    """Runs a case, and compares it with the float64 reference."""
    result = run(pred, targets, head, backend, device, **options)
    assert_close(result, exact(pred, targets, head, **options))
    return result


def by_slot(tensor, head):
    """A view ``[N, A, H, W, 5 + C]`` of one level of YOLOv2, v3, v5 or YOLOX."""
    return (
        tensor if isinstance(head, YOLOv5) else tensor.unflatten(1, (-1, 5 + head.num_classes)).movedim(2, 4)
    )


def perfect_pred(encoded, head):
    """The output that stands for an encoding."""
    if isinstance(head, YOLOv1):
        return [encoded[0].clone()]
    pred = []
    for level, (scale, new_coords) in zip(encoded, head.codings, strict=True):
        offset, size, scores = level.unflatten(3, (-1, 5 + head.num_classes)).tensor_split([2, 4], 4)
        offset = offset if scale == 1 else (offset - 0.5) / scale + 0.5
        size = (size.exp().sqrt() / 2).logit() if new_coords else size
        logits = torch.cat([offset.logit().clamp(-40, 40), size, 80 * scores - 40], 4)
        pred.append(logits.flatten(3).permute(0, 3, 1, 2).contiguous())
    return pred


def is_simulated(backend, device):
    """Emulated CUDA and interpreted Triton are slow, so they get fewer seeds."""
    return backend in ("cuda", "triton") and device.type == "cpu"
