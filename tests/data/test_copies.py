"""The guard that knows images by their content: in splits, in checkpoints and on resuming."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import ROW, coco, pairs, photo, text, yolo
from label_files import scenes, write
from PIL import Image
from runs import tiny, train

from yolo_fast import training
from yolo_fast.data import Sample, copies, hashes, load_dataset

VERSION_1 = Path(__file__).parents[1] / "support/checkpoint_v1.pt"
CHANGES = {
    "renamed": lambda image, path: image.save(path, "PNG"),
    "recompressed": lambda image, path: image.save(path, quality=30),
    "halved": lambda image, path: image.reduce(2).save(path),
    "stretched": lambda image, path: image.resize((333, 333)).save(path),
}

pytestmark = pytest.mark.usefixtures("empty_folder")


def copy(source, target, change="renamed", row=ROW):
    text(Path(target).with_suffix(".txt"), row), CHANGES[change](Image.open(source), target)


def names(samples):
    return {sample.path.name for sample in samples}


def of_thumbnails(thumbnails, side=800):
    return [Sample(Path(), (side, side), np.zeros((0, 4)), *[None] * 3, row.tobytes()) for row in thumbnails]


def recognised(trained, samples):
    return hashes.recognised(hashes.merge(b"", trained), samples).tolist()


def scored(checkpoint, data, *split):
    report = training.evaluate(training.load_detector(checkpoint), data, *split, quiet=True)
    return report["images"], report["left_out"]


@pytest.mark.parametrize("change", CHANGES)
def test_copies_stay_on_one_side_of_a_made_split(change):
    for i, image in enumerate(pairs("{}.jpg", "{}.txt", range(20))):
        copy(image, f"{i}-copy.jpg", change)
    val = names(load_dataset(".").split("val"))
    assert (len(val), len({name.replace("-copy", "") for name in val})) == (8, 4)


def test_roboflows_augmented_copies_stay_on_one_side():
    for copy_ in "abc":
        pairs(f"train/p{{}}_jpg.rf.{copy_}.jpg", f"train/p{{}}_jpg.rf.{copy_}.txt", range(10))
    val = names(load_dataset(".").split("val"))
    assert (len(val), len({name.partition(".rf.")[0] for name in val})) == (6, 2)


@pytest.mark.parametrize("change", CHANGES)
def test_copies_of_real_photos_are_noted_across_given_splits(change, data_dir):
    photos = sorted((data_dir / "voc2012_100/JPEGImages").iterdir())[:12]
    for i, source in enumerate(photos):
        text(f"{'train' if i < 10 else 'val'}/{i}.jpg", source.read_bytes())
        text(f"{'train' if i < 10 else 'val'}/{i}.txt", ROW)
        copy(source, f"test/{i}.jpg", change, "0 .2 .2 .1 .1")
    assert {reason: len(cases) for reason, cases in load_dataset(".").notes.items()} == {
        "test images that are training images too, or copies of them": 10,
        "test images that are val images too, or copies of them": 2,
    }
    test = sorted(load_dataset(".").split("test"), key=lambda sample: int(sample.path.stem))
    assert recognised(load_dataset(".").split("train"), test) == [True] * 10 + [False] * 2


def test_blood_smears_are_no_copies_of_each_other(data_dir):
    samples = load_dataset(data_dir / "bccd").split("all")
    assert len(set(copies.Copies(samples).groups())) == 364
    assert not any(recognised(samples[::2], samples[1::2]))


@pytest.mark.parametrize(("side", "moves"), [(24, False), (10, True), (40, True)])
def test_a_fixed_cameras_frames_are_no_copies(side, moves):
    scene = Image.open(photo("../scene.png", (640, 480)))
    for i in range(20):
        frame, x = scene.copy(), 20 + 28 * i
        frame.paste("white", (x, 200, x + side, 200 + side)), frame.save(f"{i}.jpg")
        text(f"{i}.txt", f"0 {x / 640 if moves else 0.5} .42 .02 .02")
    samples = load_dataset(".").split("all")
    assert len(set(copies.Copies(samples).groups())) == 20
    assert recognised(samples[:15], samples) == [True] * 15 + [False] * 5
    if side > 10 and moves:  # otherwise a hash whose own image is absent takes the nearest frames for it
        assert not any(recognised(samples[:15], samples[15:]))


def test_copies_are_found_among_many_like_images():
    random = np.random.default_rng(0)
    values = np.full((5000, copies.VALUES), 100, np.uint8)
    values[2500:, :256] = 200  # two cameras
    for _ in range(6):
        values[np.arange(5000), random.integers(0, 256, 5000)] -= random.integers(10, 15, 5000, np.uint8)
    noisy = values[::10] + (random.random((500, copies.VALUES)) < 0.2).astype(np.uint8)
    groups = np.array(copies.Copies(of_thumbnails([*values, *noisy])).groups())
    assert len(set(groups[:5000])) == 5000
    assert (groups[:5000:10] == groups[5000:]).mean() > 0.98


@pytest.mark.parametrize("white", [256, 40], ids=["bright", "dark"])
def test_least_squares_rebuilds_no_picture_from_a_hash(white):
    """The fit learns from 4000 smooth pictures with their hashes. From the unwrapped sums it does well."""
    coarse = np.random.default_rng(0).integers(0, white, (5000, 6, 4), np.uint8)
    values = np.array([np.ravel(Image.fromarray(each).resize((16, 24))) for each in coarse])
    stored = hashes.image_hashes(of_thumbnails(values))

    def explained(features):
        features = np.column_stack([features, np.ones(5000)])
        rebuilt = features[4000:] @ np.linalg.lstsq(features[:4000], values[:4000], rcond=None)[0]
        return 1 - np.mean((rebuilt - values[4000:]) ** 2) / values[4000:].var(axis=0).mean()

    assert explained(values @ hashes._WEIGHTS.reshape(copies.VALUES, -1).astype(float)) > 0.9
    assert explained(np.hstack([stored, hashes._on_circles(stored)])) < 0.01


def test_a_stored_hash_keeps_its_meaning():
    stored = hashes.merge(b"", of_thumbnails([np.arange(copies.VALUES).astype(np.uint8)]))
    assert (len(stored), stored[:8].hex(), stored[-1]) == (48, "4326c2f8728b6db6", 100)


def test_a_slow_video_is_not_one_photo():
    scene = np.asarray(Image.open(photo("../scene.png", (320, 240)))) // 2
    for i in range(30):  # at dawn: each frame is as like the next as a copy would be
        folder = "train" if i < 15 else "val"
        text(f"{folder}/{i}.txt", ROW), Image.fromarray(scene + 3 * i).save(f"{folder}/{i}.png")
    ((_, copied),) = load_dataset(".").notes.items()
    assert copied == ["val/15.png"]


def test_nothing_but_copies_of_one_photo_are_split_with_a_note():
    copy(pairs("{}.jpg", "{}.txt", [0])[0], "1.jpg")
    assert "1 val images that are training images too" in load_dataset(".").summary()


def test_eval_leaves_out_what_a_checkpoint_and_its_ancestors_were_trained_on():
    images = pairs("a/{}.jpg", "a/{}.txt", range(20))
    pairs("b/{}.jpg", "b/{}.txt", range(5))
    first = train("a", tiny(), "first").out / "best.pt"
    second = train("b", None, "second", weights=first).out / "best.pt"
    for i, image in enumerate(images):
        copy(image, f"c/other{i}.jpg", list(CHANGES)[i % 4])
    assert torch.load(second, weights_only=True)["image_hashes"].numel() == 48 * (16 + 4)
    assert [scored(second, data) for data in "abc"] == [(4, 16), (1, 4), (4, 16)]
    assert (scored(first, "b"), scored(second, "c", "all")) == ((5, 0), (20, 0))
    for sample in load_dataset("a").split("val")[:2]:  # the draw now takes training images
        sample.path.unlink()
    assert scored(first, "a") == (2, 16)


def test_a_pretrained_backbones_images_are_remembered():
    pytest.importorskip("torchvision")
    images = pairs("classes/a/{}.jpg") + pairs("classes/b/{}.jpg", None, range(3, 5))
    backbone = training.pretrain("classes", "yolov1-small", "pre", epochs=1, size=32, quiet=True).out
    pairs("own/{}.jpg", "own/{}.txt")
    best = train("own", None, "run", weights=backbone / "best.pt", size=64).out / "best.pt"
    for i, image in enumerate(images):
        copy(image, f"other/{i}.jpg")
    assert scored(best, "other") == (1, 4)


def test_the_score_of_a_run_and_eval_leave_out_copies_in_a_given_split(run):
    images = pairs("d/train/{}.jpg", "d/train/{}.txt")
    pairs("d/val/{}.jpg", "d/val/{}.txt"), copy(images[0], "d/val/again.jpg", "halved")
    status, _, errors = run("train", "d", "--out", "run", "--epochs", 1, "--size", 64, "--quiet")
    assert status == 0
    assert "1 val images that are training images too, or copies of them: val/again.jpg" in errors
    assert "1 images are not scored" in errors
    _, out, errors = run("eval", "run/best.pt", "d", "--quiet")
    assert "1 images are not scored" in out
    assert "On 3 images (val)" in out
    assert "val/again.jpg" in errors
    assert "pass --split val" in run("eval", "run/best.pt", "d", "--val", "d/train")[2]
    assert "On 3 images" in run("eval", "run/best.pt", "d", "--val", "d/train", "--split", "val")[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda: Image.new("RGB", (64, 48)).save("d/a/0.jpg"),
        lambda: shutil.copy("d/a/0.jpg", "d/b/0.jpg"),
        lambda: text("d/a/0.txt", "0 .5 .5 .5 .4"),
        lambda: text("d/a/0.jpg", "?"),
        lambda: pairs("d/a/{}.jpg", "d/a/{}.txt", [9]),
    ],
    ids=["pixels", "validation", "box", "damaged", "added"],
)
def test_resume_keeps_the_options_for_reading_and_notices_changed_data(change):
    for folder in "abc":
        pairs(f"first/{folder}/{{}}.jpg", f"first/{folder}/{{}}.txt")
    train("first", tiny(), "run", val="first/b", test="c")
    os.rename("first", "d")
    assert train("d", out="run", resume=True).split == "test"
    change()
    with pytest.raises(ValueError, match="not the data"):
        train("d", out="run", resume=True)


def test_options_for_reading_are_not_ignored_with_a_dataset():
    yolo()
    with pytest.raises(ValueError, match="give val to load_dataset"):
        train(load_dataset("."), tiny(), "run", val="images")


def test_version_1s_marks_keep_its_training_images_out_of_eval():
    data = write(Path("data"), "yolo beside", {"train": scenes()})
    text("data/train/im0.txt", Path("data/train/im0.txt").read_text() * 2)
    child = train(pairs("b/{}.jpg", "b/{}.txt") and "b", None, "run", weights=VERSION_1).out / "best.pt"
    assert scored(VERSION_1, data) == (2, 8)
    detector = training.load_detector(child, names=["cat"])
    assert training.evaluate(detector, data, quiet=True)["images"] == 2


def test_a_run_of_version_1_resumes_on_the_data_as_it_read_them():
    """It kept the root category and repeated boxes, and validated on 4.jpg, which has a copy."""
    images = pairs("d/{}.jpg", None, range(5))
    shutil.copy(images[4], images[0])
    kinds = [(0, "cat", "none"), (1, "dog", "cat"), (2, "猫 ü", "cat")]
    coco("d/a.json", images, categories=[{"id": i, "name": n, "supercategory": s} for i, n, s in kinds])
    document = Path("d/a.json").read_text()
    again = '{"image_id": 1, "category_id": 1, "bbox": [16, 12, 32, 24]}, '
    text("d/a.json", document.replace('"annotations": [', '"annotations": [' + again))
    content = torch.load(VERSION_1, weights_only=True)
    content["training"]["fingerprint"] = "97432612e50533b8a819bfdea40f9efba1929530f4eaa26bde793c8b0348f75a"
    os.mkdir("run"), torch.save(content, "run/last.pt")
    for _ in range(2):
        assert len(train("d", out="run", resume=True).history) == 2
    os.remove(images[2])
    with pytest.raises(ValueError, match="not the data"):
        train("d", out="run", resume=True)
