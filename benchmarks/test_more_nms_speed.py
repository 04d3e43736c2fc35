"""``nms_rotated``, Ultralytics' rotated NMS and ``soft_nms`` beside other libraries."""

import itertools
from functools import partial

import numpy as np
import torch
from harness.cases import cases, need
from harness.results import OURS
from nms_peers import assert_nearly_same
from nms_scenes import rotate, scene

from yolo_fast import ops
from yolo_fast.ops.nms_rotated import fast_nms_rotated

LISTS = list(itertools.product(("clustered", "scattered"), (1000, 10_000)))
SMALL = [("clustered", 100)]


def as_opencv(boxes, scores, rectangles, theirs):
    """Our answer without the boxes that OpenCV drops by taking the IoU of nested boxes to be 1."""
    cv2, left = need("cv2"), torch.ones_like(scores, dtype=torch.bool)
    while True:
        kept = left.nonzero()[ops.nms_rotated(boxes[left], scores[left], 0.5), 0].tolist()
        nested = [
            i
            for i, j in itertools.product(set(kept).difference(theirs), theirs)
            if cv2.rotatedRectangleIntersection(rectangles[i], rectangles[j])[0] == cv2.INTERSECT_FULL
        ]
        if not nested:
            return kept
        left[nested] = False


@cases("name count", LISTS, ["OpenCV"], small=SMALL, cpu_only=["OpenCV"])
def test_nms_rotated(measure, name, count, device, contender):
    boxes, scores = scene(name, count)
    boxes = rotate(boxes)
    call = partial(ops.nms_rotated, boxes.to(device), scores.to(device), 0.5)
    if contender == "OpenCV":
        rectangles = [((x, y), (w, h), np.rad2deg(angle)) for x, y, w, h, angle in boxes.tolist()]
        call = partial(need("cv2").dnn.NMSBoxesRotated, rectangles, scores.numpy(), 0.0, 0.5)
    kept = measure(f"nms_rotated, {name}, {count:,} boxes", contender, call, slow=contender != OURS)
    if contender == "OpenCV":
        assert_nearly_same(kept.tolist(), as_opencv(boxes, scores, rectangles, kept))
    else:
        assert torch.equal(kept.cpu(), ops.nms_rotated(boxes, scores, 0.5))


@cases("name count", [*LISTS, ("untrained", 10_000)], ["Ultralytics"], small=SMALL)
def test_ultralytics_rotated_nms(measure, tame_ultralytics, name, count, device, contender):
    boxes, scores = scene(name, count)
    arguments = rotate(boxes).to(device), scores.to(device), 0.7
    call = ours = partial(fast_nms_rotated, *arguments)
    if contender == "Ultralytics":
        probiou = need("ultralytics.utils.metrics").batch_probiou
        call = partial(need("ultralytics.utils.nms").TorchNMS.fast_nms, *arguments, iou_func=probiou)
    case = f"Fast NMS on ProbIoU, {name}, {count:,} boxes"
    kept = measure(case, contender, call, peak=True, slow=contender != OURS)
    assert_nearly_same(kept.tolist(), ours().tolist())


@cases(
    "name count method",
    [(*row, method) for row in LISTS for method in ("linear", "gaussian")],
    ["OpenCV"],
    small=[(*SMALL[0], "linear")],
    cpu_only=["OpenCV"],
)
def test_soft_nms(measure, name, count, method, device, contender):
    boxes, scores = scene(name, count)
    boxes = boxes.round()  # OpenCV takes whole pixels
    call = ours = partial(ops.soft_nms, boxes.to(device), scores.to(device), method=method)
    if contender == "OpenCV":
        dnn = need("cv2").dnn
        rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).int().numpy()
        number = getattr(dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
        call = partial(dnn.softNMSBoxes, rectangles, scores.numpy(), 0.001, 0.3, 0, 0.5, number)
    found = measure(f"soft_nms, {name}, {count:,} boxes, {method}", contender, call, slow=contender != OURS)
    indices, decayed = found if contender == OURS else found[::-1]
    expected = ours()
    assert_nearly_same(indices.tolist(), expected[0].tolist())
    assert np.isclose(decayed.sum().item(), expected[1].sum().item(), rtol=1e-3)
