"""Keeps the libraries that tests and benchmarks compare with off the network."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from PIL import ImageFont


def set_up():
    """Call it before importing any of them. Child processes inherit the settings."""
    folder = Path(tempfile.mkdtemp(prefix="yolo-fast-peers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "Ultralytics").mkdir()
    # Ultralytics fetches this font even when it is told to stay offline. Any TrueType file stands in for it.
    (folder / "Ultralytics" / "Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder), ORT_DISABLE_TELEMETRY="1"
    )
