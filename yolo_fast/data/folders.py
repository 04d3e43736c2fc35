"""Images in a folder a class, to pretrain a backbone on."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from yolo_fast.data import files as disk
from yolo_fast.data.batches import Batch, BatchSpec, Source
from yolo_fast.data.dataset import DataError, clean_name
from yolo_fast.data.fitting import stack
from yolo_fast.data.images import read_picture
from yolo_fast.data.load import draw_validation, refuse_unreadable
from yolo_fast.extras import require


class Example(NamedTuple):
    path: Path
    label: int


class ImageFolders(NamedTuple):
    path: Path
    names: list[str]
    train: list[Example]
    val: list[Example]
    notes: list[str]

    def fingerprint(self) -> str:
        """A hash of the classes and files. Moving the folder does not change it."""
        files = [[(example.path.name, example.label) for example in part] for part in (self.train, self.val)]
        return hashlib.sha256(ascii((self.names, files)).encode()).hexdigest()

    def summary(self) -> str:
        counts = (
            f"{len(self.names)} classes, {len(self.train)} training and {len(self.val)} validation images"
        )
        return "\n".join([f"{self.path}: {counts}", *self.notes])


def load_folders(path: str | Path, *, skip_unreadable: bool = False) -> ImageFolders:
    """Read ``path/CLASS/*.jpg``, or ``path/train/CLASS`` and ``path/val/CLASS``, and check each image."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise DataError(f"{path}: no such folder")
    found: dict[str | None, list[tuple[Path, str]]] = {}
    for image in disk.images_among(disk.walk(path)):
        folders = image.relative_to(path).parts[:-1]
        split = disk.split_named(folders[0]) if len(folders) > 1 else None
        if folders:
            found.setdefault(split, []).append((image, clean_name(folders[split is not None])))
    listed = [found.get("train") or found.get(None, []), found.get("val", [])]
    images = [image for part in listed for image, _ in part]
    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(_problem, images), "Checking", len(images), leave=False, disable=None)
        problems = {image: problem for image, problem in zip(images, results, strict=True) if problem}
    if not skip_unreadable:
        refuse_unreadable(path, list(problems.values()))
    names = sorted({name for part in listed for image, name in part if image not in problems})
    if len(names) < 2:
        raise DataError(f"{path}: expected a folder of images for each of two or more classes")
    labels = {name: label for label, name in enumerate(names)}
    train, val = ([Example(p, labels[name]) for p, name in part if p not in problems] for part in listed)
    notes = [f"Dropped {problem}" for problem in problems.values()]
    if not val:
        chosen = draw_validation([example.path for example in train], least=1)
        train, val = ([e for e in train if (e.path in chosen) == side] for side in (False, True))
        notes.append(f"No validation split: {len(val)} images were set aside, by a fixed seed.")
    return ImageFolders(path, names, train, val, notes)


def _problem(image: Path) -> str | None:
    try:
        read_picture(image, long_side=1)
    except DataError as error:
        return str(error)
    return None


class Crops(Source):
    """Random crops, flips and colours for training; the central crop otherwise."""

    def __init__(self, examples: Sequence[Example]) -> None:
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
        return Batch(stack(images), torch.tensor([example.label for example in examples]))
