"""Every runtime, and every form of an image, gives the same detections."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import darknet_files
import numpy as np
import pytest
import torch
from label_files import put
from PIL import Image
from runs import HEADS, tiny
from videos import assert_same, pictures

from yolo_fast import models, torch_internals, training
from yolo_fast.data.fitting import InputTransform
from yolo_fast.geometry import as_tensors
from yolo_fast.inference import runtimes
from yolo_fast.inference.runtimes import RUNTIMES, Runtime

FEW = {"score_threshold": 0.01, "max_detections": 3}


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    if not runtimes._is_installed(request.param, *["onnx"] * (request.param != "torch")):
        pytest.skip("needs the deploy extra")
    return request.param


def make_network(name, folder):
    if name in HEADS:
        return tiny(name)
    if name == "timm":
        pytest.importorskip("timm")
        return models.build("yolov8-small", 3, image_size=(96, 64), backbone="ghostnet_050")
    if name in models.NETWORKS:
        return models.build(name, 3, image_size=(96, 64))
    text = {"grey": darknet_files.V3.replace("channels=3", "channels=1")}.get(name) or getattr(
        darknet_files, name
    )
    return models.load_darknet(put(folder / "m.cfg", text))


@pytest.mark.parametrize("name", [*HEADS, "V1", "V2", "V7", "grey", "yolov8-small", "timm"])
def test_a_runtime_gives_the_networks_own_output(runtime, name, tmp_path):
    torch.manual_seed(0)
    network = make_network(name, tmp_path).train()
    images = torch.randint(0, 256, (3, 3, *network.image_size), dtype=torch.uint8)
    with torch.no_grad():
        for _ in range(20):  # gives batch norm statistics to fold
            network(images / 255)
        expected, run = as_tensors(network.eval()(images / 255)), Runtime(network, runtime)
        torch.testing.assert_close(run(images), expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(run(images[1:2]), [x[1:2] for x in expected], rtol=1e-4, atol=1e-4)


def test_torch_does_without_its_private_convolution(monkeypatch):
    network, images = tiny("v3").eval(), torch.randint(0, 256, (1, 3, 48, 48), dtype=torch.uint8)
    packed = Runtime(network, "torch")(images)
    monkeypatch.setattr(torch_internals, "_find", lambda path: None)
    monkeypatch.delattr(torch_internals, "pack_conv")
    torch.testing.assert_close(Runtime(network, "torch")(images), packed)


def test_threads_share_a_detector_and_it_can_be_pickled(best, shapes, runtime):
    detector, images = training.load_detector(best, runtime=runtime), pictures(shapes, 40)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: detector(image, **FEW), images))
    for pair in zip(found, pickle.loads(pickle.dumps(detector))(images, **FEW), strict=True):
        assert_same(*pair)


def test_auto_takes_the_fastest_that_is_installed(best, monkeypatch):
    pytest.importorskip("onnx")
    for name in RUNTIMES:
        if runtimes._is_installed(name):
            assert training.load_detector(best, device="cpu").runtime.name == name
        if name != "torch":
            monkeypatch.setitem(sys.modules, name, None)
            with pytest.raises(ImportError, match=r"yolo_fast\[deploy\]"):
                training.load_detector(best, runtime=name)


def test_only_auto_falls_back_to_torch(best, shapes, runtime, monkeypatch):
    image = pictures(shapes, 1)[0]
    monkeypatch.setattr(runtimes, "to_onnx", lambda *_: b"no graph")
    if runtime != "torch":
        with pytest.raises(ValueError, match=f"{runtime} cannot run this network"):
            training.load_detector(best, runtime=runtime)(image)
        with pytest.warns(UserWarning, match="so torch does"):
            found = training.load_detector(best, device="cpu")(image, **FEW)
        assert_same(found, training.load_detector(best, runtime="torch")(image, **FEW))


def test_a_half_type_is_used_only_when_asked(best, shapes):
    image = pictures(shapes, 1)[0]
    half, full = (
        training.load_detector(best, runtime="torch", **options)(image, **FEW).scores[0]
        for options in ({"precision": "bfloat16"}, {})
    )
    assert half != full
    assert half == pytest.approx(full, abs=0.02)
    with pytest.raises(ValueError, match="float32 only"):
        training.load_detector(best, runtime="onnxruntime", precision="bfloat16")


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    if not runtimes._is_installed("openvino"):
        pytest.skip("needs OpenVINO")
    put(tmp_path / "openvino_telemetry/__init__.py", "raise SystemExit(7)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    ours = "from yolo_fast.inference.runtimes import import_runtime; import_runtime('openvino').Core()"
    programs = ["import openvino", ours]
    assert [subprocess.run([sys.executable, "-c", x], env=environment).returncode for x in programs] == [7, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="sends itself a signal")
def test_ctrl_c_still_works_after_runtimes_are_freed_in_the_order_of_their_making(runtime):
    program = f"""
import gc, signal, torch
from runs import tiny
from yolo_fast.inference.runtimes import Runtime

made = [Runtime(tiny().eval(), {runtime!r}) for _ in range(2)]
[each(torch.zeros(1, 3, 48, 48, dtype=torch.uint8)) for each in made]
while made:
    del made[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("caught"))
signal.raise_signal(signal.SIGINT)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"caught\n"


def test_every_form_of_an_image_gives_the_same(best, shapes, tmp_path):
    detector, array = training.load_detector(best), pictures(shapes, 1)[0]
    Image.fromarray(array).save(tmp_path / "a.png")
    before, fixed = array.copy(), np.asarray(Image.fromarray(array))
    forms = [
        *(
            tmp_path / "a.png",
            str(tmp_path / "a.png"),
            Image.fromarray(array),
            fixed,
            np.asfortranarray(array),
        ),
        array[..., ::-1].copy()[..., ::-1],  # as from OpenCV
        np.pad(array, [(3, 3), (3, 3), (0, 0)])[3:-3, 3:-3],
        np.dstack([array, np.full_like(array[..., 0], 255)]),
        torch.from_numpy(array).permute(2, 0, 1).contiguous(),
    ]
    expected = detector(array, **FEW)
    batches = [detector(forms * 2, **FEW), detector(np.stack([array] * 2), **FEW)]
    for found in [*(detector(form, **FEW) for form in forms), *batches[0], *batches[1]]:
        assert_same(found, expected)
    assert ([*map(len, batches)], detector([])) == ([18, 2], [])
    assert_same(detector(array[..., 0], **FEW), detector(array[..., [0, 0, 0]], **FEW))
    assert np.array_equal(array, before)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), r"uint8 \[H, W, 3\].*got float32"),
        (np.zeros((3, 8, 8), np.uint8), r"\[H, W, 3\].*\[3, 8, 8\]"),
        (torch.zeros(8, 8, 3, dtype=torch.uint8), r"\[3, H, W\]"),
        (torch.zeros(3, 8, 8), "got torch.float32"),
        (np.zeros((0, 8, 3), np.uint8), "empty"),
        (None, "got NoneType"),
    ],
)
def test_what_is_no_image_is_refused(best, image, message):
    with pytest.raises((ValueError, TypeError), match=message):
        training.load_detector(best)(image)


@pytest.mark.parametrize("letterbox", [True, False])
def test_arrays_are_resized_as_pillow_resizes(letterbox):
    rng = np.random.default_rng(0)
    for size in [(1, 1), (64, 96), (64, 50), (2, 900), *rng.integers(1, 500, (20, 2)).tolist()]:
        pixels, transform = (
            rng.integers(0, 256, (*size, 3), np.uint8),
            InputTransform(tuple(size), (64, 96), letterbox),
        )
        expected = np.asarray(transform.apply(Image.fromarray(pixels)), int)
        assert np.abs(transform.apply_to_pixels(pixels) - expected).max() <= 2
