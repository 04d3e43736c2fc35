"""Reading data sets: layouts, label files as people save them, and images."""

import json
import random
import re
import tracemalloc

import numpy as np
import pytest
from label_files import (
    LAYOUTS,
    NAMES,
    bndbox,
    coco_document,
    contents,
    put,
    put_image,
    scenes,
    voc_text,
    write,
    yolo_text,
)
from PIL import Image, ImageOps

from yolo_fast.data import DataError, files, load_dataset, read_image
from yolo_fast.data.batches import BatchSpec, Scenes

SCENES = scenes()
STEMS = list(SCENES)
SPLIT = {
    split: {stem: SCENES[stem] for stem in stems}
    for split, stems in {"train": STEMS[:5], "val": STEMS[5:8], "test": STEMS[8:]}.items()
}
CAT = [("cat", [16, 12, 48, 36])]


def load_one(folder, name, content):
    """A data set of one image with this label file."""
    if not (folder / "a.jpg").exists():
        put_image(folder / "a.jpg")
    put(folder / name, content)
    return load_dataset(folder)


def objects_of(dataset):
    return contents(dataset)["train"]["a"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(tmp_path, layout):
    dataset = load_dataset(write(tmp_path, layout, SPLIT))
    assert contents(dataset) == SPLIT
    assert (dataset.names, dataset.notes, dataset.made_validation) == (NAMES, {}, False)


def test_a_made_validation_split_is_the_same_in_every_format(tmp_path):
    layouts = ["voc beside", "yolo beside", "coco folders"]
    datasets = [load_dataset(write(tmp_path / name, name, {"train": SCENES})) for name in layouts]
    first = contents(datasets[0])
    assert sorted(first["val"]) == [
        "im4",
        "im5",
    ]  # a later release must not validate on what this one trained on
    assert first["train"] | first["val"] == SCENES
    assert all(contents(dataset) == first for dataset in datasets)
    assert "No validation split: 2 images" in datasets[0].summary()


def test_a_class_folder_named_train_is_no_split(tmp_path):
    write(tmp_path / "train", "voc beside", {"train": SPLIT["train"]})
    write(tmp_path / "val", "voc beside", {"train": SPLIT["val"]})
    assert contents(load_dataset(tmp_path)) == {"train": SPLIT["train"], "val": SPLIT["val"]}


def test_the_path_may_be_the_yaml_or_a_json(tmp_path):
    assert contents(load_dataset(write(tmp_path / "y", "yolo yaml", SPLIT) / "data.yaml")) == SPLIT
    root = write(tmp_path / "c", "coco tree", SPLIT)
    assert contents(load_dataset(root / "annotations/instances_val2017.json")) == {"val": SPLIT["val"]}


def test_yaml_with_lists_a_stale_path_and_keypoints(tmp_path):
    root = write(tmp_path, "yolo yaml", SPLIT)
    put(root / "train.txt", "".join(f"C:\\me\\images\\train\\{stem}.jpg\r\n" for stem in SPLIT["train"]))
    put(root / "labels/val/im5.txt", "0 0.5 0.5 0.5 0.5 0.1 0.1 0.9 0.9")
    settings = "path: /content/set\ntrain: train.txt\nval: [images/val]\ntest:\nkpt_shape: [2, 2]\n"
    put(root / "data.yaml", settings + "names:\n  1: no\n  0: cat\n  2: 007\n")
    dataset = load_dataset(root)
    assert dataset.names == ["cat", "no", "007"]
    assert {split: len(samples) for split, samples in dataset.splits.items()} == {"train": 5, "val": 3}
    assert contents(dataset)["val"]["im5"] == CAT


PART = f"<part><name>head</name>{bndbox([1, 2, 3, 4])}</part>"


@pytest.mark.parametrize(
    "text",
    [
        voc_text([("  cat\n", CAT[0][1])]),
        voc_text(CAT, "<size><width>0</width><height>0</height></size><filename>old.jpg</filename>"),
        voc_text(CAT).replace("<name>", PART + "<name>").replace("</object>", PART + "</object>"),
        voc_text(CAT).replace("bndbox", "BndBox").replace("<annotation>", '<annotation xmlns="urn:x">'),
        voc_text(CAT).replace("\n", "\r\n").encode("utf-8-sig"),
        voc_text(CAT).encode("utf-16"),
        ('<?xml version="1.0" encoding="GBK"?>' + voc_text(CAT, "<folder>图</folder>")).encode("gbk"),
    ],
    ids=["padded", "no size", "parts", "case", "bom", "utf-16", "gbk"],
)
def test_voc_variants_read_as_the_clean_file(tmp_path, text):
    assert objects_of(load_one(tmp_path, "a.xml", text)) == CAT


def test_voc_boxes_are_mended_or_dropped_and_counted(tmp_path):
    boxes = [[0, 12.5, 9, 20], [50, 1, 10, 9], [5, 5, 5, 9], [60, 40, 90, 48], [70, 1, 80, 9]]
    text = voc_text([("cat", box) for box in boxes] + [("Cat", [1, 1, 2, 2])])
    dataset = load_one(tmp_path, "a.xml", text.replace("</name>", "</name><difficult>1</difficult>", 1))
    kept = [[0, 12.5, 9, 20], [10, 1, 50, 9], [60, 40, 64, 48], [1, 1, 2, 2]]
    assert objects_of(dataset) == [("cat", box) for box in kept]
    assert dataset.split("train")[0].difficult.tolist() == [True, False, False, False]
    for reason in ("of zero size", "outside their", "with swapped corners", "that overhang", "named 'Cat'"):
        assert f"1 boxes {reason}" in dataset.summary()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 0.5 0.5 0.5 0.5\r\n",
        "\n\n0\t0.5  0.5\t0.5 0.5 \n\n",
        "0.0 .5 5e-1 0.5 0.5",
        "0 0.25 0.25 0.75 0.25 0.5 0.75",
        "0 0.5 0.5 0.5 0.5".encode("utf-16"),
    ],
    ids=["bom", "tabs", "numbers", "polygon", "utf-16"],
)
def test_yolo_variants_read_as_the_clean_file(tmp_path, text):
    assert objects_of(load_one(tmp_path, "a.txt", text)) == [("0", CAT[0][1])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 nan 0.5 0.5 0.5", "finite number"),
        ("0 0.5 0.5 0.5", "4 columns"),
        ("0 0.5 0.5 0.5 0.5 0.9", "saved prediction"),
        ("0 93 50 20 20", "not pixels"),
        ("-1 0.5 0.5 0.5 0.5", "expected a class"),
        ("0 0,5 0,5 0,5 0,5", "'0,5'"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    with pytest.raises(DataError, match=f"a.txt, line 2: .*{cause}"):
        load_one(tmp_path, "a.txt", f"0 0.5 0.5 0.5 0.5\n{line}")


def test_awkward_paths_many_boxes_and_backgrounds(tmp_path):
    root = tmp_path / "images/set"
    for name in ("b.png.png", "empty.png", "absent.png"):
        put_image(root / "images" / name)
    put(root / "labels/b.png.txt", "".join(f"0 0.5 0.5 0.5 {0.5 + i / 1000}\n" for i in range(400)))
    put(root / "labels/empty.txt", "")
    put(root / "labels/orphan.txt", "0 0.5 0.5 0.5 0.5")
    dataset = load_dataset(root)
    samples = dataset.split("all")
    assert [len(sample.boxes) for sample in samples] == [0, 400, 0]
    assert len(Scenes(samples, (32, 32), True)[BatchSpec([0, 1, 2], (32, 32))].targets) == 400
    assert "2 background images" in dataset.summary()
    assert "1 label files without an image, dropped: labels/orphan.txt" in dataset.summary()


def test_crowds_are_marked_and_not_trained_on(tmp_path):
    document = coco_document({"a": CAT * 2})
    document["annotations"][0]["iscrowd"] = 1
    samples = load_one(tmp_path, "boxes.json", json.dumps(document)).split("train")
    assert samples[0].crowd.tolist() == [True, False]
    assert Scenes(samples, (48, 64), True)[BatchSpec([0], (48, 64))].targets.tolist() == [
        [0, 0, 0.5, 0.5, 0.5, 0.5]
    ]


def test_all_unreadable_files_are_named_at_once(tmp_path):
    root = write(tmp_path, "yolo beside", SPLIT)
    Image.effect_noise((64, 48), 50).save(root / "train/im0.jpg")
    put(root / "train/im0.jpg", (root / "train/im0.jpg").read_bytes()[:-500])
    put(root / "val/im5.jpg", "not an image")
    put(root / "train/im1.txt", "3 0.5 0.5 0.5 0.5")
    with pytest.raises(DataError) as error:
        load_dataset(root)
    assert all(name in str(error.value) for name in ("im0.jpg", "im5.jpg", "im1.txt, line 1"))
    dataset = load_dataset(root, skip_unreadable=True)
    assert [len(samples) for samples in dataset.splits.values()] == [3, 2, 2]
    assert "3 unreadable images or labels" in dataset.summary()


def test_labels_for_another_image_size_are_refused(tmp_path):
    text = voc_text([("cat", [10, 10, 120, 90])], "<size><width>128</width><height>96</height></size>")
    with pytest.raises(DataError, match="labelled at 128 x 96, but it is 64 x 48"):
        load_one(tmp_path, "a.xml", text)


def test_a_path_without_data_says_what_was_expected(tmp_path):
    with pytest.raises(DataError, match="no such folder"):
        load_dataset(tmp_path / "absent")
    with pytest.raises(DataError, match="Pascal VOC XML, YOLO txt or COCO JSON"):
        load_dataset(put_image(tmp_path / "a.jpg").parent)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations_come_out_upright(tmp_path, orientation, suffix):
    upright = Image.new("RGB", (640, 320))
    upright.paste("white", (0, 0, 160, 160))
    exif = Image.Exif()
    exif[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    upright.info["exif"] = exif.tobytes()
    stored = ImageOps.exif_transpose(upright)
    exif[274] = orientation
    stored.save(tmp_path / f"a{suffix}", exif=exif)
    put(tmp_path / "a.txt", "0 0.125 0.25 0.25 0.5")
    assert np.abs(np.asarray(read_image(tmp_path / f"a{suffix}"), float) - np.asarray(upright)).mean() < 1
    samples = load_dataset(tmp_path).split("train")
    images, rows = Scenes(samples, (32, 64), True)[BatchSpec([0], (32, 64))]
    assert samples[0].size == (320, 640)
    assert rows.tolist() == [[0, 0, 0.125, 0.25, 0.25, 0.5]]
    assert images[0, :, :15, :15].min() > 200 > 50 > images[0, :, 17:].max()


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "I;16"])
def test_image_modes_become_rgb_over_the_full_range(tmp_path, mode):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = (
        Image.fromarray(ramp.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(ramp).convert(mode)
    )
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), np.stack([ramp] * 3, axis=2))


def test_real_data_sets(data_dir):
    bccd = load_dataset(data_dir / "bccd")
    assert [len(samples) for samples in bccd.splits.values()] == [205, 87, 72]
    assert sum(len(sample.boxes) for sample in bccd.split("all")) == 4886
    assert len(bccd.notes["boxes of zero size, dropped"]) == 2
    difficult = np.concatenate(
        [sample.difficult for sample in load_dataset(data_dir / "voc2012_100").split("all")]
    )
    assert (len(difficult), difficult.sum()) == (273, 38)


SEEDS = {
    "a.xml": voc_text(SCENES["im0"], "<size><width>64</width><height>48</height></size>").join(
        ['<?xml version="1.0" encoding="utf-8"?>', ""]
    ),
    "a.txt": yolo_text(SCENES["im0"]),
    "boxes.json": json.dumps(coco_document({"a": SCENES["im0"]})),
    "data.yaml": "path: .\ntrain: [.]\nnames:\n  0: cat\n  1: dog\n  2: bird\n",
}
JUNK = [
    "nan",
    "-1",
    "1e999",
    "9" * 5000,
    "null",
    "[]",
    "{}",
    '""',
    "true",
    "\0",
    "\\u0000",
    "\\ud800",
    "&a",
    "x" * 300,
]


def mutate(text, chance):
    """Replace a few words or bytes."""
    pieces = re.split(r'("[^"]*"|[\w.-]+)', text)
    for _ in range(chance.randint(1, 3)):
        pieces[chance.randrange(len(pieces))] = chance.choice(
            chance.choice([JUNK, pieces, [f'"{j}"' for j in JUNK]])
        )
    data = bytearray("".join(pieces).encode())
    if data and chance.random() < 0.2:
        data[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(data)


@pytest.mark.parametrize("name", SEEDS)
def test_damaged_label_files_load_soundly_or_name_the_cause(tmp_path, name):
    if name == "data.yaml":
        put(tmp_path / "a.txt", SEEDS["a.txt"])
    chance, loaded = random.Random(0), 0
    for _ in range(150):
        try:
            dataset = load_one(tmp_path, name, mutate(SEEDS[name], chance))
        except DataError as error:
            assert str(tmp_path) in str(error)  # noqa: PT017
            continue
        loaded += 1
        dataset.summary().encode()
        for sample in dataset.split("all"):
            assert ((sample.boxes >= 0) & (sample.boxes <= 64)).all()
            assert (sample.boxes[:, 2:] > sample.boxes[:, :2]).all()
            assert ((sample.labels >= 0) & (sample.labels < len(dataset.names))).all()
    assert 0 < loaded < 150


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "x"><!ENTITY c "&b;&b;">]><annotation>&c;</annotation>'),
        ("a.xml", "<annotation>" + "<object>" * 20_000 + "</object>" * 20_000 + "</annotation>"),
        ("a.txt", "4000000000 0.5 0.5 0.5 0.5"),
        ("boxes.json", "[" * 100_000),
        ("data.yaml", LAUGHS + "names: *a60\ntrain: *a60"),
        ("data.yaml", "names: {4000000000: cat}"),
        ("data.yaml", "names: " + "[" * 600),
    ],
    ids=["entities", "deep xml", "huge class", "deep json", "aliases", "huge key", "deep yaml"],
)
def test_small_files_cannot_take_much_memory(tmp_path, name, text):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=name):
            load_one(tmp_path, name, text)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()


def test_a_label_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "a.txt", "wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(DataError, match="limit of 64 MiB"):
        load_dataset(put_image(tmp_path / "a.jpg").parent)
