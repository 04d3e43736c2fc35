"""Which split each image is in: as the data or the user states, or else by its folder's name."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from yolo_fast.data import words
from yolo_fast.data.dataset import SPLITS, DataError, Sample
from yolo_fast.data.survey import Survey

VALIDATION_SHARE = 0.2

Sources = dict[str, list[Path]]  # each split's folders, lists, COCO files and images


def stated(survey: Survey, declared: Sources, given: Sources) -> dict[str, set[Path]]:
    """The images of the splits that the data declares, and that options give in their place.

    What --val and --test give leaves the other splits. --train and trainval.txt take what is not held out.
    """
    splits = {
        split: {image for source in sources for image in survey.listed.get(source, [])}
        for split, sources in (declared | given).items()
    }
    takes_the_rest = "train" in given or any(words.is_trainval(s.name) for s in declared.get("train", []))
    for held_out in ("test", "val"):
        for split in splits.keys() - {held_out}:
            if held_out in given or (split == "train" and takes_the_rest):
                splits[split] -= splits.get(held_out, set())
    return splits


def add_by_folder(
    survey: Survey, splits: dict[str, set[Path]], settled: set[str], images: dict[Path, bool]
) -> None:
    """Add those ``images`` that are in no split yet to their folder's, unless that is stated or ``settled``.

    ``images`` tells whether each has labels. One without can be a background, but raises no doubt.
    """
    settled = settled | {split for split in splits if splits[split]}
    placed = set().union(*splits.values())
    rest = {image: survey.split_of(image.parent) for image in images if image not in placed}
    folders = {split: image.parent for image, split in rest.items() if images[image]}
    # What names no split is for training, unless a list that was to hold some of it out found nothing.
    takes_unnamed = "train" not in settled and all(splits[split] or split in folders for split in splits)
    unnamed = []
    for image, split in rest.items():
        if split not in SPLITS and takes_unnamed:
            is_at_root = split is None and words.place(image.parent) == words.place(survey.root)
            if folders.keys() == {split} or (is_at_root and "train" not in folders):
                split = "train"
                unnamed += [image] * images[image]
            elif images[image]:
                other = next(folder for name, folder in folders.items() if name != split)
                raise DataError(
                    f"{image.parent} has images beside {other}, and its split is not known: "
                    "give it to --train, --val or --test"
                )
        if split in SPLITS and split not in settled:
            splits.setdefault(split, set()).add(image)
    if held_out := words.held_out_by_name(unnamed):
        raise DataError(
            f"{held_out[0]} is named as a held-out image, but would be trained on: give those to --val or "
            "--test, by a list or a pattern such as 'images/test_*', or give --train"
        )
    if len(pooled := dict.fromkeys(image.parent for image in unnamed)) > 1:
        survey.log.note("folders that name no split, all taken as train (see --val and --test)", *pooled)


def set_aside(samples: Sequence[Sample], groups: Sequence[Hashable]) -> tuple[list[Sample], list[Sample]]:
    """Draw a validation split by a hash of the files' names. The images of a group stay together.

    The draw is the same in every format, and nearly so after images are added. Backgrounds are drawn apart,
    so that both sides get objects however many of them there are. Two or more images must have objects.
    """
    ranks = [hashlib.sha256(os.fsencode(sample.path.stem)).digest() for sample in samples]
    members: dict[Hashable, list[int]] = defaultdict(list)
    for at in sorted(range(len(samples)), key=ranks.__getitem__):
        members[groups[at]].append(at)
    chosen: list[int] = []
    for has_objects in (True, False):
        kind = [
            each for each in members.values() if any(len(samples[at].labels) for at in each) == has_objects
        ]
        limit = len(chosen) + round(VALIDATION_SHARE * sum(map(len, kind)))
        for group in kind:
            chosen += group if len(chosen) + len(group) <= limit else []
        if has_objects and not chosen:
            if len(kind) == 1:  # there is no other photo, and the notes will say so
                return set_aside(samples, range(len(samples)))
            chosen += sorted(kind, key=len)[0]
    kept = sorted(set(range(len(samples))) - set(chosen))
    return [samples[at] for at in kept], [samples[at] for at in sorted(chosen)]
