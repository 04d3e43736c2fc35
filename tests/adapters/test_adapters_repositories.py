"""The lines that docs/adapters.md gives for other repositories, on outputs laid out as theirs are."""

import re
from pathlib import Path

import golden
import libraries
import pytest
import torch

import yolo_fast
from yolo_fast.adapters import yolov5
from yolo_fast.samples import make_rows

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()


def loss_of(repository, **variables):
    """Run the last cell of the repository's row."""
    row = next(line for line in PAGE.splitlines() if line.startswith(f"| {repository}"))
    variables |= {name: getattr(yolo_fast, name) for name in yolo_fast.__all__}
    variables |= {"torch": torch, "yolov5": yolov5}
    exec("\n".join(re.findall("`(.*?)`", row.split(" | ")[-1])), variables)
    return variables["loss"].item()


def test_yolox():
    case = golden.load("yolox")
    (height, width), rows = case.options["image_size"], case.rows
    pixels = rows[:, 1:] * torch.tensor([1, width, height, width, height])
    images = [pixels[rows[:, 0] == image] for image in range(len(case.pred[0]))]
    labels = torch.nn.utils.rnn.pad_sequence([*images, torch.zeros(120, 5)], batch_first=True)[:-1]
    levels = [level.tensor_split([4, 5], 1) for level in case.pred]
    found = loss_of("Megvii", levels=levels, labels=labels, size=(height, width), C=case.head.num_classes)
    assert found == pytest.approx(case.loss, rel=1e-4)


def test_yolov7_without_ota():
    case = golden.load("yolov5")
    model = libraries.yolov5_model(case.head)
    assert loss_of("WongKinYiu/yolov7", model=model, p=case.pred, targets=case.rows) == pytest.approx(
        case.loss, rel=1e-4
    )


@pytest.mark.parametrize(
    ("repository", "limits"), [("WongKinYiu/yolov9", [10]), ("THU-MIG/yolov10", [10, 1])]
)
def test_the_forks_of_yolov8(repository, limits):
    """Their loss is Ultralytics' without the widening of small boxes, on a list of levels."""
    stock = pytest.importorskip("ultralytics.utils.loss").v8DetectionLoss
    model, rows, size = libraries.ultralytics_model(3), make_rows(2, 9, 3), (96, 160)
    expected, branches = 0, []
    for top_k in limits:
        preds, criterion = libraries.ultralytics_preds(model, 2, size, top_k), stock(model, top_k)
        criterion.assigner.stride_val = 0
        expected += criterion(preds, libraries.ultralytics_batch(rows))[0].sum().item()
        grids = [level.shape[2:] for level in preds["feats"]]
        levels = torch.cat([preds["boxes"], preds["scores"]], 1).split([grid.numel() for grid in grids], 2)
        branches.append([level.unflatten(2, grid) for level, grid in zip(levels, grids, strict=True)])
    preds = {"one2many": branches[0], "one2one": branches[-1]}
    found = loss_of(repository, p=branches[0], preds=preds, targets=rows, size=size, C=3)
    assert found == pytest.approx(expected, rel=1e-4)
