"""Small heads and seeded inputs for masks, keypoints and rotated boxes."""

import torch
from loss_cases import HEADS, SIZE, over_heads, random_pred, random_rows

from yolo_fast import Detections, YOLOv8OBB, YOLOv8Pose, YOLOv8Seg

TASK_HEADS = {
    "seg": YOLOv8Seg(4, reg_max=8, num_prototypes=5),
    "pose": YOLOv8Pose(4, reg_max=8),
    "obb": YOLOv8OBB(4, reg_max=8),
    "seg26": YOLOv8Seg.yolo26(num_classes=4, num_prototypes=19),
    # With narrow sigmas, a random keypoint's metric is 0 in float32 but not in float64.
    "pose26": YOLOv8Pose.yolo26(num_classes=4, oks_sigmas=torch.linspace(0.03, 1, 17)),
    "obb26": YOLOv8OBB.yolo26(num_classes=4),
    # Between them, these move every field off its default.
    "seg26-one-to-one": YOLOv8Seg.yolo26(num_classes=3, top_k=7, top_k2=1, lambda_mask=2, lambda_semantic=3),
    "pose-xy": YOLOv8Pose(2, (16, 32), 4, num_keypoints=3, keypoint_dims=2, lambda_keypoint=3),
    "pose-weights": YOLOv8Pose.yolo26(
        num_classes=2, class_weights=(2, 0.5), num_keypoints=2, oks_sigmas=(1.5, 0.8), lambda_visibility=2,
        top_k=7, top_k2=1,
    ),
    "obb-weights": YOLOv8OBB(1, (8,), 3, top_k=4, lambda_angle=3, min_side=6),
}  # fmt: skip
MAIN_TASKS = list(TASK_HEADS)[:6]
POSE_AND_OBB = ["pose", "pose26", "obb"]


def over_tasks(*names):
    """As ``over_heads``, with the heads above as well."""
    return over_heads(*names, heads=HEADS | TASK_HEADS)


def tolerance(head):
    """ProbIoU's gradient is ill-conditioned near a perfect fit."""
    return 1e-3 if isinstance(head, YOLOv8OBB) else 1e-4


def task_case(head, count=12, batch=2, size=SIZE, seed=0):
    """``pred``, rows and extra targets. From 12 rows up there are padding and a box of no size among them."""
    rows, generator = random_rows(head, count, batch, seed), torch.Generator().manual_seed(seed)
    rows, extras = head.sample_targets(rows, head.geometry(batch, size), generator)
    return random_pred(head, batch, size, seed), rows, extras


def as_map(rows, masks, batch):
    """The ``mask_map`` in which later rows paint over earlier ones, and the masks that it leaves."""
    painted = torch.zeros(batch, *masks.shape[1:], dtype=torch.uint8)
    left = torch.zeros_like(masks)
    for image in range(batch):
        own = (rows[:, 0] == image).nonzero()[:, 0].tolist()
        for number, row in enumerate(own, 1):
            painted[image][masks[row] != 0] = number
        for number, row in enumerate(own, 1):
            left[row] = painted[image] == number
    return painted, left


def mask_case(prototypes, size, batch=2, count=6, seed=0):
    """``pred``, detections and a head, for ``prototypes`` of shape ``(P, h, w)``. The last is padding."""
    head, generator = (
        YOLOv8Seg(1, reg_max=1, num_prototypes=prototypes[0]),
        torch.Generator().manual_seed(seed),
    )
    pred = [*random_pred(head, batch, size, seed)[:3], torch.randn(batch, *prototypes, generator=generator)]
    corners = (1.4 * torch.rand(batch, count, 2, 2, generator=generator) - 0.2).sort(2).values
    corners[:, :1] = torch.tensor([[0.0], [1]])
    indices = torch.randint(pred[0].shape[2], (batch, count), generator=generator)
    indices[:, -1:] = -1
    boxes = (corners * torch.tensor(size[::-1])).flatten(2)
    return pred, Detections(boxes, indices.float(), indices, indices, (indices >= 0).sum(1)), head
