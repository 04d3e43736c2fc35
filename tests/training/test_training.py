"""The training loop: what it learns, what it writes, and how it survives being cut off."""

import contextlib
import csv
import errno
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from label_files import put_image, scenes, write
from runs import HEADS, fail_at, figures, same_weights, tiny, train, trainer

from yolo_fast import YOLOX, YOLOv1, YOLOv2, models, training
from yolo_fast.data import write_shapes
from yolo_fast.evaluation import distributed
from yolo_fast.models import checkpoint
from yolo_fast.training import detection, optimiser
from yolo_fast.training.options import DetectionOptions, Options

STORED = Path(__file__).parents[1] / "support/checkpoint_v1.pt"


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    """They take longer than these runs do. The commands' tests have them."""
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("head", HEADS)
def test_the_reference_and_the_kernels_train_alike_step_by_step(shapes, head, backend, device, monkeypatch):
    # A smooth network under SGD, since a kink or Adam's division would blow rounding differences up.
    monkeypatch.setattr(type(HEADS[head]), "paper_schedule", HEADS["v1"].paper_schedule)

    def run(name):
        network = tiny(head, activation="swish")
        loop = trainer(shapes, network, distributed.local(device, 0), name, schedule="paper", warmup=0)
        with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to TF32
            losses = [terms["loss"] for epoch in range(3) for _, terms in loop.steps(epoch)]
        return torch.stack(losses), network.state_dict()

    (expected, expected_weights), (losses, weights) = run("reference"), run(backend)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)
    moved = weights["blocks.0.0.weight"].cpu() - tiny(head).state_dict()["blocks.0.0.weight"]
    assert moved.abs().max() > 1e-3


def test_a_detector_learns_and_eval_repeats_its_figure(tmp_path):
    data = write_shapes(tmp_path / "data", train=160, val=16, test=32, size=48)
    result = train(data, tiny("v8", width=32), tmp_path / "run", epochs=16, mosaic=0, learning_rate=0.01)
    assert result.split == "test"
    assert result.score > 0.5
    best = training.load_detector(result.out / "best.pt", device="cpu")
    assert training.evaluate(best, data)["map50"] == result.score
    rows = list(csv.DictReader((result.out / "metrics.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == pytest.approx(
        [r["loss"] for r in result.history], rel=1e-5
    )
    assert sorted(os.listdir(result.out)) == ["best.pt", "last.pt", "metrics.csv", "samples.jpg"]


def test_best_is_the_best_epoch_and_not_the_last(shapes, tmp_path, monkeypatch):
    scores, weights = iter([0.1, 0.5, 0.2]), []

    def validate(task, late):
        weights.append(next(task.model.network.parameters()).detach().clone())
        return {"val_map50": next(scores), "val_map75": 0.0}

    monkeypatch.setattr(detection.Detection, "validate", validate)
    train(shapes, tiny(), tmp_path, epochs=3)
    for name, epoch in {"best.pt": 1, "last.pt": 2}.items():
        assert torch.equal(next(checkpoint.load(tmp_path / name).network.parameters()), weights[epoch])


RECIPE = {"epochs": 3, "multi_scale": True}


@pytest.fixture(scope="module")
def whole_run(shapes, tmp_path_factory):
    return train(shapes, tiny("v2", dropout=True), tmp_path_factory.mktemp("whole"), **RECIPE)


def assert_same_run(result, whole_run):
    assert figures(result.history) == figures(whole_run.history)
    assert result.score == whole_run.score
    assert all(same_weights(result.out / name, whole_run.out / name) for name in ("last.pt", "best.pt"))


@pytest.mark.parametrize("step", [2, 8])
def test_resuming_after_ctrl_c_gives_the_same_result(shapes, tmp_path, monkeypatch, whole_run, step):
    fail_at(monkeypatch, optimiser.Optimiser, "step", step, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        train(shapes, tiny("v2", dropout=True), tmp_path, **RECIPE)
    assert_same_run(train(None, out=tmp_path, resume=True), whole_run)


@pytest.mark.parametrize("failing", [2, 4, 5, 6, 7])
def test_resuming_after_a_full_disk_gives_the_same_result(shapes, tmp_path, monkeypatch, whole_run, failing):
    fail_at(monkeypatch, os, "fsync", failing, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}"):
        train(shapes, tiny("v2", dropout=True), tmp_path, **RECIPE)
    assert not list(tmp_path.glob(".*"))
    assert_same_run(train(shapes, out=tmp_path, resume=True, **RECIPE), whole_run)


def test_workers_do_not_change_the_result(shapes, tmp_path, whole_run):
    assert_same_run(train(shapes, tiny("v2", dropout=True), tmp_path, workers=1, **RECIPE), whole_run)


def test_resuming_refuses_other_options_and_other_data(shapes, tmp_path, whole_run):
    with pytest.raises(ValueError, match="started with epochs=3, not 4"):
        train(shapes, out=whole_run.out, resume=True, epochs=4)
    fewer = replace(shapes, splits=shapes.splits | {"train": shapes.split("train")[1:]})
    with pytest.raises(ValueError, match="not the data that this run began with"):
        train(fewer, out=whole_run.out, resume=True)
    with pytest.raises(ValueError, match=r"no .*last.pt to resume"):
        train(shapes, out=tmp_path, resume=True)


def test_resuming_takes_the_model_and_weights_that_it_began_with_and_no_others(shapes, tmp_path, whole_run):
    start, other = whole_run.out / "best.pt", whole_run.out / "last.pt"
    train(shapes, tiny("v2"), tmp_path, weights=start)
    for given in ({"model": tiny("v2"), "weights": start}, {"weights": tmp_path / "last.pt"}):
        assert len(train(shapes, out=tmp_path, resume=True, **given).history) == 1
    for name, value in [
        *[("weights", path) for path in (other, "absent.pt")],
        *[("model", model) for model in (tiny("v3"), "absent.cfg", "yolov3", other)],
    ]:
        with pytest.raises(ValueError, match=f"was not started with {name}="):
            train(shapes, out=tmp_path, resume=True, **{name: value})


def test_resuming_names_a_damaged_best_and_replaces_a_missing_one(shapes, tmp_path, monkeypatch):
    scores = iter([0.5, 0.1, 0.2])
    monkeypatch.setattr(
        detection.Detection, "validate", lambda *_: {"val_map50": next(scores), "val_map75": 0}
    )
    fail_at(monkeypatch, optimiser.Optimiser, "step", 7, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        train(shapes, tiny(), tmp_path, epochs=3)
    os.truncate(tmp_path / "best.pt", 5000)
    with pytest.raises(ValueError, match=r"best\.pt is damaged"):
        train(shapes, out=tmp_path, resume=True)
    os.remove(tmp_path / "best.pt")
    train(shapes, out=tmp_path, resume=True)
    assert same_weights(tmp_path / "best.pt", tmp_path / "last.pt")


def test_a_new_run_never_replaces_an_earlier_one_unasked(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = train(shapes, tiny()), train(shapes, tiny())
    assert (first.out, second.out) == (Path("runs/train"), Path("runs/train2"))
    with pytest.raises(ValueError, match="holds a run already"):
        train(shapes, tiny(), first.out, seed=1)
    with pytest.raises(ValueError, match="multi_scale"):  # a refused command must leave the files too
        train(shapes, tiny(), first.out, overwrite=True, multi_scale=True)
    assert same_weights(first.out / "last.pt", second.out / "last.pt")
    train(shapes, out=first.out, weights=first.out / "best.pt", overwrite=True)
    assert not same_weights(first.out / "last.pt", second.out / "last.pt")


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_the_checkpoint(shapes, tmp_path, monkeypatch):
    usual = detection.Detection.loss

    def loss(task, output, batch, seen):
        return usual(task, output * (torch.nan if seen == 32 else 1), batch, seen)

    monkeypatch.setattr(detection.Detection, "loss", loss)
    with pytest.raises(training.Diverged, match="loss stopped being finite in epoch 2"):
        train(shapes, tiny(), tmp_path, epochs=3)
    last = checkpoint.load(tmp_path / "last.pt")
    assert len(last.training["history"]) == 1
    assert all(tensor.isfinite().all() for tensor in last.network.state_dict().values())


def test_minutes_end_a_run_inside_an_epoch(shapes, tmp_path, monkeypatch):
    steps, usual = [], optimiser.Optimiser.step
    monkeypatch.setattr(optimiser.Optimiser, "step", lambda *a: steps.append(a[2]) or usual(*a))
    monkeypatch.setattr("yolo_fast.training.loop.monotonic", lambda: 15.0 * len(steps))
    history = train(shapes, tiny(), tmp_path, epochs=None, minutes=1).history
    assert steps == [0, 0.25, 0.5, 0.75]
    assert [row["progress"] for row in history] == [0.75, 1]


@pytest.mark.parametrize(("step", "batch"), [(1, 40), (1, 8), (15, 20)])
def test_minutes_include_the_last_validation(shapes, tmp_path, monkeypatch, step, batch):
    """On a clock that a training step and a validation batch move on by so many seconds."""
    clock, forward = [0.0], models.Network.forward

    def timed(network, images):
        clock[0] += step if network.training else batch
        return forward(network, images)

    monkeypatch.setattr(models.Network, "forward", timed)
    monkeypatch.setattr("yolo_fast.training.loop.monotonic", lambda: clock[0])
    history = train(shapes, tiny(), tmp_path, epochs=None, minutes=1).history
    assert 60 - batch <= history[-1]["seconds"] <= 60 + step


def test_bfloat16_support_is_read_from_the_chosen_gpu(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def on(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1] == 1)
    types = [distributed.DistributedContext(torch.device("cuda", i), 0).dtype("auto") for i in (0, 1)]
    assert types == [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32(shapes, precision):
    loops = [
        trainer(shapes, tiny(), distributed.local("cpu"), precision=name) for name in (precision, "float32")
    ]
    half, full = (next(loop.steps(0))[1]["loss"].item() for loop in loops)
    assert half != full
    assert half == pytest.approx(full, rel=0.03)


def test_multi_scale_sizes_follow_the_paper(shapes):
    network = tiny("v2")
    task = trainer(shapes, network, distributed.local("cpu"), multi_scale=True).task
    sizes = [task.size(step, late=False) for step in range(400)]
    assert set(sizes) == {(side, side) for side in range(40, 73, 8)}
    assert all(len(set(sizes[start : start + 10])) == 1 for start in range(0, 400, 10))
    assert task.size(15, late=True) == network.image_size
    network.head, network.image_size = replace(network.head, stride=32), (416, 416)
    assert detection._input_sizes(network) == [(side, side) for side in range(320, 609, 32)]


def test_the_papers_schedules():
    def rates(head, *shares):
        return [optimiser.learning_rate(Options(schedule="paper"), head, share) for share in shares]

    assert rates(YOLOv1(), 0, 74 / 135, 76 / 135, 106 / 135) == pytest.approx([1e-3, 1e-2, 1e-3, 1e-4])
    assert rates(YOLOv2(), 59 / 160, 61 / 160, 91 / 160) == pytest.approx([1e-3, 1e-4, 1e-5])
    with pytest.raises(ValueError, match="not for YOLOX"):
        rates(YOLOX(), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 0},
        {"epochs": 1.5},
        {"minutes": float("nan")},
        {"epochs": 1, "minutes": 1},
        {"flip": 2},
        {"schedule": "x"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DetectionOptions(**options)


@pytest.mark.parametrize(
    "name", ["yolov1-small", "yolov2-tiny", "yolov3-tiny", "yolov8-small", "yolov1-tiny"]
)
def test_networks_train_by_name(shapes, name):
    options, here = DetectionOptions(size=64), distributed.local("cpu", quiet=True)
    network = detection.first_model(shapes, name, None, options, here).network
    assert (network.head.num_classes, network.image_size) == (3, (64, 64))
    assert max(map(max, getattr(network.head, "anchors", [[0]]))) < 0.4 * 64  # the largest shape
    assert next(trainer(shapes, network, here, batch_size=2).steps(0))[1]["loss"].isfinite()


def first_model(dataset, model, weights, **options):
    return detection.first_model(
        dataset, model, weights, DetectionOptions(**options), distributed.local("cpu")
    )


def test_a_checkpoint_is_fine_tuned_for_other_classes(shapes, whole_run):
    trained = checkpoint.load(whole_run.out / "best.pt").network
    more = first_model(replace(shapes, names=[*shapes.names, "star"]), None, whole_run.out / "best.pt")
    assert more.network.head == replace(trained.head, num_classes=4)
    assert torch.equal(more.network.blocks[2][0].weight, trained.blocks[2][0].weight)
    reordered = first_model(replace(shapes, names=shapes.names[::-1]), whole_run.out / "best.pt", None)
    assert reordered.names == shapes.names
    torch.testing.assert_close(reordered.network.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_named_network_takes_its_anchors_and_batch_norm_from_its_weights(shapes, tmp_path):
    network = models.build("yolov2-tiny", 3, batch_norm=False, anchors=[(5, 6), (7, 8)])
    checkpoint.save(tmp_path / "a.pt", checkpoint.Checkpoint("yolov2-tiny", network, shapes.names))
    again = first_model(shapes, "yolov2-tiny", tmp_path / "a.pt").network
    assert again.head == network.head
    torch.testing.assert_close(again.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_darknet_weights_are_fine_tuned_for_other_classes(shapes, data_dir, tmp_path):
    cfg, weights = (data_dir / f"darknet/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights"))
    network = first_model(shapes, cfg, weights).network
    assert network.head.num_classes == 3
    assert torch.equal(network.blocks[4][0].weight, models.load_darknet(cfg, weights).blocks[4][0].weight)
    train(shapes, None, tmp_path, weights=weights, size=64, batch_size=24)
    assert training.load_detector(tmp_path / "best.pt").names == shapes.names


def test_pretraining_learns_ends_at_twice_the_size_for_v2_and_starts_a_detector(
    shapes, tmp_path, monkeypatch
):
    pytest.importorskip("torchvision")
    from PIL import Image

    for colour in ("red", "blue"):
        (tmp_path / "images" / colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (40, 30), colour).save(tmp_path / "images" / colour / f"{colour}{number}.png")
    layers = tiny("v2").layers
    recipe = models.zoo.Recipe([*layers[:3], models.zoo.BACKBONE, *layers[3:]], HEADS["v2"], (64, 64))
    monkeypatch.setitem(models.NETWORKS, "mine", recipe)
    result = training.pretrain(
        tmp_path / "images", "mine", tmp_path / "run", epochs=10, batch_size=4, size=16, device="cpu"
    )
    assert [row["size"] for row in result.history] == [16] * 8 + [32] * 2
    assert result.score == 1
    classifier = checkpoint.load(result.out / "best.pt")
    assert classifier.names == ["blue", "red"]
    detector = first_model(shapes, None, result.out / "best.pt").network
    assert torch.equal(detector.blocks[2][0].weight, classifier.network.blocks[2][0].weight)
    with pytest.raises(ValueError, match="is a classifier"):
        training.load_detector(result.out / "best.pt")
    put_image(tmp_path / "images/red/bad.png").write_text("?")
    with pytest.raises(ValueError, match=r"bad\.png"):
        training.pretrain(tmp_path / "images", "mine", tmp_path / "other")


def test_a_checkpoint_of_format_version_1_opens_and_resumes(tmp_path):
    """The file stays as it is: a change of format must go on reading it."""
    assert torch.load(STORED, weights_only=True)["format_version"] == 1
    detector = training.load_detector(STORED, device="cpu")
    assert (detector.names, detector.head) == (["cat", "dog", "猫 ü"], HEADS["v3"])
    (level,) = detector.network(torch.linspace(0, 1, 3 * 48 * 48).view(1, 3, 48, 48))
    assert level[0, :4, 2, 3].tolist() == pytest.approx([-0.013539, -0.000067, 0.007161, -0.000847], abs=1e-6)
    shutil.copy(STORED, tmp_path / "last.pt")
    history = train(
        write(tmp_path / "data", "voc tree", {"train": scenes()}), out=tmp_path, resume=True
    ).history
    assert [row["epoch"] for row in history] == [1, 2]
    assert history[0]["loss"] == pytest.approx(41.51321)


def test_files_that_are_no_checkpoint_are_named(tmp_path, whole_run):
    content = torch.load(whole_run.out / "best.pt", weights_only=True)
    for other, message in [
        (content | {"format_version": 3}, "upgrade yolo_fast"),
        (content | {"weights": {}}, "is damaged"),
        (content["weights"], "not a yolo_fast checkpoint"),
        (tiny(), "not a yolo_fast checkpoint"),
    ]:
        torch.save(other, tmp_path / "other.pt")
        with pytest.raises(ValueError, match=f"other.pt.*{message}"):
            training.load_detector(tmp_path / "other.pt")
