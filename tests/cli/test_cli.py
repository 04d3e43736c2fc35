"""The commands, as a user runs them."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from doc_examples import run_examples
from label_files import put, put_image, scenes, write
from PIL import Image
from runs import same_weights

from yolo_fast import __version__, training
from yolo_fast.cli import main
from yolo_fast.data import load_dataset

EXTRAS = ["matplotlib", "torchvision", "faster_coco_eval", "av", "onnx", "onnxruntime", "openvino"]


def test_the_demo_runs_without_the_train_extra(tmp_path):
    block = f"import runpy, sys; sys.modules.update(dict.fromkeys({EXTRAS})); "
    command = [sys.executable, "-c", block + "runpy.run_module('yolo_fast', run_name='__main__')"]
    done = subprocess.run(
        [*command, "demo", "--minutes", "0.01"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"yolo_loss and backward .* [\d.]+x", done.stdout)
    assert 'pip install "yolo_fast[train]"' in done.stdout
    assert re.fullmatch(r"mAP50 [01]\.\d+", done.stdout.splitlines()[-1])
    assert Image.open(tmp_path / "runs/demo/samples.jpg").width > 400


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"yolo-fast {__version__}\n"


def test_a_killed_run_resumes_to_the_same_result(run, tmp_path):
    pytest.importorskip("matplotlib")
    data = write(tmp_path / "voc", "voc tree", {"train": scenes()})
    command = ["train", str(data), "--size", "64", "--epochs", "3", "--batch-size", "4", "--device", "cpu"]
    program = f"""if True:
        import os, signal, torch, yolo_fast.cli
        torch.set_num_threads({torch.get_num_threads()})
        calls = iter(range(100))  # one write to begin with, then best.pt, the CSV and last.pt an epoch
        os.fsync = lambda file: next(calls) == 5 and os.kill(os.getpid(), signal.SIGKILL)
        yolo_fast.cli.main({command})"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == -9
    status, resumed, _ = run("train", "--resume", "--device", "cpu")
    assert status == 0
    assert "after epoch 1" in resumed
    _, whole, _ = run(*command, "--out", "whole")
    assert "No validation split: 2 images" in whole
    assert re.search(r"\(val\):\nmAP50 [\d.]+\n$", whole)[0] in resumed
    assert same_weights("whole/last.pt", "runs/train/last.pt")
    assert sorted(os.listdir("runs/train")) == [
        "best.pt",
        "curves.png",
        "last.pt",
        "metrics.csv",
        "samples.jpg",
    ]


def test_eval_prints_a_table_or_json(run, shapes, best):
    pytest.importorskip("faster_coco_eval")
    status, out, errors = run("eval", best, shapes.path, "--json", "--split", "val")
    report = json.loads(out)
    assert (status, report["images"], list(report["classes"])) == (0, 7, shapes.names)
    assert 0 < report["map"] < report["map50"] < 1
    assert report["map50"] == pytest.approx(np.mean([row["map50"] for row in report["classes"].values()]))
    assert "triangle" in errors
    assert run("eval", best, shapes.path, "--split", "val")[1].endswith(f"mAP50 {report['map50']:.4f}\n")


def test_eval_names_a_threshold_that_gives_its_precision_and_recall(run, shapes, best):
    command = "eval", best, shapes.path, "--runtime", "torch"
    report = json.loads(run(*command, "--json")[1])
    threshold = re.search(r"--score-threshold (\S+),", run(*command)[1])[1]
    assert float(threshold) == report["best_threshold"]
    assert min(report["precision"], report["recall"], report["f1"]) > 0
    assert json.loads(run(*command, "--json", "--score-threshold", threshold)[1])["f1"] == report["f1"]
    nothing = json.loads(run(*command, "--json", "--score-threshold", 1)[1])
    assert (nothing["best_threshold"], nothing["recall"]) == (None, 0)


def test_eval_plots_its_curves_with_class_names_as_text(shapes, best, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    names, plot = ["$\\nothing$", "_private", "<b>"], tmp_path / "curves.svg"
    detector = training.load_detector(best, names=names, runtime="torch")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        for _ in range(2):  # it replaces its own plot
            report = training.evaluate(detector, replace(shapes, names=names), plot=plot)
    texts = list(ElementTree.parse(plot).getroot().itertext())
    assert set(names) <= set(texts)
    assert f"Best mean F1 {report['f1']:.3f}, above a score of {report['best_threshold']:g}" in texts


@pytest.mark.parametrize(
    ("plot", "message"), [("mine.png", "would be overwritten"), ("a.xyz", ".png"), ("no/a.png", "no folder")]
)
def test_eval_refuses_a_plot_that_it_cannot_write(run, shapes, best, plot, message):
    pytest.importorskip("matplotlib")
    Path("mine.png").write_text("mine")
    status, _, errors = run("eval", best, shapes.path, "--plot", plot)
    assert (status, Path("mine.png").read_text()) == (1, "mine")
    assert message in errors


def test_eval_without_the_extra_still_gives_voc_map(run, shapes, best, monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_coco_eval", None)
    _, out, errors = run("eval", best, shapes.path, "--json")
    assert (json.loads(out)["map"], json.loads(out)["split"]) == (None, "test")
    assert re.search(r'warning: COCO AP needs .*pip install "yolo_fast\[train\]"', errors)


def test_classes_are_matched_by_name(shapes, best):
    def scores(detector, dataset):
        return {
            name.lower(): row["map50"]
            for name, row in training.evaluate(detector, dataset, "val")["classes"].items()
        }

    detector = training.load_detector(best)
    expected = scores(detector, shapes)
    assert len(set(expected.values())) == 3
    turned = [sample._replace(labels=2 - sample.labels) for sample in shapes.split("val")]
    assert (
        scores(detector, replace(shapes, names=["Triangle", "SQUARE", "circle"], splits={"val": turned}))
        == expected
    )
    renamed = training.load_detector(best, names=["circle", "box", "cone"])
    assert scores(renamed, shapes)["square"] == 0 < expected["square"]
    with pytest.raises(ValueError, match="no class name is shared"):
        scores(training.load_detector(best, names=["a", "b", "c"]), shapes)


def test_data_without_splits_is_scored_whole_unless_it_was_trained_on(shapes, best, tmp_path):
    def scored(folder):
        for path in folder.iterdir():
            put(tmp_path / folder.name / path.name, path.read_bytes())
        put(tmp_path / folder.name / "classes.txt", "\n".join(shapes.names))
        report = training.evaluate(training.load_detector(best), load_dataset(tmp_path / folder.name))
        return report["split"], report["images"]

    assert scored(shapes.path / "test") == ("all", 5)
    with pytest.raises(ValueError, match=r"was trained on .* --split all"):
        scored(shapes.path / "train")


def test_detect_gives_boxes_in_each_images_own_upright_pixels(run, shapes, best, tmp_path):
    small = Image.open(shapes.split("test")[0].path).crop((0, 8, 48, 40))
    exif = Image.Exif()
    exif[274] = 6
    os.makedirs("in/a")
    small.save("in/x.png")
    large = small.resize((480, 320), Image.Resampling.NEAREST)
    large.transpose(Image.Transpose.ROTATE_90).save("in/a/x.png", exif=exif)
    put(tmp_path / "in/bad.jpg", "?")
    status, _, errors = run(
        "detect", best, "in", "--out", "out", "--score-threshold", 0.01, "--max-detections", 1
    )
    assert status == 1
    assert "in/bad.jpg: not a readable image" in errors
    turned, bad, plain = json.loads((tmp_path / "out/detections.json").read_text())
    assert (turned["width"], turned["height"], bad["detections"]) == (480, 320, [])
    assert turned["detections"][0]["box"] == pytest.approx(
        10 * np.array(plain["detections"][0]["box"]), abs=10
    )
    assert (turned["picture"], plain["picture"]) == ("x.png", "x-2.png")
    drawn = np.asarray(Image.open("out/x.png")) != np.asarray(large)
    assert 0 < drawn.mean() < 0.1
    by_call = training.load_detector(best)(Image.open("in/a/x.png"), score_threshold=0.01)
    assert by_call.boxes[0] == pytest.approx(turned["detections"][0]["box"], abs=0.01)


@pytest.mark.parametrize(("options", "map50"), [([], 0.751), (["--overlap", "iou"], 0.749)])
def test_a_darknet_model_scores_well_on_real_photos(run, data_dir, options, map50):
    """Letterboxed, it would score 0.654."""
    model = [data_dir / "darknet/yolo-fastest-voc.cfg", "--names", data_dir / "darknet/voc.names"]
    _, out, _ = run("eval", *model, data_dir / "voc2012_100", "--json", "--runtime", "torch", *options)
    assert json.loads(out)["map50"] == pytest.approx(map50, abs=0.001)


def test_anchors_reports_and_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    for split in ("train", "val"):
        put_image(tmp_path / f"data/{split}/a.jpg")
        put(
            tmp_path / f"data/{split}/a.txt",
            "0 0.5 0.5 0.5 0.5\n1 0.5 0.5 0.5 0.5\n0 0.2 0.2 0.25 0.25\n0 0.8 0.8 0.25 0.25",
        )
    _, out, _ = run("anchors", "data", "-k", 2)
    assert "(104.0, 78.0), (208.0, 156.0)\nMean best IoU 1.000\nBoxes that would collide 25.0%" in out
    assert Image.open("anchors.png").width > 400


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent", "no such folder"),
        ("train", "needs DATA"),
        ("train DATA --model yolov9", "neither a file nor one of the networks"),
        ("train DATA --size 100", "multiple of 32"),
        ("train DATA --epochs 1 --minutes 1", "not both"),
        ("train DATA --device gpu0", "cannot use the device"),
        ("train DATA --device 63", r"it means GPU 63 \(cuda:63\), and torch finds"),
        ("eval BEST DATA --device 0,1", "torchrun"),
        ("train DATA --device cpu --backend cuda", "needs tensors on a cuda device"),
        ("train DATA --weights absent.pt", "absent.pt"),
        ("pretrain DATA/train", "two or more classes"),
        ("eval yolov3-tiny DATA", "give --weights"),
        ("eval BEST DATA --size 50", "multiple of 8"),
        ("eval BEST DATA --names NAMES", "has 3 classes, but 2 names"),
        ("detect BEST absent.jpg --out out", "absent.jpg: no such file"),
        ("detect BEST DATA/val --out out --iou-threshold 2", "iou_threshold"),
        ("detect ONNX DATA/val --out out", "m.onnx is an exported model"),
        ("anchors DATA -k 0", "k must be"),
    ],
)
def test_bad_input_gets_a_message_and_writes_no_file(run, shapes, best, tmp_path, command, message):
    paths = {"DATA": shapes.path, "BEST": best, "NAMES": put(best.with_name("two.names"), "a\nb")}
    paths["ONNX"] = put(best.with_name("m.onnx"), "graph")
    words = [re.sub("|".join(paths), lambda word: str(paths[word[0]]), word) for word in command.split()]
    status, _, errors = run(*words)
    assert status == 1
    assert re.search(f"yolo-fast: error: .*{message}", errors)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("training.md")["run"].split == "test"
    assert len(json.loads((tmp_path / "found/detections.json").read_text())) == 8
