"""``accelerate`` in real, short Ultralytics runs."""

import atexit
import datetime
import functools
import logging
import os
import socket
import sys
from collections import defaultdict
from types import SimpleNamespace

import libraries
import pytest
import torch
from doc_examples import run_examples
from PIL import Image
from ultralytics_runs import QUIET, SIZE, TRAIN, is_ours, our_lines, photos, predictions, write_data

from yolo_fast import cli, ops
from yolo_fast.adapters.ultralytics import accelerate, criterion, restore
from yolo_fast.samples import make_rows

ultralytics = pytest.importorskip("ultralytics")
YOLO = ultralytics.YOLO
pytestmark = pytest.mark.usefixtures("tame_ultralytics")


@pytest.fixture(scope="module")
def images():
    return photos()


@pytest.fixture
def made_up(tmp_path, images):
    return write_data(tmp_path / "data", images, make_rows(4, 3, 80)[:, 1:].split(3))


@pytest.fixture
def nms_calls(monkeypatch):
    """The batch size of each call of our NMS, but for the one-image batch that checks Ultralytics."""
    calls, real = [], ops.multiclass_nms

    def counted(boxes, scores, **options):
        calls.extend([len(boxes)] * (len(boxes) > 1))
        return real(boxes, scores, **options)

    monkeypatch.setattr(ops, "multiclass_nms", counted)
    return calls


def train(model, folder, **options):
    """Each batch's loss, and whether the model and its averaged copy were using ours."""
    losses, ours = [], set()

    def record(trainer):
        losses.append(trainer.loss.item())
        ours.add(is_ours(trainer.model))

    model.add_callback("on_train_batch_end", record)
    model.add_callback("on_train_end", lambda trainer: ours.add(is_ours(trainer.ema.ema)))
    model.train(**(options if "resume" in options else TRAIN | options | {"project": str(folder)}))
    return losses, ours


def train_briefly(model, **options):
    """The losses of two batches, each an epoch, without the validation and saving that end a run."""
    losses = []

    def record(trainer):
        losses.append(trainer.loss.item())
        if len(losses) == 2:
            raise KeyboardInterrupt

    model.add_callback("on_train_batch_end", record)
    with pytest.raises(KeyboardInterrupt):
        model.train(**TRAIN | options, val=False, save=False)
    return losses


def ours_among(*objects):
    """Those of the objects and their attributes that come from yolo_fast."""
    values = [*objects, *(value for x in objects for value in getattr(x, "__dict__", {}).values())]
    return [value for value in values if type(value).__module__.startswith("yolo_fast")]


def needs_yolo_fast(checkpoint):
    return any(
        "yolo_fast" in name for name in torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint)
    )


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo26n.yaml"])
def test_training_on_bccd_gives_the_stock_losses(name, data_dir, tmp_path, nms_calls, caplog):
    caplog.set_level(logging.INFO, "yolo_fast")
    data = libraries.bccd_for_ultralytics(data_dir / "bccd", tmp_path / "data", limit=8)
    stock, fast = YOLO(name), accelerate(YOLO(name))
    expected, ours = train(stock, tmp_path / "stock", data=data)
    assert (len(expected), ours, nms_calls) == (4, {False}, [])
    losses, ours = train(fast, tmp_path / "fast", data=data)
    assert ours == {True}
    assert nms_calls
    assert losses == pytest.approx(expected, rel=1e-3)
    assert fast.metrics.results_dict == pytest.approx(stock.metrics.results_dict, abs=1e-3)
    assert our_lines(caplog) == ["train: replaced loss", "val: replaced NMS"]


def test_a_resumed_run_keeps_our_loss_and_the_schedule_of_the_branches(made_up, tmp_path):
    def interrupt(trainer):
        raise KeyboardInterrupt

    model = accelerate(YOLO("yolo26n.yaml"))
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path, data=made_up, epochs=3, val=False)
    assert not needs_yolo_fast(model.trainer.last)

    resumed, weights = accelerate(YOLO(model.trainer.last)), []
    resumed.add_callback("on_train_batch_end", lambda trainer: weights.append(trainer.model.criterion.o2m))
    _, ours = train(resumed, tmp_path, resume=True)
    assert ours == {True}
    assert weights == pytest.approx([0.45, 0.1])
    assert not needs_yolo_fast(resumed.trainer.best)


def test_two_processes_train_with_our_loss_though_one_has_no_boxes(images, tmp_path, monkeypatch):
    pytest.importorskip("cloudpickle")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback

    class OnTwoCpus(ultralytics.models.yolo.detect.DetectionTrainer):
        """Ultralytics' own launch and loop, without the three places where it insists on GPUs."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.world_size, self.ddp = 2, "LOCAL_RANK" not in os.environ

        def _setup_ddp(self):
            torch.set_num_threads(1)
            torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
            wrapper = torch.nn.parallel.DistributedDataParallel
            wrap = wrapper.__init__
            wrapper.__init__ = lambda self, model, device_ids, **options: wrap(self, model, **options)

        def final_eval(self):
            report = {
                "ours": is_ours(self.model.module) and is_ours(self.ema.ema),
                "nms": type(self.validator.postprocess).__module__,
                "weights": torch.nn.utils.parameters_to_vector(self.model.parameters()).detach(),
                "batches": batches,
            }
            torch.save(report, tmp_path / f"{torch.distributed.get_rank()}.pt")
            atexit.register(os._exit, 0)  # Gloo's threads can abort an interpreter that is shutting down

    model, labels = accelerate(YOLO("yolo26n.yaml")), make_rows(1, 3, 80)[:, 1:].split([3, 0, 0, 0])
    batches = libraries.also_ask_ultralytics(model)
    data = write_data(tmp_path / "data", images, labels)
    model.train(OnTwoCpus, **TRAIN, data=data, project=str(tmp_path), mosaic=0.0)

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first["weights"], second["weights"])
    for report in (first, second):
        assert (report["ours"], report["nms"]) == (True, "yolo_fast.adapters.patching")
    boxes, ours, theirs = zip(*first["batches"], *second["batches"], strict=True)
    assert sorted(map(bool, boxes)) == [False, False, True, True]
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert not needs_yolo_fast(model.trainer.last)


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo26n.yaml"])
def test_validation_gives_the_stock_map(name, images, tmp_path, nms_calls):
    model = libraries.calibrated(name, images)
    found = model.predict(images, conf=0.01, max_det=20, **QUIET)
    labels = [torch.column_stack([image.boxes.cls, image.boxes.xywhn])[::2] for image in found]
    options = QUIET | {
        "data": write_data(tmp_path / "data", images, labels),
        "rect": False,
        "conf": 0.005,
        "project": str(tmp_path),
    }
    expected = model.val(**options).results_dict
    assert expected["metrics/mAP50-95(B)"] > 0.2
    assert not nms_calls
    assert accelerate(model).val(**options).results_dict == pytest.approx(expected, abs=1e-3)
    assert nms_calls == [4]


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolov8n-seg.yaml"])
def test_prediction_is_accelerated_for_one_model_until_it_is_undone(name, images, nms_calls):
    model, stock_nms = libraries.calibrated(name, images), sys.modules["ultralytics.utils.nms"]
    function, expected = stock_nms.non_max_suppression, predictions(model, images)
    assert sum(map(len, expected))
    torch.testing.assert_close(predictions(accelerate(accelerate(model)), images), expected, rtol=0, atol=0)
    assert nms_calls == [4]
    assert stock_nms.non_max_suppression is function
    predictions(YOLO("yolov8n.yaml"), images)
    predictions(restore(model), images)
    assert nms_calls == [4]
    assert not any("yolo_fast" in f.__module__ for event in model.callbacks.values() for f in event)


def test_a_tracker_gets_the_features_of_the_kept_points(images, nms_calls):
    model, features = libraries.calibrated("yolov8n.yaml", images), []

    def keep_features(predictor):  # as Ultralytics' re-identification does, which asks NMS for its indices
        head = predictor.model.model.model[-1]
        head.register_forward_pre_hook(lambda _, inputs: setattr(predictor, "_feats", list(inputs[0])))

    model.add_callback("on_predict_start", keep_features)
    for prepare in (restore, accelerate):
        features.append([image.feats for image in prepare(model).predict(images, conf=0.01, **QUIET)])
    assert nms_calls == [4]
    assert sum(map(len, features[0]))
    torch.testing.assert_close(*features, rtol=0, atol=0)


def custom_loss(trainer):
    class Tripled(ultralytics.utils.loss.v8DetectionLoss):
        def __call__(self, preds, batch):
            losses, items = super().__call__(preds, batch)
            return 3 * losses, items

    trainer.model.init_criterion = lambda: Tripled(trainer.model)


def class_weights(trainer):
    trainer.model.class_weights = torch.linspace(1, 9, 80)


def new_criterion(trainer):
    class_weights(trainer)
    trainer.model.criterion = trainer.model.init_criterion()


@pytest.mark.parametrize(
    ("event", "callback", "covered"),
    [
        ("on_train_start", custom_loss, False),
        ("on_train_batch_start", class_weights, True),
        ("on_train_epoch_end", new_criterion, True),
    ],
)
def test_what_a_callback_does_to_the_loss_counts(event, callback, covered, made_up, tmp_path):
    runs = []
    for model in (YOLO("yolov8n.yaml"), accelerate(YOLO("yolov8n.yaml"))):
        model.add_callback(event, callback)
        runs.append(train_briefly(model, data=made_up, project=str(tmp_path)))
    assert runs[1] == pytest.approx(runs[0], rel=1e-3)
    assert is_ours(model.trainer.model) == covered
    assert ("init_criterion" in vars(model.trainer.model)) == (callback is custom_loss)


def test_yoloe_chooses_its_loss_by_the_first_batch(made_up, tmp_path, monkeypatch, caplog):
    """Visual prompts get ``TVPDetectLoss``. Fixed vectors stand in for CLIP."""
    from ultralytics.models.yolo.yoloe import YOLOEVPTrainer

    def text_features(self, text, *args, **options):
        return torch.eye(512)[None, : len(text)]

    monkeypatch.setattr(ultralytics.nn.tasks.YOLOEModel, "get_text_pe", text_features)
    splits = {split: {"yolo_data": [made_up]} for split in ("train", "val")}
    stock, fast = (
        train_briefly(model, trainer=YOLOEVPTrainer, data=splits, project=str(tmp_path))
        for model in (ultralytics.YOLOE("yoloe-v8n.yaml"), accelerate(ultralytics.YOLOE("yoloe-v8n.yaml")))
    )
    assert fast == pytest.approx(stock, rel=1e-3)
    assert our_lines(caplog)[0] == "keeping Ultralytics' loss: TVPDetectLoss is not covered"


def test_restore_undoes_an_interrupted_training(made_up, tmp_path):
    model = accelerate(YOLO("yolo26n.yaml"))
    train_briefly(model, data=made_up, project=str(tmp_path))
    assert is_ours(model.trainer.model)
    restore(model)
    assert not ours_among(model.trainer, model.trainer.model, *vars(model.trainer.model.criterion).values())


@pytest.mark.parametrize("first", ["accelerate", "track"])
def test_restore_undoes_tracking(first, images, nms_calls):
    """TrackTrack wraps ``postprocess`` and saves it under another name, to put it back at the next run."""
    pytest.importorskip("lap")
    model = libraries.calibrated("yolov8n.yaml", images)
    if first == "accelerate":
        accelerate(model)
    model.track(images, tracker="tracktrack.yaml", **QUIET)
    predictions(accelerate(model), images)
    calls = len(nms_calls)
    assert calls
    predictions(restore(model), images)
    model.track(images, tracker="tracktrack.yaml", **QUIET)
    assert len(nms_calls) == calls
    assert not ours_among(model.predictor)


def test_the_line_shows_without_any_setup_of_logging(images, monkeypatch):
    lines, model = [], accelerate(libraries.calibrated("yolov8n.yaml", images))
    monkeypatch.setattr(ultralytics.utils.LOGGER.handlers[0], "emit", lambda record: lines.append(record))
    for _ in range(2):
        predictions(model, images)
    assert [line.getMessage() for line in lines] == ["yolo_fast: predict: replaced NMS"]


def test_criterion_takes_a_yolo_or_its_network_and_names_what_it_leaves(caplog):
    model = YOLO("yolov8n.yaml")
    for given in (model, model.model):
        assert is_ours(SimpleNamespace(criterion=criterion(given)))
    assert isinstance(model.model.args, dict)
    assert type(criterion(YOLO("yolov8n-cls.yaml"))) is ultralytics.utils.loss.v8ClassificationLoss
    assert our_lines(caplog) == ["keeping Ultralytics' loss: v8ClassificationLoss is not covered"]
    with pytest.raises(TypeError, match="criterion"):
        accelerate(model.model)
    with pytest.raises(TypeError, match="Linear"):
        criterion(torch.nn.Linear(1, 1))


def test_the_command_is_yolo_accelerated(made_up, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "yolo_fast")
    argv, photo = list(sys.argv), tmp_path / "data" / "images" / "val" / "0.png"
    common = ["model=yolov8n.yaml", f"imgsz={SIZE}", "device=cpu", f"project={tmp_path}"]
    assert cli.main(["ultralytics", "predict", f"source={photo}", "name=my photos", *common]) == 0
    assert our_lines(caplog) == ["predict: replaced NMS"]
    assert (tmp_path / "my photos" / "0.jpg").exists()
    assert cli.main(["ultralytics", "predict", "imgsize=3"]) == 1
    assert "imgsize" in capsys.readouterr().err
    assert sys.argv == argv
    assert not any("yolo_fast" in f.__module__ for fs in YOLO("yolov8n.yaml").callbacks.values() for f in fs)


def test_a_release_whose_workers_lose_the_callbacks_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    accelerate(SimpleNamespace(callbacks=defaultdict(list)))
    assert not caplog.records
    monkeypatch.setattr("ultralytics.utils.dist.generate_ddp_file", lambda trainer: trainer.args)
    accelerate(SimpleNamespace(callbacks=defaultdict(list)))
    assert ["torchrun" in message for message in caplog.messages] == [True]


def test_a_release_before_8_4_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(ultralytics, "__version__", "8.3.230")
    assert not accelerate(SimpleNamespace(callbacks=defaultdict(list))).callbacks
    assert our_lines(caplog) == ["replacing nothing: it needs Ultralytics 8.4 or later, and this is 8.3.230"]


def test_the_examples_in_the_docs(made_up, images, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "yolo_fast")
    monkeypatch.chdir(tmp_path / "data")
    Image.new("RGB", (64, 48)).save("street.jpg")
    project = {"project": str(tmp_path)}
    monkeypatch.setattr(YOLO, "train", functools.partialmethod(YOLO.train, **TRAIN | project))
    monkeypatch.setattr(YOLO, "val", functools.partialmethod(YOLO.val, **QUIET | project))
    variables = run_examples("adapters.md", "Ultralytics")
    assert "train: replaced loss" in our_lines(caplog)
    assert is_ours(variables["net"])
    assert variables["losses"].isfinite().all()
    assert [rows.shape[1] for rows in variables["detections"]] == [6, 6]
