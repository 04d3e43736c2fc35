"""Models and inputs for the adapters' tests and benchmarks."""

import inspect
import json
from importlib import import_module
from types import SimpleNamespace
from xml.etree import ElementTree

import torch

from yolo_fast import YOLOv5
from yolo_fast.adapters.ultralytics.probes import painted
from yolo_fast.samples import make_rows

V5_HYP = {"box": 0.05, "obj": 1.0, "cls": 0.5, "cls_pw": 1.0, "obj_pw": 1.0, "anchor_t": 4.0, "fl_gamma": 0.0}


def ultralytics_batch(rows):
    return {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}


def ultralytics_model(classes=80, reg_max=16, strides=(8, 16, 32), device="cpu", **attributes):
    """All that Ultralytics' criteria read of a model."""
    model = torch.nn.Linear(1, 1, device=device)
    stride = torch.tensor(strides, dtype=torch.float32, device=device)
    model.model = [SimpleNamespace(nc=classes, reg_max=reg_max, stride=stride)]
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, epochs=3)
    model.init_criterion = lambda: import_module("ultralytics.utils.loss").v8DetectionLoss(model)
    vars(model).update(attributes)
    return model


def ultralytics_preds(model, images, size, seed=0):
    """Raw outputs whose boxes are a few cells wide, like those of a model in training."""
    head, generator, device = model.model[-1], torch.Generator().manual_seed(seed), model.weight.device
    feats = [
        torch.empty(images, 0, size[0] // s, size[1] // s, device=device) for s in head.stride.int().tolist()
    ]
    points = sum(level.shape[2:].numel() for level in feats)
    boxes = 3 * torch.rand(images, 4, head.reg_max, points, generator=generator)
    boxes = (boxes - 0.5 * torch.arange(head.reg_max)[:, None]).flatten(1, 2)
    scores = torch.randn(images, head.nc, points, generator=generator) - 4
    return {
        "boxes": boxes.to(device).requires_grad_(),
        "scores": scores.to(device).requires_grad_(),
        "feats": feats,
    }


def ultralytics_task(head, images, size, boxes, *, is_26=False, overlap=True, device="cpu", seed=0):
    """A model with the stock criterion for ``head``'s task, and its ``preds`` and ``batch``."""
    stock, generator = import_module("ultralytics.utils.loss"), torch.Generator().manual_seed(seed)
    model = ultralytics_model(head.num_classes, head.reg_max, head.strides, device)
    vars(model.args).update(pose=12.0, kobj=1.0, rle=1.0, angle=1.0, overlap_mask=overlap)
    preds, geometry = ultralytics_preds(model, images, size, seed), head.geometry(images, size)
    rows, extras = head.sample_targets(
        make_rows(images, boxes, head.num_classes, seed=seed), geometry, generator
    )
    batch = ultralytics_batch(rows) | extras

    def output(*shape):
        return (torch.randn(images, *shape, generator=generator) / 2).to(device).requires_grad_()

    if head.kind == "YOLOv8Seg":
        loss = stock.SegmentLoss26 if is_26 else stock.v8SegmentationLoss
        preds["mask_coefficient"] = output(head.num_prototypes, geometry.boxes)
        preds["proto"] = output(head.num_prototypes, size[0] // 4, size[1] // 4)
        if is_26:
            preds["proto"] = preds["proto"], output(head.num_classes, size[0] // 8, size[1] // 8)
        mask_map, batch["sem_masks"] = painted(extras["masks"], batch, images)
        batch["masks"] = mask_map if overlap else extras["masks"].float()
    elif head.kind == "YOLOv8Pose":
        loss = stock.PoseLoss26 if is_26 else stock.v8PoseLoss
        model.model[-1].kpt_shape = [head.num_keypoints, head.keypoint_dims]
        preds["kpts"] = output(head.num_keypoints * head.keypoint_dims, geometry.boxes)
        if is_26:
            torch.manual_seed(seed)
            model.model[-1].flow_model = import_module("ultralytics.nn.modules.block").RealNVP().to(device)
            preds["kpts_sigma"] = output(2 * head.num_keypoints, geometry.boxes)
    else:
        loss, preds["angle"] = stock.v8OBBLoss, output(1, geometry.boxes)
    model.init_criterion = lambda *limits: loss(model, *limits)
    return model, preds, {name: tensor.to(device) for name, tensor in batch.items()}


def outputs_of(preds):
    """The tensors of ``preds`` that take a gradient, in the order of our ``pred``."""
    values = [value for name, value in preds.items() if name != "feats"]
    return [tensor for value in values for tensor in (value if isinstance(value, tuple) else [value])]


def yolov5_model(head=YOLOv5(), **hyp):  # noqa: B008
    """All that YOLOv5's ``ComputeLoss`` reads of a model."""
    stride = torch.tensor(head.strides, dtype=torch.float32)
    anchors = torch.tensor(head.anchors)[torch.tensor(head.masks)] / stride[:, None, None]
    detect = SimpleNamespace(
        nl=len(anchors), na=anchors.shape[1], nc=head.num_classes, anchors=anchors, stride=stride
    )
    return SimpleNamespace(model=[detect], hyp=V5_HYP | hyp)


def crowded(images, points, classes, extras=0, seed=0):
    """``[N, 4 + C + E, A]`` with distinct scores, and whole corners that class offsets leave exact."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randint(100, 300, (images, 2, points), generator=generator)
    sizes = 2 * torch.randint(30, 80, (images, 2, points), generator=generator)
    count = images * classes * points
    scores = ((torch.randperm(count, generator=generator) + 0.5) / count).view(images, classes, points) ** 4
    return torch.cat([centres, sizes, scores, torch.randn(images, extras, points, generator=generator)], 1)


def write_data_yaml(folder, names, train="images/train", val="images/val", **settings):
    path = folder / "data.yaml"
    path.write_text(json.dumps({"path": str(folder), "train": train, "val": val, "names": names} | settings))
    return str(path)


def write_labels(image, rows):
    """The YOLO txt of an image under ``images/SPLIT``, from rows that start with the class."""
    path = image.parents[2] / "labels" / image.parent.name / f"{image.stem}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{int(label)} {' '.join(map(str, values))}\n" for label, *values in rows))


def bccd_for_ultralytics(bccd, folder, limit=None):
    """Write the first ``limit`` images of BCCD's train and val splits in the YOLO format."""
    names = ["Platelets", "RBC", "WBC"]
    for split in ("train", "val"):
        (folder / "images" / split).mkdir(parents=True)
        for stem in (bccd / "ImageSets" / "Main" / f"{split}.txt").read_text().split()[:limit]:
            image = folder / "images" / split / f"{stem}.jpg"
            image.write_bytes((bccd / "JPEGImages" / image.name).read_bytes())
            rows = []
            for item in ElementTree.parse(bccd / "Annotations" / f"{stem}.xml").iter("object"):
                x1, y1, x2, y2 = (
                    float(item.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")
                )
                box = (x1 + x2) / 1280, (y1 + y2) / 960, (x2 - x1) / 640, (y2 - y1) / 480
                rows.append((names.index(item.findtext("name")), *box))
            write_labels(image, rows)
    return write_data_yaml(folder, names)


def smooth_images(count, size):
    noise = torch.rand(count, 3, size // 8, size // 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(noise, size, mode="bilinear")


def calibrated(name, images):
    """An untrained ``YOLO`` whose outputs vary over ``images``. A fresh one's scores all tie."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(name)
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        head = model.model.model[-1]
        for boxes, scores in zip(head.cv2, head.cv3, strict=True):
            boxes[-1].bias.copy_(1 - torch.arange(head.reg_max).repeat(4))
            scores[-1].weight *= 4
            scores[-1].bias.fill_(-6)
        if model.task == "segment":  # masks that fill most of their boxes
            for coefficients in head.cv4:
                coefficients[-1].bias += 0.3
        model.model.train()(images)
    model.model.eval()
    return model


def without_ties(stock):
    """Ultralytics' top k fills up with points of metric 0, in ``torch.topk``'s order. We take none."""
    for branch in {getattr(stock, name, stock) for name in ("one2many", "one2one")}:

        def select_positive(metrics, select=branch.assigner.select_topk_candidates, **options):
            return select(metrics, **options) * (metrics > 0)

        branch.assigner.select_topk_candidates = select_positive
    return stock


def with_exact_cross_entropy(stock):
    """In float32, torch's cross-entropy of a logit of -10 is 1% off, and equal logits add those errors up."""

    def exact(logits, targets):
        return torch.nn.BCEWithLogitsLoss(reduction="none")(logits.double(), targets.double()).to(logits)

    for branch in {getattr(stock, name, stock) for name in ("one2many", "one2one")}:
        branch.bce = exact
    return stock


def also_ask_ultralytics(model):
    """A list that gets, for each batch that this ``YOLO`` trains on, its number of boxes, its loss, and
    Ultralytics' loss on the same predictions. Call it after ``accelerate``."""
    batches = []

    def start(trainer):
        net = getattr(trainer.model, "module", trainer.model)
        stock, usual = with_exact_cross_entropy(without_ties(net.init_criterion())), net.loss

        def loss(batch):
            preds = net(batch["img"])
            result = usual(batch, preds)
            with torch.no_grad():
                batches.append(
                    (len(batch["cls"]), result[0].sum().item(), stock(preds, batch)[0].sum().item())
                )
            return result

        net.loss = loss
        trainer.add_callback("on_train_epoch_end", lambda _: hasattr(stock, "update") and stock.update())

    model.add_callback("on_train_start", start)
    return batches


def plain_yolov5_nms(prediction, conf=0.25, iou=0.45, classes=None, agnostic=False, multi_label=False, nm=0):
    """YOLOv5's procedure in PyTorch, an image at a time, on torchvision's NMS."""
    from torchvision.ops import box_convert, nms

    found = []
    for x in prediction:
        x = x[x[:, 4] > conf]
        if not len(x):
            found.append(x.new_zeros(0, 6 + nm))
            continue
        scores, masks = (x[:, 5:] * x[:, 4:5]).split([x.shape[1] - 5 - nm, nm], 1)
        if multi_label:
            box, label = (scores > conf).nonzero(as_tuple=True)
        else:
            best, label = scores.max(1)
            box = (best > conf).nonzero()[:, 0]
            label = label[box]
        rows = torch.column_stack(
            [box_convert(x[box, :4], "cxcywh", "xyxy"), scores[box, label], label, masks[box]]
        )
        if classes is not None:
            rows = rows[torch.isin(label, torch.tensor(classes))]
        rows = rows[rows[:, 4].argsort(descending=True, stable=True)[:30000]]
        found.append(rows[nms(rows[:, :4] + rows[:, 5:6] * (0 if agnostic else 7680), rows[:, 4], iou)[:300]])
    return found


def torchvision_model(name, size, classes=4):
    """One of torchvision's detectors on a one-layer backbone, with scores that vary."""
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = [32] if name == "SSD" else 32
    sizes = {"min_size": size, "max_size": size}
    if name == "SSD":
        model = detection.ssd.SSD(
            backbone, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (size, size), classes
        )
    elif name == "FasterRCNN":
        anchors, pool = (
            AnchorGenerator([[16, 32]], [[1.0]]),
            detection.faster_rcnn.MultiScaleRoIAlign(["0"], 2, 2),
        )
        options = {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_score_thresh": 0.01}
        model = detection.FasterRCNN(backbone, classes, **options, **sizes)
    else:
        options = {"anchor_generator": AnchorGenerator([[24]], [[1.0]]), "score_thresh": 0.01}
        model = getattr(detection, name)(backbone, classes, **options, **sizes)
        for module in model.head.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)
    return model.eval().requires_grad_(False)


def signature(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
