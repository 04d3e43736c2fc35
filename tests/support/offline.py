"""Keeps the libraries that tests and benchmarks compare with off the network, and out of each other's way."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import ImageFont


def set_up():
    """Call it before importing any of them. Child processes inherit the settings."""
    folder = Path(tempfile.mkdtemp(prefix="yolo-fast-peers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "Ultralytics").mkdir()
    # Ultralytics fetches this font even when it is told to stay offline. Any TrueType file stands in for it.
    (folder / "Ultralytics" / "Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    sys.modules["openvino_telemetry"] = None  # OpenVINO would report its own import through it
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder), ORT_DISABLE_TELEMETRY="1"
    )


@pytest.fixture
def tame_ultralytics(monkeypatch, tmp_path):
    """A run changes the environment, the number of threads and torch's deterministic mode, and on a busy
    machine its NMS reaches a time limit and leaves the remaining images empty."""
    environment = dict(os.environ)
    monkeypatch.setattr(pytest.importorskip("ultralytics.utils.nms"), "time", SimpleNamespace(time=lambda: 0))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.chdir(tmp_path)
    yield
    torch.use_deterministic_algorithms(False)
    os.environ.clear()
    os.environ.update(environment)
