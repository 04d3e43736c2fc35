"""Short real runs of Ultralytics."""

import libraries
from PIL import Image

SIZE = 96
QUIET = {"imgsz": SIZE, "batch": 4, "device": "cpu", "workers": 0, "plots": False, "verbose": False}
TRAIN = QUIET | {"epochs": 2, "pretrained": False, "amp": False, "optimizer": "SGD", "nbs": 4}


def photos():
    """Four images whose pixels survive a PNG."""
    return (libraries.smooth_images(4, SIZE) * 255).round() / 255


def write_data(folder, images, labels, classes=80, **settings):
    (folder / "images" / "val").mkdir(parents=True)
    for i, (image, rows) in enumerate(zip(images, labels, strict=True)):
        path = folder / "images" / "val" / f"{i}.png"
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
        libraries.write_labels(path, rows.tolist())
    return libraries.write_data_yaml(folder, [str(i) for i in range(classes)], train="images/val", **settings)


def is_ours(model):
    loss = getattr(model, "criterion", None)
    branches = [getattr(loss, name, loss) for name in ("one2many", "one2one")]
    return all(hasattr(branch, "_checked_loss") and branch._checked_loss.covered for branch in branches)


def our_lines(caplog):
    return [line.removeprefix("yolo_fast: ") for line in caplog.messages if line.startswith("yolo_fast: ")]


def predictions(model, images, **options):
    found = model.predict(images, conf=0.01, max_det=20, **QUIET | options)
    parts = [getattr(image, name) for image in found for name in ("boxes", "obb", "masks", "keypoints")]
    return [part.data for part in parts if part is not None]
