"""No command replaces a file that it did not write, or writes where another is writing."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from label_files import put, put_image
from PIL import Image

from yolo_fast import output_files
from yolo_fast.training import detection, run_folder

QUICK = ["--epochs", 1, "--size", 32, "--quiet"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(run, *command):
    before = contents(".")
    status, _, errors = run(*command)
    assert (status, contents(".")) == (1, before)
    assert "would be overwritten" in errors


def test_detect_replaces_its_own_files_and_takes_none_as_input(run, best):
    put_image(Path("photos/a.jpg"))
    put_image(Path("b.png"))
    for source in ("photos", "b.png", "photos"):
        assert run("detect", best, source, "--out", "photos/out")[0] == 0
    assert [record["image"] for record in json.loads(Path("photos/out/detections.json").read_text())] == [
        "photos/a.jpg"
    ]


def test_detect_keeps_photos_in_a_folder_that_it_has_used(run, best):
    for name in ("photos/b.jpg", "new/b.jpg", "new/c.jpg"):
        put_image(Path(name))
    assert run("detect", best, "new/c.jpg", "--out", "photos")[0] == 0
    assert_refused(run, "detect", best, "new/b.jpg", "--out", "photos")
    assert_refused(run, "detect", best, "photos/c.jpg", "--out", "photos")


@pytest.mark.parametrize("name", ["a.jpg", "detections.json"])
@pytest.mark.parametrize("case", ["there first", "changed", "a link"])
def test_detect_keeps_a_users_file_under_one_of_its_names(run, best, name, case):
    put_image(Path("a.jpg"))
    if case != "there first":
        run("detect", best, "a.jpg", "--out", "out")
    if case == "a link":
        os.symlink(Path("out", name).rename("moved").absolute(), Path("out", name))
    else:
        put(Path("out", name), "[]")
    assert_refused(run, "detect", best, "a.jpg", "--out", "out")


def test_a_picture_that_cannot_be_written_stops_no_other(run, best):
    put_image(Path("in/z.jpg"))
    Image.new("RGB", (70000, 2)).save("in/long.tif")  # too wide for a JPEG
    status, _, errors = run("detect", best, "in", "--out", "out")
    assert (status, Path("out/z.jpg").exists()) == (1, True)
    assert "long.tif: its picture cannot be written" in errors


def test_detect_can_be_repeated_after_a_full_disk(run, best, monkeypatch):
    def full(image, path, **_):
        Path(path).touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    put_image(Path("a.jpg"))
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", full)
        assert "No space left on device: 'out/a.jpg'" in run("detect", best, "a.jpg", "--out", "out")[2]
    assert run("detect", best, "a.jpg", "--out", "out")[0] == 0


@pytest.mark.parametrize("name", run_folder.FILES)
def test_a_run_keeps_a_users_file_even_with_overwrite(run, shapes, best, name):
    shutil.copytree(best.parent, "run")
    torch.save({"model": {}}, Path("run", name))
    assert_refused(run, "train", shapes.path, "--out", "run", "--overwrite", *QUICK)
    assert_refused(run, "demo", "--out", "run", "--overwrite")
    before = contents("run")
    assert (run("train", "--resume", "--out", "run")[0], contents("run")) == (1, before)


@pytest.mark.parametrize("plot", ["anchors.png", "a.svg", "a.pdf", "a.jpg"])
def test_anchors_replaces_only_a_plot_of_its_own(run, shapes, plot):
    pytest.importorskip("matplotlib")
    assert [run("anchors", shapes.path, "--plot", plot)[0] for _ in range(2)] == [0, 0]
    put(Path(plot), "mine")
    assert_refused(run, "anchors", shapes.path, "--plot", plot)


def test_a_run_locks_its_folder_from_before_it_loads_its_data(run, shapes, monkeypatch):
    def slow_load(*_, **__):
        others.append(run("train", shapes.path, "--out", "run", "--overwrite", *QUICK))
        return shapes

    others = []
    monkeypatch.setattr(detection, "as_dataset", slow_load)
    assert run("train", shapes.path, "--out", "run", *QUICK)[0] == 0
    assert [(status, "another run is writing into run" in errors) for status, _, errors in others] == [
        (1, True)
    ]
    with output_files.locked(Path("run"), "run"):
        assert "another run is writing" in run("train", "--resume", "--out", "run")[2]
    assert run("train", "--resume", "--out", "run")[0] == 0


def test_detect_locks_its_folder(run, best):
    with output_files.locked(Path("out"), "detect"):
        assert "another detect is writing" in run("detect", best, put_image(Path("a.jpg")), "--out", "out")[2]
