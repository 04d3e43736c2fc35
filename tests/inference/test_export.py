"""A detector as an ONNX file, and the manual's way of running one."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from doc_examples import run_examples
from label_files import put
from runs import tiny
from videos import assert_same, pictures, write_video

from yolo_fast import ops, training
from yolo_fast.inference import ImageDetections
from yolo_fast.inference.runtimes import import_runtime

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
PAGE = Path(__file__).parents[2] / "docs/inference.md"


@pytest.mark.parametrize(("letterbox", "beta"), [(True, None), (False, 0.6)])
def test_the_file_gives_detects_boxes_on_a_video_without_this_package(run, best, shapes, letterbox, beta):
    content = torch.load(best, weights_only=True)
    content["network"] |= {"letterbox": letterbox, "diou_beta": beta}
    torch.save(content, "best.pt")
    write_video(Path("clip.mp4"), pictures(shapes, 5, (112, 74)), rotation=90 * letterbox)
    options = ["--score-threshold", 0.02, "--max-detections", 4]
    assert run("export", "best.pt", "--out", "m.onnx", *options)[::2] == (0, "")
    assert ("Loop" in {node.op_type for node in onnx.load("m.onnx").graph.node}) == (beta is not None)
    assert run("detect", "best.pt", "clip.mp4", "--out", "out", *options)[0] == 0

    recipe = re.search(r"## Running it without.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    program = (
        f"import sys; sys.modules.update(torch=None, yolo_fast=None, onnx=None)\n{recipe}"
        "print(json.dumps([meta['names'], [[part.tolist() for part in each] for each in found]]))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    names, frames = json.loads(done.stdout)
    assert (names, "initializer" in done.stderr) == (shapes.names, False)
    for found, record in zip(frames, json.loads(Path("out/detections.json").read_text()), strict=True):
        expected = [
            np.array([each[key] for each in record["detections"]]) for key in ("box", "score", "label")
        ]
        assert_same(ImageDetections(*map(np.array, found)), ImageDetections(*expected), atol=0.05)


@pytest.mark.parametrize("head", ["v1", "v5"])
def test_the_file_takes_any_batch_size_and_names_no_source_file(tmp_path, head):
    network, options = tiny(head).train(), {"score_threshold": -1.0, "max_detections": 5, "classes": [0, 2]}
    for _ in range(30):  # or every cell would score alike
        network(torch.rand(4, 3, 48, 48))
    path = training.Detector(network, ["a", "b", "猫"]).export(tmp_path / "new/m.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    assert b".py" not in path.read_bytes()
    session = import_runtime("onnxruntime").InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == ["a", "b", "猫"]
    for batch in (1, 3):
        images = torch.rand(batch, 3, 48, 48)
        expected = ops.detect(network.eval()(images), network.head, image_size=(48, 48), **options)
        names = ["boxes", "scores", "labels", "counts"]
        for name, output in zip(names, session.run(names, {"images": images.numpy()}), strict=True):
            torch.testing.assert_close(
                torch.from_numpy(output), getattr(expected, name), rtol=1e-4, atol=1e-3
            )


def test_export_replaces_no_other_file_and_names_a_bad_option(run, best):
    shutil.copy(best, "best.pt")
    for out in ("best.pt", put(Path("mine.onnx"), "mine"), "."):
        assert "would be overwritten" in run("export", "best.pt", "--out", out)[2]
    assert "iou_threshold must be" in run("export", "best.pt", "--out", "m.onnx", "--iou-threshold", 2)[2]
    assert (Path("best.pt").read_bytes(), Path("m.onnx").exists()) == (best.read_bytes(), False)


def test_the_manuals_example_runs_and_replaces_its_own_export(run, best, shapes):
    shutil.copy(best, "best.pt")
    write_video(Path("clip.mp4"), pictures(shapes, 2))
    onnx.save(onnx.ModelProto(producer_name="yolo-fast export"), "m.onnx")
    assert run_examples("inference.md", "From Python")["frame"].shape == (72, 96, 3)
    model = onnx.load("m.onnx")
    assert (model.producer_name, model.graph.input[0].name) == ("yolo-fast export", "images")
