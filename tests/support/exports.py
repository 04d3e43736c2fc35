"""Data sets as the tools that export them lay them out. Each function writes one, and gives its splits."""

from pathlib import Path

from data_files import BOX, ROW, coco, listing, pairs, text, yolo
from label_files import voc_text

EXPORTS = {}


def each(write, *names):
    """``write`` for a training, a validation and perhaps a test split of these names."""
    return dict(zip(("train", "val", "test"), map(write, names or ("train", "val", "test")), strict=False))


def export(write):
    EXPORTS[write.__name__] = write


def numbered(name):
    """Numbers that the splits do not share."""
    start = {"tr": 0, "va": 3, "te": 6}[name[:2].lower()]
    return range(start, start + 3)


@export
def ultralytics():
    text("data.yaml", "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: nut\n")
    text("labels/train.cache", b"\x93NUMPY"), text("README.md", "x"), text("LICENSE.txt", "AGPL")
    return each(yolo, "train", "val")


@export
def ultralytics_coco():
    def split(name):
        images = listing(f"{name}2017.txt", yolo(f"{name}2017"), "./")
        return coco(f"annotations/instances_{name}2017.json", images)

    listing("test-dev2017.txt", ["images/test2017/9.jpg"], "./")
    text("coco.yaml", "train: train2017.txt\nval: val2017.txt\ntest: test-dev2017.txt\nnames: [nut]\n")
    return each(split, "train", "val")


@export
def ultralytics_without_its_yaml():
    return each(lambda name: listing(f"{name}2017.txt", yolo(f"{name}2017"), "./"), "train", "val")


@export
def ultralytics_autosplit():
    text("data.yaml", "train: autosplit_train.txt\nval: autosplit_val.txt\nnames: [nut]\n")
    return each(lambda name: listing(f"autosplit_{name}.txt", yolo("", numbered(name)), "./"), "train", "val")


@export
def yaml_from_another_machine():
    text("data.yaml", "train: /content/x/images/train\nval: D:\\x\\images\\val\\\nnc: 1\nnames: ['nut']\n")
    return each(yolo, "train", "val")


@export
def yaml_with_several_folders():
    text("data.yaml", "train: [images/a, images/b]\nval:\n- images/c\nnames: [nut]\n"), yolo("unused")
    return {"train": yolo("a") + yolo("b"), "val": yolo("c")}


@export
def yaml_with_only_names():
    text("data.yaml", "names: [nut]\n")
    return each(yolo)


@export
def visdrone():
    def split(name):
        pairs(
            f"VisDrone2019-DET-{name}/images/{{}}.jpg",
            f"VisDrone2019-DET-{name}/annotations/{{}}.txt",
            row="1,1,9,9,1,4,0,0",
        )
        return pairs(f"VisDrone2019-DET-{name}/images/{{}}.jpg", f"VisDrone2019-DET-{name}/labels/{{}}.txt")

    return each(split, "train", "val", "test-dev")


def roboflow(image, label):
    text("README.roboflow.txt", "Exported\n\n3 images"), text("README.dataset.txt", "# Nuts")
    stem = "{0}{{}}_jpg.rf.0a"
    return each(
        lambda name: pairs((image % stem).format(name), label and (label % stem).format(name)),
        "train",
        "valid",
        "test",
    )


@export
def roboflow_yolo():
    splits = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    text("data.yaml", splits + "\nnc: 1\nnames: ['nut']\n\nroboflow:\n  workspace: x\n  version: 1\n")
    return roboflow("{0}/images/%s.jpg", "{0}/labels/%s.txt")


@export
def roboflow_without_valid():
    text("data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [nut]\n")
    return {"all": pairs("train/images/{}.jpg", "train/labels/{}.txt")}


@export
def roboflow_unzipped_into_a_folder():
    text("x/data.yaml", "train: x-1/train/images\nval: x-1/valid/images\nnames: [nut]\n")
    return each(
        lambda name: pairs(f"x/{name}/images/{{}}.jpg", f"x/{name}/labels/{{}}.txt"), "train", "valid"
    )


@export
def roboflow_darknet():
    each(lambda name: text(f"{name}/_darknet.labels", "nut"), "train", "valid", "test")
    return roboflow("{0}/%s.jpg", "{0}/%s.txt")


@export
def roboflow_voc():
    return roboflow("{0}/%s.jpg", "{0}/%s.xml")


@export
def roboflow_coco():
    splits = roboflow("{0}/%s.jpg", None)
    return {
        split: coco(Path(images[0]).with_name("_annotations.coco.json"), images)
        for split, images in splits.items()
    }


@export
def cvat_yolo():
    (
        text("obj.names", "nut\n"),
        text("obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n"),
    )
    return {"all": listing("train.txt", pairs("obj_train_data/{}.PNG", "obj_train_data/{}.txt"), "data/")}


@export
def cvat_yolo_subsets():
    text("obj.names", "nut\n")
    text(
        "obj.data",
        "classes = 1\nTrain = data/Train.txt\nValidation = data/Validation.txt\nnames = data/obj.names\n",
    )
    return each(
        lambda name: listing(
            f"{name}.txt", pairs(f"obj_{name}_data/{{}}.png", f"obj_{name}_data/{{}}.txt"), "data/"
        ),
        "Train",
        "Validation",
    )


@export
def cvat_ultralytics():
    text("data.yaml", "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: nut\npath: .\n")
    return each(lambda name: listing(f"{name}.txt", yolo(name), "data/"), "Train", "Validation")


@export
def cvat_voc():
    for task in ("Main", "Action", "Layout", "Segmentation"):
        listing(f"ImageSets/{task}/default.txt", range(3))
    text("labelmap.txt", "# label:color_rgb:parts:actions\nnut:0,0,0::"), pairs("SegmentationClass/{}.png")
    return {"all": pairs("JPEGImages/{}.jpg", "Annotations/{}.xml")}


@export
def cvat_coco():
    return each(
        lambda name: coco(f"annotations/instances_{name}.json", pairs(f"images/{name}/{{}}.jpg")),
        "Train",
        "Validation",
        "Test",
    )


@export
def cvat_coco_without_subsets():
    return {"all": coco("annotations/instances_default.json", pairs("images/default/{}.jpg"))}


@export
def label_studio_yolo():
    text("classes.txt", "nut\n"), text("notes.json", '{"categories": [{"id": 0, "name": "nut"}], "info": {}}')
    return {"all": yolo()}


@export
def label_studio_coco():
    return {
        "all": coco("result.json", pairs("images/{}.jpg"), lambda image: f"../../media/upload/1/{image[7:]}")
    }


@export
def label_studio_voc():
    return {"all": pairs("images/{}.jpg", "Annotations/{}.xml")}


@export
def labelimg():
    text("classes.txt", "nut\n")
    return {"all": pairs("a photo {}.jpg", "a photo {}.txt")}


@export
def labelimg_in_both_formats():
    pairs("{}.jpg", "{}.txt")
    return {"all": pairs("{}.jpg", "{}.xml")}


@export
def labelme_converted():
    pairs("{}.jpg", "{}.json", row='{"shapes": []}'), text("labels.txt", "nut\n")
    return {"all": pairs("{}.jpg", "{}.txt")}


@export
def voc_with_captions():
    pairs("{}.jpg", "{}.txt", row="a nut on a table")
    return {"all": pairs("{}.jpg", "{}.xml")}


@export
def voc_by_filename():
    for number in range(3):
        text(f"annotations/label{number}.xml", voc_text([("nut", BOX)], f"<filename>{number}.jpg</filename>"))
    return {"all": pairs("images/{}.jpg")}


@export
def labels_in_a_subfolder():
    return each(lambda name: pairs(f"{name}/{{}}.jpg", f"{name}/labels/{{}}.txt"))


@export
def fiftyone_voc():
    return {"all": pairs("data/{}.jpg", "labels/{}.xml")}


@export
def fiftyone_coco():
    return each(
        lambda name: coco(f"{name}/labels.json", pairs(f"{name}/data/{{}}.jpg")), "train", "validation"
    )


@export
def fiftyone_yolov4():
    text("obj.names", "nut\n")
    return {"all": listing("images.txt", pairs("data/{}.jpg", "data/{}.txt"))}


@export
def fiftyone_yolov5():
    text("dataset.yaml", "names:\n  0: nut\npath: /old\ntrain: ./images/train/\nval: ./images/val/\n")
    return each(yolo, "train", "val")


@export
def voc_devkit():
    splits = {"train": [], "val": [], "test": []}
    for year, names in (("2007", ("train", "val", "test")), ("2012", ("train", "val"))):
        tree = f"VOCdevkit/VOC{year}"
        for name in names:
            splits[name] += pairs(
                f"{tree}/JPEGImages/{{}}.jpg", f"{tree}/Annotations/{{}}.xml", numbered(name)
            )
            listing(f"{tree}/ImageSets/Main/{name}.txt", numbered(name))
            text(f"{tree}/ImageSets/Main/train_{name}.txt", "0 -1\n3  1\n")
        listing(f"{tree}/ImageSets/Main/trainval.txt", range(6)), pairs(f"{tree}/SegmentationClass/{{}}.png")
        listing(f"{tree}/ImageSets/Segmentation/val.txt", [0])
    return splits


@export
def voc_trainval_and_val():
    listing("ImageSets/trainval.txt", range(6)), listing("ImageSets/val.txt", range(3, 6))
    return each(lambda name: pairs("JPEGImages/{}.jpg", "Annotations/{}.xml", numbered(name)), "train", "val")


@export
def paddle_voc():
    def split(name):
        listing(f"{name}.txt", [f"./images/{i}.png ./annotations/{i}.xml" for i in numbered(name)])
        return pairs("images/{}.png", "annotations/{}.xml", numbered(name))

    text("label_list.txt", "nut\n")
    return each(split, "train", "valid")


@export
def coco_2017():
    def split(name):
        coco(f"annotations/person_keypoints_{name}2017.json", ["0.jpg"], bbox=[1, 1, 5, 5])
        text(f"annotations/captions_{name}2017.json", '{"images": [], "annotations": []}')
        return coco(f"annotations/instances_{name}2017.json", pairs(f"{name}2017/{{}}.jpg"))

    pairs("test2017/{}.jpg")
    return each(split, "train", "val")


@export
def coco_split_from_one_file():
    splits = each(lambda name: coco(f"{name}.json", pairs("images/{}.jpg", None, numbered(name))))
    coco("all.json", splits["train"], bbox=[1, 1, 5, 5])
    return splits


@export
def coco_split_again():
    return each(
        lambda name: coco(f"annotations/nuts_{name}.json", pairs("train2017/{}.jpg", None, numbered(name))),
        "train",
        "val",
    )


@export
def coco_in_batches():
    return {
        "all": coco(
            "data/annotations.json",
            pairs("data/batch_1/{}.jpg") + pairs("data/batch_2/{}.jpg"),
            lambda image: image[5:],
        )
    }


@export
def coco_with_bare_names_in_subfolders():
    return {"all": coco("boxes.json", pairs("images/a/{}.jpg") + pairs("images/b/{}.jpg", None, range(3, 6)))}


@export
def coco_per_camera():
    return {
        "all": [
            image
            for name in ("cam1", "cam2")
            for image in coco(f"annotations/{name}.json", pairs(f"{name}/{{}}.jpg"))
        ]
    }


@export
def coco_from_windows():
    return each(
        lambda name: coco(
            f"{name}.json", pairs(f"{name}/{{}}.jpg"), lambda image: f"C:\\me\\photos\\{Path(image).name}"
        )
    )


@export
def darknet_from_the_folder_above():
    text("data/obj.names", "nut\n")
    text(
        "data/obj.data",
        "classes= 1\ntrain  = data/train.txt\nvalid  = data/test.txt\n#valid = x\nnames = data/obj.names\n",
    )
    return each(
        lambda name: listing(f"data/{name}.txt", pairs("data/obj/{}.jpg", "data/obj/{}.txt", numbered(name))),
        "train",
        "test",
    )


@export
def darknet_lists_named_after_the_project():
    text("nuts.names", "nut\n")
    text("nuts.data", "train = /old/nuts_train.txt\nvalid = /old/nuts_valid.txt\nnames = /old/nuts.names\n")
    return each(
        lambda name: listing(
            f"nuts_{name}.txt", pairs("set_01/{}.jpg", "set_01/{}.txt", numbered(name)), "/old/"
        ),
        "train",
        "valid",
    )


@export
def darknet_before_its_lists_are_made():
    (
        text("obj.names", "nut\n"),
        text(
            "obj.data", "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names\n"
        ),
    )
    return {"all": pairs("obj/{}.jpg", "obj/{}.txt")}


@export
def lists_of_clips_with_equal_names():
    return each(lambda name: listing(f"{name}.txt", yolo(f"clip{numbered(name)[0]}"), "data/"))


@export
def lists_in_a_folder():
    return each(lambda name: listing(f"splits/{name}2017.txt", yolo("", numbered(name))))


@export
def lists_of_stems():
    return each(lambda name: listing(f"{name}.txt", numbered(name)) and yolo("", numbered(name)))


@export
def only_a_validation_list():
    return {"train": yolo(), "val": listing("val.txt", yolo("", range(3, 6)))}


@export
def train_images_and_train_labels():
    return each(lambda name: pairs(f"{name}_images/{{}}.jpg", f"{name}_labels/{{}}.txt"))


@export
def folders_with_other_words():
    return each(lambda name: pairs(f"cars_{name}/{{}}.jpg", f"cars_{name}/{{}}.xml"))


@export
def folders_of_glued_words():
    return each(yolo, "TrainSet", "Validation Data", "testset")


@export
def kaggle_zips():
    return each(lambda name: pairs(f"{name}_zip/{name}/{{}}.jpg", f"{name}_zip/{name}/{{}}.xml"))


@export
def trainval_with_its_parts():
    return each(yolo, "trainval/train", "trainval/val", "test")


@export
def validation_beside_the_rest():
    return {"train": yolo(), "val": pairs("val/images/{}.jpg", "val/labels/{}.txt")}


@export
def class_folders_that_mention_a_split():
    return {"all": yolo("beaker") + yolo("test_tube") + yolo("train_station") + yolo("contest")}


@export
def masks_among_the_labels():
    pairs("labels/{}.png"), pairs("labels/{}_mask.png"), pairs("masks/{}.png")
    return {"all": yolo()}


@export
def yaml_beside_a_models_and_a_runs():
    text("nuts.yaml", "train: images/train\nval: images/val\nnames: [nut]\n")
    text("yolov5s.yaml", "nc: 1\ndepth_multiple: 0.33\n"), text("args.yaml", "classes: null\nname: x\n")
    return each(yolo, "train", "val")


@export
def an_old_export_in_a_subfolder():
    text("old/data.yaml", "train: images\nnames: [bolt]\n"), pairs("old/images/{}.jpg")
    return each(yolo, "train", "val")


@export
def own_boxes_on_cocos_validation_images():
    return {"all": coco("annotations/mine.json", pairs("val2017/{}.jpg"))}


@export
def a_label_file_left_over_from_test_jpg():
    text("labels/test.txt", ROW)
    return {"all": yolo()}


@export
def tensorflow_tables():
    def split(name):
        rows = [f"{number}.jpg,64,48,nut" for number in numbered(name)]
        listing(f"data/{name}_labels.csv", ["filename,width,height,class", *rows, *rows])
        return pairs("images/{}.jpg", "annotations/{}.xml", numbered(name))

    return each(split)
