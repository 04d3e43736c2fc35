"""The steps that are timed for a loss, its floor and its peer."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch


def training_step(loss_of, pred):
    """A call that gives the loss and the gradients. On a GPU it goes round more inputs than L2 holds."""
    size = sum(tensor.nbytes for tensor in pred)
    copies = min(math.ceil(100e6 / size), 512) if pred[0].is_cuda else 1
    inputs = itertools.cycle(
        [
            [(tensor.clone() if i else tensor.detach()).requires_grad_() for tensor in pred]
            for i in range(copies)
        ]
    )

    def step():
        leaves = next(inputs)
        loss = loss_of(leaves)
        return loss, torch.autograd.grad(loss, leaves)

    return step


def assert_same_step(ours, theirs):
    """Among millions of decisions a near tie can fall either way, so gradients are compared in norm."""
    (loss, grads), (their_loss, their_grads) = ours, theirs
    torch.testing.assert_close(loss, their_loss, rtol=1e-3, atol=0)
    difference = sum((a.float() - b.float()).square().sum() for a, b in zip(grads, their_grads, strict=True))
    assert difference <= 0.02**2 * sum(grad.float().square().sum() for grad in their_grads)


def zeroing(tensors):
    """The floor: zeroing fresh memory of these sizes. On the CPU it is numpy's, which asks for huge pages."""
    if tensors[0].is_cuda:
        return lambda: [torch.zeros_like(tensor) for tensor in tensors]
    sizes = [tensor.nbytes for tensor in tensors]
    return lambda: [torch.from_numpy(np.empty(size, np.uint8)).zero_() for size in sizes]


def ultralytics_loss(head, rows, image_size):
    """Ultralytics' own criterion for a YOLOv8 head, as a function of ``pred``. It reduces as "sum"."""
    losses = pytest.importorskip("ultralytics.utils.loss", reason="ultralytics is not installed")
    model = torch.nn.Linear(1, 1, device=rows.device)
    model.args = SimpleNamespace(box=head.lambda_box, cls=head.lambda_class, dfl=head.lambda_distance)
    strides = torch.tensor(head.strides, dtype=torch.float32, device=rows.device)
    model.model = [SimpleNamespace(stride=strides, nc=head.num_classes, reg_max=head.reg_max)]
    criterion = losses.v8DetectionLoss(model)
    batch = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}
    feats = [rows.new_empty(1, 1, *level[1:]) for level in head.geometry(1, image_size).levels]
    return lambda pred: criterion({"boxes": pred[0], "scores": pred[1], "feats": feats}, batch)[0].sum()
