"""Videos, cameras and folders, frame by frame."""

import errno
import json
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from label_files import put
from PIL import Image
from runs import fail_at
from videos import assert_same, pictures, read_video, write_video

from yolo_fast import training
from yolo_fast.data import DataError, load_dataset
from yolo_fast.inference import Detector, video

av = pytest.importorskip("av")
FEW = {"score_threshold": 0.01, "max_detections": 3}
FLAGS = ["--score-threshold", 0.01, "--max-detections", 3, "--runtime", "torch", "--out", "out"]


@pytest.fixture(scope="module")
def detector(best):
    return training.load_detector(best, runtime="torch")


@pytest.fixture
def clip(shapes, tmp_path):
    return write_video(tmp_path / "clip.mp4", pictures(shapes))


def records(name="detections.json"):
    return json.loads(Path("out", name).read_text())


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mpeg4"), ("b:c.MKV", "mpeg4"), ("d.avi", "mjpeg"), ("e.ts", "mpeg2video")]
)
def test_a_stream_gives_each_frame_with_its_detections(detector, shapes, tmp_path, name, codec, recwarn):
    path = write_video(tmp_path / name, pictures(shapes), codec)
    for (frame, found), expected in zip(detector.stream(path, **FEW), read_video(path), strict=True):
        assert np.array_equal(frame, expected)
        assert_same(found, detector(expected, **FEW))
    assert not recwarn


def test_a_phones_video_is_turned_upright(detector, shapes, tmp_path):
    upright = pictures(shapes, 1)[0]
    path = write_video(tmp_path / "a.mov", [np.rot90(upright)], "png", rotation=-90)
    assert np.array_equal(next(detector.stream(path))[0], upright)


def test_a_folder_streams_its_images_and_names_what_it_skips(detector, shapes, tmp_path):
    for number, image in enumerate(images := pictures(shapes, 3)):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    for name in ("1.jpg", "raw.cr3", "1.txt", "clip.mp4"):
        put(tmp_path / name, "?")
    with pytest.warns(
        UserWarning, match="skipped 2 files.*clip.mp4, raw.cr3|1.jpg: not a readable"
    ) as warned:
        assert np.array_equal([frame for frame, _ in detector.stream(tmp_path)], images)
    assert len(warned) == 2
    with pytest.raises(DataError, match=r"clip\.mp4: not a readable video"):
        next(detector.stream(tmp_path / "clip.mp4"))


def test_leaving_a_stream_ends_its_thread(detector, clip):
    before = threading.active_count()
    for _ in detector.stream(clip):
        assert threading.active_count() == before + 1
        break
    assert threading.active_count() == before


def test_detect_writes_the_video_and_every_format(run, best, detector, shapes):
    clip = write_video(Path("clip.mov"), pictures(shapes, size=(95, 71)), "png")
    status, out, _ = run("detect", best, clip, *FLAGS, "--format", "yolo", "--format", "coco")
    assert status == 0
    assert "objects in 10 frames of clip.mov, at " in out
    assert [(record["frame"], record["seconds"]) for record in records()] == [(i, i / 10) for i in range(10)]
    with av.open("out/clip.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(10) / 10)
    drawn, frames = read_video("out/clip.mp4"), list(detector.stream(clip, **FEW))
    assert drawn[3].shape == (72, 96, 3)
    assert 0.02 < (np.abs(drawn[3][:71, :95].astype(int) - frames[3][0]).max(2) > 60).mean() < 0.7

    for number, (frame, found) in enumerate(frames):  # the YOLO files are labels that training reads
        assert [each["box"] for each in records()[number]["detections"]] == found.boxes.round(2).tolist()
        Path("set/images").mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(f"set/images/clip_{number:06}.png")
    for name in ("labels", "classes.txt"):
        Path("out", name).rename(Path("set", name))
    data = load_dataset("set")
    assert data.names == shapes.names
    for sample in data.split("all"):
        found = frames[int(sample.path.stem[-6:])][1]
        assert np.sort(sample.boxes, 0) == pytest.approx(np.sort(found.boxes, 0), abs=0.01)

    first, found = records("coco.json")[0], frames[0][1]
    assert (first["image_id"], first["category_id"]) == ("clip_000000", found.labels[0] + 1)
    assert first["bbox"] == pytest.approx(
        [*found.boxes[0, :2], *found.boxes[0, 2:] - found.boxes[0, :2]], abs=0.02
    )


def test_a_coco_model_gives_cocos_own_ids(run, data_dir):
    image = np.load(data_dir / "darknet/yolo-fastest-1.1.opencv.npz")["image_rgb_u8"]
    Image.fromarray(image).save("000000000139.png")
    model = [data_dir / "darknet/yolo-fastest-1.1.cfg", "--names", data_dir / "darknet/coco.names"]
    run(
        "detect", *model, "000000000139.png", *FLAGS, "--max-detections", 300, "--format", "coco", "--no-draw"
    )
    ids = {
        a["name"]: b["category_id"]
        for a, b in zip(records()[0]["detections"], records("coco.json"), strict=True)
    }
    known = {
        "person": 1,
        "car": 3,
        "dog": 18,
        "backpack": 27,
        "handbag": 31,
        "bottle": 44,
        "cup": 47,
        "chair": 62,
        "diningtable": 67,
    }
    assert max(known.get(name, 0) for name in ids) > 12
    assert all(ids[name] == known[name] for name in ids.keys() & known.keys())
    assert (records("coco.json")[0]["image_id"], list(Path("out").glob("*.png"))) == (139, [])


@pytest.mark.parametrize("name", ["labels/clip_000007.txt", "clip.mp4", "coco.json", "classes.txt"])
def test_a_users_own_files_stop_a_video_before_it_starts(run, best, clip, name):
    put(Path("out", name), "mine")
    assert (
        "would be overwritten" in run("detect", best, clip, *FLAGS, "--format", "yolo", "--format", "coco")[2]
    )
    assert [path.read_text() for path in Path("out").rglob("*.*")] == ["mine"]


def test_a_broken_frame_stops_no_other(run, best, detector, shapes):
    clip = write_video(Path("clip.mov"), pictures(shapes), "png")
    parts = clip.read_bytes().split(b"\x89PNG")
    clip.write_bytes(b"\x89PNG".join(parts[:5]) + b"oops" + b"\x89PNG".join(parts[5:]))
    status, _, errors = run("detect", best, clip, *FLAGS)
    assert (status, len(read_video("out/clip.mp4"))) == (1, 9)
    assert "clip.mov: frame 4 is broken" in errors
    assert [("error" in record, record["frame"]) for record in records()] == [(i == 4, i) for i in range(10)]
    with pytest.warns(UserWarning, match="frame 4 is broken"):
        assert len(list(detector.stream(clip))) == 9


def test_a_video_that_is_cut_off_gives_what_it_has_and_says_so(run, best, shapes):
    clip = write_video(Path("clip.mp4").absolute(), pictures(shapes, 30), movflags="faststart")
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    assert run("detect", best, clip, put(Path("empty.mp4"), ""), *FLAGS)[0] == 1
    *_, cut, empty = records()
    assert "cut off" in cut["error"]
    assert "empty.mp4: not a readable video" in empty["error"]
    assert 10 < len(read_video("out/clip.mp4")) < 20


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.EIO, "I/O error"), 1)]
)
def test_an_interruption_loses_nothing_already_found(run, best, clip, monkeypatch, error, status):
    with monkeypatch.context() as patch:
        fail_at(patch, Detector, "_on_fitted", 7, error)
        assert run("detect", best, clip, *FLAGS, "--format", "coco")[0] == status
    assert (len(records()), len(read_video("out/clip.mp4"))) == (6, 6)
    assert records("coco.json")[-1]["image_id"] == "clip_000005"
    assert run("detect", best, clip, *FLAGS)[0] == 0


def test_memory_does_not_grow_with_the_video(detector, shapes, tmp_path):
    peaks = []
    for count in (10, 30, 300):
        clip = write_video(tmp_path / f"{count}.mp4", pictures(shapes, 10) * (count // 10))
        tracemalloc.start()
        training.detect_files(
            detector, clip, tmp_path / "out", draw=False, score_threshold=0, max_detections=20
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000  # its records alone would take 2 MB


@pytest.fixture
def camera(clip, monkeypatch):
    """A file stands in for every camera. Gives the devices that were opened."""
    usual, opened = av.open, []

    def open_device(name, *arguments, format=None, **options):
        if format in (None, "mp4"):
            return usual(name, *arguments, format=format, **options)
        opened.append((name, format))
        return usual(str(clip))

    monkeypatch.setattr(av, "open", open_device)
    monkeypatch.setattr(video.sys, "platform", "linux")
    return opened


def test_a_slow_reader_of_a_camera_gets_its_newest_frame(detector, camera, clip):
    before, frames = threading.active_count(), detector.stream(2)
    seen = [next(frames)[0]]
    while threading.active_count() > before:  # the camera runs on
        time.sleep(0.01)
    seen += [frame for frame, _ in frames]
    assert (camera, len(seen) <= 2) == ([("/dev/video2", "v4l2")], True)
    assert np.array_equal(seen[-1], read_video(clip)[-1])


def test_detect_takes_a_cameras_number(run, best, camera):
    assert run("detect", best, 0, *FLAGS)[0] == 0
    assert (records()[-1]["video"], records()[-1]["frame"]) == ("camera 0", 9)
    assert len(read_video("out/camera0.mp4")) == len(records())
