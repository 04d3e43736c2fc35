"""Images in one folder per class, to pretrain a backbone on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from yolo_fast.data import files as disk
from yolo_fast.data.assemble import assemble
from yolo_fast.data.batches import Batch, BatchSpec, Source
from yolo_fast.data.dataset import DataError, Dataset, Sample, clean_name
from yolo_fast.data.fitting import stack
from yolo_fast.data.images import read_picture
from yolo_fast.data.labels import Labels
from yolo_fast.data.samples import decode_all
from yolo_fast.data.survey import Survey
from yolo_fast.extras import require


def load_folders(path: str | Path, *, skip_unreadable: bool = False, quiet: bool = False) -> Dataset:
    """Read ``path/CLASS/*.jpg``, or ``path/train/CLASS`` and ``path/val/CLASS``. A sample has one label."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise DataError(f"{path}: no such folder")
    survey, labels = Survey(path, disk.images_among(disk.walk(path))), Labels("classes")
    found: dict[str | None, dict[Path, str]] = {}
    for image in survey.images:
        if folders := survey.inside(image.parent):
            split = survey.split_of(path / folders[0]) if len(folders) > 1 else None
            found.setdefault(split, {})[image] = clean_name(folders[split is not None])
            labels.annotations[image] = []
    listed = {"train": found.get("train") or found.get(None, {}), "val": found.get("val", {})}
    classes = listed["train"] | listed["val"]
    samples = [sample for sample, _ in decode_all(list(classes), labels, quiet)]
    labels.names = sorted({classes[sample.path] for sample in samples})
    if len(labels.names) < 2 or not listed["train"]:
        raise DataError(f"{path}: expected a folder of images for each of two or more classes")
    numbers = {name: np.array([label]) for label, name in enumerate(labels.names)}
    parts = {
        split: [
            sample._replace(labels=numbers[part[sample.path]]) for sample in samples if sample.path in part
        ]
        for split, part in listed.items()
    }
    return assemble(path, survey, parts, labels, skip_unreadable, {})


class Crops(Source):
    """Random crops, flips and colours for training; the central crop otherwise."""

    def __init__(self, examples: Sequence[Sample]) -> None:
        require("torchvision.transforms.v2", "pretraining")
        self.examples = examples

    def __getitem__(self, spec: BatchSpec) -> Batch:
        from torchvision.transforms import v2

        if spec.seeds is None:
            steps = [v2.Resize(max(spec.size)), v2.CenterCrop(spec.size)]
        else:
            crop = v2.RandomResizedCrop(spec.size, scale=(0.3, 1.0))
            steps = [crop, v2.RandomHorizontalFlip(), v2.ColorJitter(brightness=0.3, saturation=0.3)]
        examples, transform, images = [self.examples[i] for i in spec.indices], v2.Compose(steps), []
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
            for position, example in enumerate(examples):
                if spec.seeds is not None:
                    torch.default_generator.manual_seed(hash(tuple(spec.seeds[position])))
                images.append(transform(read_picture(example.path, 3 * max(spec.size)).image))
        return Batch(stack(images), torch.tensor([example.labels[0] for example in examples]))
