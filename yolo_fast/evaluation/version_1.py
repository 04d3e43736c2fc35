"""How checkpoints of format version 1 knew their data: by file names and boxes, without the pixels."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolo_fast.data import Dataset, Sample
from yolo_fast.data.splits import set_aside


class Version1Dataset(Dataset):
    """A data set as a run of that version read it: with repeated boxes, and with copies split apart."""

    def fingerprint(self) -> str:
        parts = {split: self.splits.get(split, []) for split in ("train", "val")}
        if self.format == "classes":
            files = [[(each.path.name, int(each.labels[0])) for each in part] for part in parts.values()]
            return hashlib.sha256(ascii((self.names, files)).encode()).hexdigest()
        digest = hashlib.sha256(ascii(self.names).encode())
        for split, part in parts.items():
            for sample in part:
                digest.update(ascii((split, sample.path.name)).encode())
                digest.update(sample.boxes.tobytes() + sample.labels.tobytes())
        return digest.hexdigest()


def as_it_was(dataset: Dataset) -> Version1Dataset:
    splits = {split: list(map(_as_written, part)) for split, part in dataset.splits.items()}
    if dataset.made_validation:
        samples = sorted(splits["train"] + splits["val"], key=lambda sample: sample.path)
        splits["train"], splits["val"] = set_aside(samples, range(len(samples)))
    return replace(Version1Dataset(**vars(dataset)), splits=splits, options=None)


def resumed(dataset: Dataset, names: list[str], fingerprint: str) -> Dataset:
    """The data set of a run with these classes and this fingerprint, unless the data has changed.

    That version kept Roboflow's root category, merged classes of one name, and overlooked labels.txt.
    """
    old = as_it_was(dataset)
    plain = [name if name in names else re.sub(r" \(\d+\)$", "", name) for name in dataset.names]
    labels = np.array([names.index(name) if name in names else at for at, name in enumerate(plain)], np.int64)
    splits = {
        split: [sample._replace(labels=labels[sample.labels]) for sample in part]
        for split, part in old.splits.items()
    }
    return old if old.fingerprint() == fingerprint else replace(old, names=names, splits=splits)


def training_images(dataset: Dataset, marks: Sequence[int]) -> list[Sample]:
    """Those of data without splits. A checkpoint holds marks of 100 of them, and the draw gives the rest."""
    if not marks or not dataset.made_validation:
        return []
    old, known = as_it_was(dataset), set(marks)
    marked = [s for s in old.split("train") + old.split("val") if len(s.boxes) and _mark(s) in known]
    return marked + old.split("train") if marked else []


def _mark(sample: Sample) -> int:
    key = ascii((sample.path.stem, round(sample.boxes.sum()))).encode()
    return int.from_bytes(hashlib.sha256(key).digest()[:7])


def _as_written(sample: Sample) -> Sample:
    if (rows := sample.written) is None:
        return sample
    columns = ("boxes", "labels", "difficult", "crowd")
    return sample._replace(written=None, **{name: getattr(sample, name)[rows] for name in columns})
