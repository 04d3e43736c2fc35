"""Elements that lie more than 2^31 apart, in memory of which only a few pages are ever touched."""

import mmap

import pytest
import torch
from loss_cases import MAIN, SIZE, over_heads, random_pred, random_rows

from yolo_fast import ops

pytestmark = pytest.mark.backends("cpu")


def spread(tensor, dim):
    """The same values in float16, with the last index of one dimension past 2^31 elements."""
    strides = list(tensor.stride())
    strides[dim] = 2**31 // (tensor.shape[dim] - 1) + tensor.numel()
    memory = mmap.mmap(-1, 2 * strides[dim] * tensor.shape[dim])
    return torch.frombuffer(memory, dtype=torch.float16).as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("dim", [0, 1, -1])
@over_heads(*MAIN)
def test_loss_and_detect(head, dim, backend):
    def results(pred):
        pred = [tensor.requires_grad_() for tensor in pred]
        loss = ops.yolo_loss(pred, random_rows(head), head, image_size=SIZE, backend=backend)
        return loss, torch.autograd.grad(loss, pred), ops.detect(pred, head, image_size=SIZE, backend=backend)

    pred = [tensor.half() for tensor in random_pred(head)]
    far = [*pred[:-1], spread(pred[-1], dim)]
    torch.testing.assert_close(results(far), results([tensor.clone() for tensor in pred]))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_nms(dim, backend):
    def results(boxes, scores):
        one_list = ops.nms(boxes[1], scores[1, :, 0], 0.5, backend=backend)
        return one_list, ops.multiclass_nms(boxes, scores, backend=backend)

    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(2, 40, 2, 2, generator=generator).cumsum(2).flatten(2).half()
    scores = torch.rand(2, 40, 3, generator=generator).half()
    torch.testing.assert_close(results(spread(boxes, dim), spread(scores, dim)), results(boxes, scores))
