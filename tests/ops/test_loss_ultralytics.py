"""The YOLOv8 loss against the installed ultralytics, on random batches."""

from types import SimpleNamespace

import pytest
import torch
from loss_cases import Result, assert_close, random_pred, random_rows, run

from yolo_fast import YOLOv8

host = pytest.importorskip("ultralytics.utils.loss")
pytest.importorskip("ultralytics", minversion="8.4.190")


def host_loss(pred, rows, head, size):
    """Its three terms, times the batch size."""
    model = torch.nn.Linear(1, 1)
    model.args = SimpleNamespace(box=head.lambda_box, cls=head.lambda_class, dfl=head.lambda_distance)
    model.model = [
        SimpleNamespace(stride=torch.tensor(head.strides).float(), nc=head.num_classes, reg_max=head.reg_max)
    ]
    if head.class_weights is not None:
        model.class_weights = torch.tensor(head.class_weights)
    feats = [torch.zeros(len(pred[0]), 1, size[0] // stride, size[1] // stride) for stride in head.strides]
    batch = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}
    criterion = host.v8DetectionLoss(model, tal_topk=head.top_k, tal_topk2=head.top_k2)
    return criterion({"boxes": pred[0], "scores": pred[1], "feats": feats}, batch)[0]


@pytest.mark.backends("cpu", "reference")
@pytest.mark.parametrize(
    "head",
    [
        YOLOv8(5),
        YOLOv8(3, class_weights=(0.5, 2.0, 1.0)),
        YOLOv8(5, reg_max=1),
        YOLOv8(5, reg_max=1, top_k=7, top_k2=1),
    ],
    ids=["v8", "class-weights", "yolo26", "one-to-one"],
)
@pytest.mark.parametrize("seed", range(4))
def test_random_batches(seed, head, backend, device):
    size, count = (128, 160), [0, 6, 25, 60][seed]
    pred = random_pred(head, 3, size, seed)
    rows = random_rows(head, count + 6, 3, seed)[6:]
    rows = rows[rows[:, 0].argsort(stable=True)]
    result = run(pred, rows, head, backend, device, image_size=size, reduction="sum")

    terms = host_loss([tensor.requires_grad_() for tensor in pred], rows, head, size)
    expected = dict(zip(head.terms, terms.detach(), strict=True)) | {"dropped": torch.tensor(0)}
    assert_close(
        result, Result(terms.detach().sum(), expected, list(torch.autograd.grad(terms.sum(), pred))), 1e-4
    )
