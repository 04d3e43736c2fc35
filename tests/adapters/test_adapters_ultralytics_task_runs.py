"""``accelerate`` in real, short runs of segment, pose and obb."""

import logging

import libraries
import pytest
import torch
from ultralytics_runs import QUIET, TRAIN, is_ours, our_lines, photos, predictions, write_data

from yolo_fast.adapters.ultralytics import accelerate

YOLO = pytest.importorskip("ultralytics").YOLO
pytestmark = [
    pytest.mark.usefixtures("tame_ultralytics"),
    pytest.mark.parametrize("task", ["seg", "pose", "obb"]),
    pytest.mark.parametrize("family", ["yolo11n", "yolo26n"]),
]


def labelled_by(model, task, folder):
    """A data set whose labels are every other one of the model's own detections."""
    labels = []
    for found in model.predict(photos(), conf=0.05, max_det=8, **QUIET):
        if task == "obb":
            rows = [found.obb.cls, found.obb.xyxyxyxyn.flatten(1).clamp(0, 1)]
        elif task == "pose":
            flags = torch.arange(17).remainder(3).expand(len(found), -1)[..., None]
            keypoints = torch.cat([found.keypoints.xyn.clamp(0, 1), flags], 2)
            rows = [found.boxes.cls, found.boxes.xywhn, keypoints.flatten(1)]
        else:  # the box as a polygon
            rows = [found.boxes.cls, found.boxes.xyxyn[:, [0, 1, 2, 1, 2, 3, 0, 3]]]
        labels.append(torch.column_stack(rows)[::2])
    settings = {"kpt_shape": [17, 3]} if task == "pose" else {}
    return write_data(folder / "data", photos(), labels, len(model.names), **settings)


@pytest.fixture
def model(family, task, caplog):
    caplog.set_level(logging.INFO, "yolo_fast")
    return libraries.calibrated(f"{family}-{task}.yaml", photos())


def test_training_gives_the_stock_loss_on_each_batch(model, family, task, tmp_path, caplog):
    data, fast = labelled_by(model, task, tmp_path), accelerate(YOLO(f"{family}-{task}.yaml"))
    batches = libraries.also_ask_ultralytics(fast)
    fast.train(**TRAIN, data=data, project=str(tmp_path), val=False)
    boxes, ours, theirs = zip(*batches, strict=True)
    assert len(batches) == 2
    assert all(boxes)
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert is_ours(fast.trainer.model)
    assert is_ours(fast.trainer.ema.ema)
    assert our_lines(caplog)[0] == "train: replaced loss"
    assert "keeping" not in caplog.text


def test_validation_and_prediction_give_the_stock_results(model, task, tmp_path, caplog):
    data = labelled_by(model, task, tmp_path)
    options = QUIET | {"data": data, "rect": False, "conf": 0.05, "project": str(tmp_path)}

    def results():
        runs = [model.val(**options), *([model.val(**options, save_txt=True)] if task == "seg" else [])]
        found = predictions(model, photos()) + predictions(model, photos(), retina_masks=True)
        return [run.results_dict for run in runs], found

    expected_metrics, expected = results()
    accelerate(model)
    metrics, found = results()
    assert all(value > 0 for value in expected_metrics[0].values())
    assert metrics == [pytest.approx(run, abs=1e-4) for run in expected_metrics]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours != theirs).sum() <= (2 if ours.dtype == torch.uint8 else 0)  # a logit may round across 0
    lines = {"val: replaced NMS", "predict: replaced NMS"}
    if task == "seg":
        lines = {"val: replaced NMS, mask assembly, mask IoU", "predict: replaced NMS, mask assembly"}
    assert set(our_lines(caplog)) == lines
