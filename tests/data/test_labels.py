"""Class names, and the forms of boxes that labelling tools write."""

import pytest
from data_files import BOX, ROW, coco, pairs, photo, text, yolo
from label_files import voc_text

from yolo_fast.data import DataError, load_dataset

pytestmark = pytest.mark.usefixtures("empty_folder")


def boxes(**options):
    return load_dataset(".", **options).split("all")[0].boxes.round(6).tolist()


@pytest.mark.parametrize(
    "row",
    [
        ROW + "0 .5 .5 .50 .5\n",
        "0 0.5 0.5 0.5 0.5 7",
        "0 .25 .25 .75 .25 .75 .75 .25 .75 12",
        "0 .25 .25 .75 .25 .5 .75 12",
        "0 0.5 0.5 0.5 0.5 .3 .3 2 .4 .4 0",
        "0 0.5 0.5 0.5 0.5 .3 .3 1",
    ],
    ids=["twice", "track", "polygon's track", "triangle's track", "two keypoints", "one keypoint"],
)
def test_a_yolo_line_gives_one_box(row):
    yolo(row=row)
    assert boxes() == [BOX]


def test_darknets_labels_in_a_voc_tree_may_lack_the_difficult_boxes():
    pairs("JPEGImages/{}.jpg", "labels/{}.txt", [0])
    xml = voc_text([("nut", [1, 1, 9, 9]), ("nut", BOX)])
    text("Annotations/0.xml", xml.replace("</name>", "</name><difficult>1</difficult>", 1))
    assert boxes() == [[1, 1, 9, 9], BOX]


def test_a_repeated_box_is_one_object_in_every_format_but_two_classes_are_two():
    photo("a.jpg"), text("a.xml", voc_text([("nut", BOX), ("Nut", BOX), ("bolt", BOX)]))
    assert boxes() == [BOX, BOX]
    assert load_dataset(".").notes["repeated boxes, used once"] == ["a.jpg"]


@pytest.mark.parametrize(
    "shape",
    [
        "<polygon><x1>16</x1><y1>12</y1><x2>48</x2><y2>20</y2><x3>40</x3><y3>36</y3></polygon>",
        "<polygon><username/><pt><x>16</x><y>36</y></pt><pt><x>48</x><y>12</y></pt></polygon>",
        "<bndbox><xmin>20</xmin><ymin>8</ymin><xmax>44</xmax><ymax>40</ymax></bndbox>"
        "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>",
    ],
    ids=["polygon", "points", "rotation"],
)
def test_a_voc_shape_gives_its_bounds(shape):
    photo("a.jpg"), text("a.xml", f"<annotation><object><name>nut</name>{shape}</object></annotation>")
    assert boxes() == [BOX]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [20, 8, 24, 32], "attributes": {"rotation": 90.0}},
        {"bbox": [], "segmentation": [[16, 12, 20, 12, 18, 14], [40, 30, 48, 36, 41, 35]]},
        {"attributes": {"rotation": 0.0, "track_id": 3}},
    ],
    ids=["rotation", "polygons", "track"],
)
def test_a_coco_shape_gives_its_bounds(fields):
    coco("a.json", pairs("{}.jpg"), **fields)
    assert boxes() == [BOX]


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_fractions_where_pixels_belong_are_a_doubt(kind):
    images = pairs("{}.jpg", None, [0])
    if kind == "coco":
        coco("a.json", images, bbox=[0.25, 0.25, 0.5, 0.5])
    else:
        text("0.xml", voc_text([("nut", [0.25, 0.25, 0.75, 0.75])]))
    with pytest.raises(DataError, match="fractions, not pixels: pass --fractions"):
        boxes()
    assert boxes(fractions=True) == [BOX]


@pytest.mark.parametrize("root", ["parts", "nut"])
def test_roboflows_root_category_is_no_class(root):
    categories = [{"id": 0, "name": root, "supercategory": "none"}]
    categories += [
        {"id": i, "name": name, "supercategory": root} for i, name in enumerate(["nut", "rare"], 1)
    ]
    coco("a.json", pairs("{}.jpg"), categories=categories)
    assert load_dataset(".").names == ["nut", "rare"]


@pytest.mark.parametrize("file", ["labels/labels.txt", "classes.txt", "obj.names", "_darknet.labels"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n", "\r"])
def test_names_come_from_their_file(file, end):
    yolo(), text(file, f"nut{end}bolt{end}{end}")
    assert (load_dataset(".").names, load_dataset(".").notes) == (["nut", "bolt"], {})


@pytest.mark.parametrize(
    ("names", "line"), [("cat\n\ndog\nbird\n", 2), ("\ncat\ndog\n", 1), ("a\nb\n \nc", 3)]
)
def test_a_blank_line_before_a_name_is_a_doubt(names, line):
    yolo(), text("classes.txt", names)
    with pytest.raises(DataError, match=f"classes.txt, line {line}: blank"):
        load_dataset(".")


@pytest.mark.parametrize(
    ("file", "content"), [("data.yaml", "names: [crane, dog, crane]"), ("classes.txt", "crane\ndog\ncrane")]
)
def test_classes_of_one_name_stay_apart(file, content):
    yolo(row="2 .5 .5 .5 .5"), text(file, content)
    dataset = load_dataset(".")
    assert (dataset.names, dataset.split("all")[0].labels.tolist()) == (["crane", "dog", "crane (2)"], [2])


@pytest.mark.parametrize(
    ("file", "content"),
    [("data.yaml", "nc: 3\nnames: [cat dog, bird]"), ("a.data", "classes=3\nnames=a.names")],
)
def test_fewer_names_than_classes_are_a_doubt(file, content):
    yolo(), text(file, content), text("a.names", "cat dog\nbird")
    with pytest.raises(DataError, match="states 3 classes, but names 2"):
        load_dataset(".")


@pytest.mark.parametrize("code", ["\x1b[2J", "\x9b2J", "\r", "\u202e", "\udc9b"])
def test_names_of_files_and_classes_stay_text(code, run):
    yolo(), photo(f"images/{code}x.jpg"), text("classes.txt", "a\u202eb")
    assert load_dataset(".").summary().replace("\n", "").isprintable()
    text(f"images/{code}y.jpg", "?")
    status, out, errors = run("anchors", ".")
    assert status == 1
    assert "y.jpg" in errors
    assert (out + errors).replace("\n", "").isprintable()
