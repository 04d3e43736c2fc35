"""Which image goes into which split, and the doubts that stop a command."""

import json
import os
import shutil
from pathlib import Path

import pytest
from data_files import BOX, coco, listing, pairs, photo, text, yolo
from doc_examples import run_examples

from yolo_fast.data import DataError, files, load_dataset

pytestmark = pytest.mark.usefixtures("empty_folder")


def splits(path=".", **options):
    dataset = load_dataset(path, **options)
    return {split: [os.path.relpath(s.path) for s in part] for split, part in dataset.splits.items()}


def everything(path=".", **options):
    return sorted(image for part in splits(path, **options).values() for image in part)


@pytest.mark.parametrize("name", ["eval", "holdout", "extra", "test_tube", "train_old"])
def test_a_folder_beside_named_splits_is_a_doubt_that_an_option_settles(name):
    train, val, third = yolo("train"), yolo("val"), yolo(name)
    with pytest.raises(DataError, match=f"images/{name} has images beside .* --test"):
        splits()
    assert splits(test=f"images/{name}") == {"train": train, "val": val, "test": third}
    assert splits(train=["images/train", f"images/{name}"]) == {"train": sorted(train + third), "val": val}
    assert splits(train="images/train") == {"train": train, "val": val}
    assert load_dataset(".", train="images/train").notes == {"images in no split, dropped": third}


@pytest.mark.parametrize(
    "names",
    [
        ("cars", "cars_test"),
        ("all", "holdout"),
        ("day", "val"),
        ("all", "held_out"),
        ("a", "Hold-Out"),
        ("a", "dev"),
        ("a", "val_test"),
        ("cars", "carsTest"),
        ("dev", "eval"),
        ("a", "test_holdout"),
        ("entrenamiento", "prueba"),
        ("datos_de_entrenamiento", "datos_de_validación"),
        ("entrai\u0302nement", "reste"),
        ("Trainingsdaten", "Testdaten"),
        ("treino", "teste"),
        ("обучение", "Проверка"),
        ("训练集", "测试集"),
        ("学習用", "テスト用"),
    ],
)
def test_a_held_out_folder_beside_another_is_not_trained_on(names):
    first, second = map(yolo, names)
    with pytest.raises(DataError, match=r"split is not known"):
        splits()
    assert splits(val=f"images/{names[1]}") == {"train": first, "val": second}


def test_folders_that_are_pooled_for_training_are_noted():
    images = yolo("day") + yolo("night")
    assert everything() == images
    assert list(load_dataset(".").notes.values()) == [["images/day", "images/night"]]
    assert not load_dataset(".", train="images").notes


@pytest.mark.parametrize("train", ["", "train: images\n", "train: images/a\n", "lernen: images/a\n"])
@pytest.mark.parametrize(
    "key",
    ["eval: images/b", "x_2: [images/b]", "rest: b.txt", "rest: b.json", "sets: {final: ../old/images/b}"],
)
def test_a_yaml_key_that_names_images_but_no_split_is_a_doubt(train, key):
    first, second = yolo("a"), yolo("b")
    text("data.yaml", f"{train}{key}\nnames: [nut]\n")
    if key.endswith((".txt", ".json")):
        listing("b.txt", second) if key.endswith(".txt") else text("b.json", json.dumps(second))
    with pytest.raises(DataError, match=r"(data.yaml: \w+ names|b.txt lists) images, .* --val"):
        splits()
    assert splits(val="b.txt" if key.endswith(".txt") else "images/b") == {"train": first, "val": second}
    assert everything(train="images") == first + second


def test_other_yaml_keys_that_hold_nothing_out_raise_no_doubt():
    train, val = yolo("train"), yolo("val")
    listing("mini.txt", val[:1]), text("best.pt", b"\xff\0\xff"), yolo("spare")
    keys = "root: .\nmini: mini.txt\nweights: best.pt\nlabels: labels\nspare: images/spare\ntask: detect\n"
    text("data.yaml", f"train: images/train\nval: images/val\nnames: [nut]\n{keys}")
    assert splits() == {"train": train, "val": val}


@pytest.mark.parametrize("ending", ["txt", "xml", "json"])
@pytest.mark.parametrize(
    "stems",
    [
        ("train_{}", "test_{}"),
        ("IMG{}", "Val{}"),
        ("{}-cars-train", "{}-cars-valid"),
        ("train_{}ab", "eval_{}f"),
        ("foto{}", "prueba{}"),
    ],
)
def test_file_names_that_hold_images_out_are_a_doubt(stems, ending):
    first, second = (
        pairs(f"a/{stem}.jpg", None if ending == "json" else f"a/{stem}.{ending}") for stem in stems
    )
    if ending == "json":
        coco("boxes.json", first + second)
    with pytest.raises(DataError, match=f"{second[0]} is named as a held-out image.* --val"):
        splits()
    assert splits(val=f"a/{stems[1].format('?')}.jpg") == {"train": first, "val": second}
    assert everything(train="a") == sorted(first + second)


@pytest.mark.parametrize(
    ("folder", "stems"),
    [
        ("a", ("train_{}", "car_{}")),
        ("a", ("test_tube_{}", "test_tube_1{}", "beaker_{}")),
        ("a", ("{}", "test")),
        ("a", ("ILSVRC2012_val_{}",)),
        ("train", ("train_{}", "test_{}")),
    ],
)
def test_file_names_that_hold_nothing_out_raise_no_doubt(folder, stems):
    images = {image for stem in stems for image in pairs(f"{folder}/{stem}.jpg", f"{folder}/{stem}.txt")}
    assert everything() == sorted(images)
    noted = [[f"train/test_{i}.jpg" for i in range(3)]] if folder == "train" else []
    assert list(load_dataset(".").notes.values()) == noted


def test_options_take_lists_and_replace_what_the_data_states():
    images = yolo("", range(6))
    text("data.yaml", "train: images\nval: gone\nnames: [nut]\n"), listing("../held.txt", images[4:])
    with pytest.raises(DataError, match=r"val is 'gone'.* give --val"):
        splits()
    assert splits(val="../held.txt") == {"train": images[:4], "val": images[4:]}
    with pytest.raises(DataError, match=r"absent: no such folder"):
        splits(val="absent")


def test_options_take_folders_elsewhere_and_coco_files():
    own, other = yolo(), pairs("../b/images/{}.jpg", "../b/labels/{}.txt")
    assert splits(val="../b/images") == {"train": own, "val": other}
    first, second = coco("a.json", own[:2]), coco("b.json", own[2:])
    assert splits(train="a.json", val="b.json", labels="coco") == {"train": first, "val": second}


@pytest.mark.parametrize(
    "name", ["holdout.txt", "fold1.txt", "lists/5k.txt", "train_old.txt", "old/train.txt"]
)
def test_a_list_that_would_go_unused_is_a_doubt(name):
    images = yolo("", range(6))
    listing("train.txt", images[:3]), listing("val.txt", images[3:]), listing(name, images[2:4])
    with pytest.raises(DataError, match=r"lists images, but would go unused.* --train"):
        splits()
    assert splits(train="train.txt", val="val.txt") == {"train": images[:3], "val": images[3:]}


def test_lists_beat_folder_names_and_folders_give_the_other_splits():
    train, val, test = yolo("train"), yolo("val"), yolo("test")
    listing("train.txt", train[1:] + val[1:]), listing("val.txt", train[:1] + val[:1])
    assert splits() == {"train": train[1:] + val[1:], "val": train[:1] + val[:1], "test": test}


def test_a_held_out_list_that_finds_nothing_does_not_leave_its_images_to_training():
    listing("test.txt", [image.replace("jpg", "png") for image in yolo()[:1]])
    with pytest.raises(DataError, match=r"listed images that do not exist, dropped: images/0.png"):
        splits()


def test_a_stated_split_without_any_image_is_refused():
    images = yolo("train")
    listing("val.txt", [image.replace("jpg", "png") for image in images]), os.mkdir("empty")
    with pytest.raises(DataError, match="empty: found none of the test split's images"):
        splits(test="empty")
    text("data.yaml", "train: images\nval: val.txt\nnames: [a]")
    with pytest.raises(DataError, match=r"val.txt: found none of the val split's images"):
        splits()


def test_a_list_and_coco_files_each_give_their_splits():
    images = pairs("images/{}.jpg", None, range(6))
    coco("train.json", images[:2]), coco("val.json", images[2:4]), coco("test.json", images[4:])
    assert splits() == {"train": images[:2], "val": images[2:4], "test": images[4:]}
    listing("test.txt", images[5:])
    assert splits() == {"train": images[:2], "val": images[2:4], "test": images[5:]}


def test_a_list_that_a_yaml_overlooks_is_a_doubt_if_its_images_would_be_trained_on():
    images = yolo()
    text("data.yaml", "train: images\nnames: [a]"), listing("val.txt", images[2:])
    with pytest.raises(DataError, match=r"val.txt holds out images .* --val"):
        splits()
    assert splits(val="val.txt") == {"train": images[:2], "val": images[2:]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("split.csv", "file,split\n0.jpg,train\n1.jpg,train\n2.jpg,test"),
        ("all.txt", "images/0.jpg train\nimages/1.jpg train\nimages/2.jpg valid"),
        ("splits.json", '{"train": ["0", "1"], "val": ["2"]}'),
        ("test.json", '["images/2.jpg"]'),
        ("ImageSets/Segmentation/val.txt", "2"),
        ("ImageSets/Main/nut_val.txt", "2 -1"),
    ],
)
def test_a_file_of_another_form_that_holds_images_out_is_a_doubt(name, content):
    images = yolo()
    text(name, content)
    with pytest.raises(DataError, match=f"{name} holds out images .* --train"):
        splits()
    assert everything(train="images") == images
    assert splits(test=images[2], val=images[1]) == {
        "train": images[:1],
        "val": images[1:2],
        "test": images[2:],
    }


def test_a_table_with_a_class_named_train_holds_nothing_out():
    images = yolo()
    text("boxes.csv", "0.jpg,train\n1.jpg,bus\n2.jpg,train"), text("loss.csv", "epoch,train,val\n1,.9,.8")
    assert everything() == images


@pytest.mark.parametrize(
    "names",
    [
        ("carsTrain", "carsTest"),
        ("trainA", "testA"),
        ("train_val", "test"),
        ("dev/train", "dev/test"),
        ("train", "holdout/test"),
    ],
)
def test_words_are_told_apart_as_people_write_them(names):
    _, test = map(yolo, names)
    assert splits()["test"] == test


@pytest.mark.parametrize("first", ["train.json", "boxes.json"])
def test_a_coco_file_of_an_unknown_split_is_a_doubt(first):
    train, val = coco(first, pairs("{}.jpg")), coco("eval.json", pairs("{}.jpg", None, [5]))
    with pytest.raises(DataError, match=r"the split of .*eval.json is not known"):
        splits()
    assert splits(val="eval.json") == {"train": train, "val": val}


def test_a_darknet_data_file_or_a_yaml_of_images_may_be_the_path():
    images = listing("data/train.txt", pairs("data/img/{}.jpg", "data/img/{}.txt"))
    text("data/obj.names", "nut\n"), text("data/obj.data", "train = data/train.txt\nnames = data/obj.names\n")
    assert (everything("data/obj.data"), load_dataset("data/obj.data").names) == (images, ["nut"])
    text("two.yaml", f"train: [{images[0]}, {images[1]}]\nnames: [nut]\n")
    assert everything("two.yaml") == images[:2]


def test_an_image_that_a_list_repeats_is_noted():
    images = yolo()
    listing("train.txt", images[:1] + images[1:2] * 3), listing("valid.txt", images[2:])
    assert load_dataset(".").notes == {"images that a list repeats, used once": images[1:2]}


@pytest.mark.parametrize("kind", ["coco", "list"])
@pytest.mark.parametrize("gone", ["cam1/images/1.jpg", "cam1"])
@pytest.mark.parametrize("namesake", ["cam2/images", "images", ".", "cam1/old"])
@pytest.mark.parametrize("prefix", ["", "/home/me/"])
def test_a_missing_image_is_not_replaced_by_a_namesake(kind, gone, namesake, prefix):
    label = "{}.txt" if kind == "list" else None
    listed = [
        i
        for folder in ("cam0", "cam1")
        for i in pairs(f"{folder}/images/{{}}.jpg", label and f"{folder}/images/{label}")
    ]
    others = pairs(f"{namesake}/{{}}.jpg", label and f"{namesake}/{label}")
    listing("train.txt", listed, prefix) if label else coco(
        "boxes.json", listed, lambda image: prefix + image
    )
    shutil.rmtree(gone) if gone == "cam1" else os.remove(gone)
    assert everything() == [image for image in listed if os.path.exists(image)]
    assert len(load_dataset(".").notes["listed images that do not exist, dropped"]) == (
        3 if gone == "cam1" else 1
    )
    assert not set(others) & set(everything())


def test_a_bare_name_is_looked_for_in_its_own_split_or_is_a_doubt():
    train, val = (coco(f"annotations/{name}.json", pairs(f"{name}/{{}}.jpg")) for name in ("train", "val"))
    os.remove(train.pop())
    assert splits() == {"train": train, "val": val}
    (
        shutil.rmtree("annotations"),
        os.rename("train", "cam1"),
        os.rename("val", "cam2"),
        coco("boxes.json", val),
    )
    with pytest.raises(DataError, match=r"0.jpg could be .*cam1.* or .*cam2"):
        splits()


def test_images_that_a_coco_file_does_not_list_are_noted():
    images = pairs("{}.jpg", None, range(5))
    coco("a.json", images[:3]), text("b.heic", "?")
    assert load_dataset(".").notes == {
        "images without labels, dropped": images[3:],
        "images that Pillow cannot open, dropped": ["b.heic"],
    }


@pytest.mark.parametrize("other", ["0 .1 .1 .1 .1\n", "10,10,20,20,1,4,0,0\n"], ids=["stale", "visdrone"])
@pytest.mark.parametrize("path", [".", "data.yaml"])
def test_labels_win_over_an_annotations_folder(other, path):
    (
        yolo(),
        pairs("images/{}.jpg", "annotations/{}.txt", row=other),
        text("data.yaml", "train: images\nnames: [a]"),
    )
    dataset = load_dataset(path)
    assert dataset.split("all")[0].boxes.tolist() == [BOX]
    assert dataset.notes == {
        "label files that were not read, dropped": [f"annotations/{i}.txt" for i in range(3)]
    }


@pytest.mark.parametrize(
    ("other", "choice"), [("images/{}.txt", "labels"), ("images/{}.xml", "yolo"), (None, "yolo")]
)
def test_two_label_files_that_differ_are_a_doubt(other, choice):
    images = yolo(row="0 0.25 0.25 0.5 0.5")
    pairs("images/{}.jpg", other) if other else coco("boxes.json", images)
    with pytest.raises(DataError, match=r"0.jpg is labelled differently .* --labels"):
        splits()
    assert load_dataset(".", labels=choice).split("all")[0].boxes.tolist() == [[0, 0, 32, 24]]


def test_a_label_file_serves_two_images_only_if_they_are_copies():
    from PIL import Image

    images = yolo()
    Image.open(images[0]).save("images/0.png")
    assert len(everything()) == 4
    photo("images/0.png")
    with pytest.raises(DataError, match=r"0.txt could label .*0.jpg or .*0.png"):
        splits()
    assert everything(skip_unreadable=True) == images[1:]


def test_a_bad_file_outside_the_splits_stops_nothing():
    images = yolo("a")
    yolo("b", row="?"), text("images/b/0.jpg", "?"), text("data.yaml", "train: images/a\nnames: [a]")
    assert everything() == images


@pytest.mark.parametrize("how", ["link", "yaml"])
def test_a_val_split_that_is_the_training_split_is_noted(how):
    yolo("train")
    if how == "link":
        os.symlink("train", "images/val"), os.symlink("train", "labels/val")
    else:
        text("data.yaml", "train: images/train\nval: images/train\nnames: [a]\n")
    assert "3 val images that are training images too" in load_dataset(".").summary()


def test_folders_that_link_to_each_other_or_upwards_are_not_walked_in_circles():
    text("../outside.md", ""), os.symlink("..", "up"), os.symlink("loop", "loop")
    for i in range(8):
        text(f"d{i}/note.md", "")
        for j in set(range(8)) - {i}:
            os.symlink(f"../d{j}", f"d{i}/l{j}")
    assert [file.name for file in files.walk(Path.cwd())] == ["note.md"] * 64 + ["loop"]


def test_the_manuals_example_runs():
    dataset = run_examples("data.md")["dataset"]
    assert [sample.path.parent.name for sample in dataset.split("val")] == ["test"] * 2
    assert dataset.notes == {"images in no split, dropped": ["val/0000.png", "val/0001.png"]}
