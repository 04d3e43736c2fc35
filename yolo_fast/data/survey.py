"""A data set's files: which images a label file or a stated path means, and which files were used.

A folder's *place* is its path less words such as "images" and "labels": ``images/a`` and ``labels/a`` have
one place, and are *twins*. A path's *tail* is what is left when a move takes off its leading folders.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath

from yolo_fast.data import files as disk
from yolo_fast.data import words
from yolo_fast.data.dataset import SPLITS
from yolo_fast.data.labels import Labels


class Survey:
    """The files under ``root``, and in the folders elsewhere that the data points to."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self.files: dict[Path, None] = {}  # an ordered set
        self.images: list[Path] = []
        self.used: set[Path] = set()  # names, lists and the like
        self.listed: dict[Path, list[Path]] = {}  # the images of each list or COCO file that was read
        self.log = Labels("")  # what is wrong with those lists
        self.split_of = cache(self._split_of)
        self._siblings = cache(lambda folder: words.folder_splits(next(os.walk(folder))[1]))
        self._by_stem: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._contents: dict[Path, dict[str, Path]] = {}  # a folder's images by name, folded name and stem
        self._by_tail: dict[tuple[str, ...], dict[Path, None]] = defaultdict(dict)  # folders
        self._by_place: dict[tuple[str, ...], list[Path]] = defaultdict(list)  # folders, whatever their split
        self._included: set[Path] = set()
        self.add(files)

    def add(self, files: Iterable[Path]) -> None:
        new = dict.fromkeys(file for file in files if file not in self.files)
        self.files |= new
        for image in disk.images_among(new):
            folder, stem = image.parent, disk.fold(image.stem)
            self.images.append(image)
            self._by_stem[(*words.place(folder), stem)].append(image)
            if folder not in self._contents:
                self._by_place[_place_without_split(folder)].append(folder)
                parts = tuple(map(disk.fold, self.inside(folder)))
                for start in range(len(parts) + 1):
                    self._by_tail[parts[start:]][folder] = None
            contents = self._contents.setdefault(folder, {})
            contents.setdefault(stem, image)
            contents.setdefault(disk.fold(image.name), image)
            contents[image.name] = image

    def include(self, folder: Path) -> None:
        """Add the files of a folder of images, and of its twins such as ``labels``."""
        if folder in self._included or not os.path.isdir(folder):
            return
        self._included.add(folder)
        twins = [folder, folder / "labels"]
        for role in [folder, *folder.parents][:-1]:
            if words.place(role)[-1] != disk.fold(role.name):
                alike = (path for path in role.parent.glob("*") if words.place(path) == words.place(role))
                twins += [path / folder.relative_to(role) for path in alike]
        self.add(file for twin in twins for file in sorted(twin.glob("[!.]*")) if not os.path.isdir(file))

    def inside(self, path: Path) -> tuple[str, ...]:
        """The parts of a path after the root; none if it lies elsewhere."""
        depth = len(self.root.parts)
        return path.parts[depth:] if path.parts[:depth] == self.root.parts else ()

    def name(self, path: Path) -> str:
        """A path as notes give it: from the root, if it lies there."""
        return "." if path == self.root else "/".join(self.inside(path)) or str(path)

    def namesakes(self, file: Path) -> list[Path]:
        """The images of a file's place and stem: ``images/a/B.JPG`` for ``labels/a/b.txt``."""
        return self._by_stem.get((*words.place(file.parent), disk.fold(file.stem)), [])

    def images_of(self, label: Path) -> list[Path]:
        """The nearest of a label file's namesakes. An image among the labels, as a mask is, comes last."""

        def rank(image: Path) -> tuple[int, ...]:
            shared = (
                len(os.path.commonpath([image.parent, label.parent])),
                len({*image.parts} & {*label.parts}),
            )
            is_mask = self.among_labels(image.parent)
            return not is_mask, image.stem == label.stem, *shared, -abs(len(image.parts) - len(label.parts))

        found = self.namesakes(label)
        return found if len(found) < 2 else best({image: rank(image) for image in found})

    def among_labels(self, folder: Path) -> bool:
        return any(map(words.holds_labels, self.inside(folder)))

    def _split_of(self, folder: Path) -> str | None:
        """The outermost folder that names a split decides, as val/train may hold pictures of trains."""
        parts, vague = self.inside(folder), None
        for depth, name in enumerate(parts):
            parent = self.root.joinpath(*parts[:depth])
            split = self._siblings(parent).get(name) if words.parse(name)[0] else None
            if split in SPLITS and not words.is_trainval(name):
                return split
            vague = vague or split  # a folder further in may say more: trainval/val and holdout/test
        return vague

    def locate(
        self, paths: Iterable[PurePosixPath], source: Path, split: str | None, log: Labels | None = None
    ) -> dict[PurePosixPath, Path]:
        """The image of each path in the file ``source``. Those that are missing or in doubt go to ``log``.

        Folders are resolved first, and a file is looked for in its own alone. So no namesake stands in.
        """
        log = log or Labels("")
        home, by_folder, found = voc_tree(source) or source.parent, defaultdict(list), {}
        for path in paths:
            by_folder[path.parent].append(path)
        resolved = {stated: self._folders(stated, home, split) for stated in by_folder}
        moves = {
            stated.parts[:lost] for stated, (folders, lost) in resolved.items() if folders and stated.parts
        }
        for stated, (folders, lost) in resolved.items():
            # A move takes the same folders off every path. One that has to lose more than another is gone.
            is_gone = any(stated.parts[:fewer] in moves for fewer in range(stated.is_absolute(), lost))
            names = {name for path in by_folder[stated] for name in (path.name, disk.fold(path.name))}
            images = self._look_up(names, [] if is_gone else folders, source, split)
            for path in by_folder[stated]:
                match images[path.name] or images[disk.fold(path.name)]:
                    case [image]:
                        found[path] = image
                    case [first, second, *_]:
                        log.unreadable.setdefault(source, f"{source}: {path} could be {first} or {second}")
                    case _:
                        log.note("listed images that do not exist, dropped", Path(path))
        return found

    def _folders(self, stated: PurePosixPath, home: Path, split: str | None) -> tuple[list[Path], int]:
        """Where a stated folder may be, and how many of its leading folders it has lost there."""
        for base in (home, self.root) if stated.parts else ():
            self.include(exact := Path(os.path.normpath(base / stated)))
            if exact in self._contents:
                return [exact], 0
        parts = tuple(disk.fold(part) for part in stated.parts[-32:] if part not in ("..", "/"))
        if parts in self._by_tail:
            return list(self._by_tail[parts]), len(stated.parts) - len(parts)
        split = next(reversed(words.folder_splits(parts).values()), split)
        for tail in (parts[start:] for start in range(len(parts) + 1)):
            folders = [
                folder
                for base in (home, self.root)
                for folder in self._by_place.get(_place_without_split(base.joinpath(*tail)), [])
                if folder in self._by_tail.get(tail, [])
                and (not split or self.split_of(folder) in (None, split))
            ]
            if folders:
                return folders, len(stated.parts) - len(tail)
        return [], 0

    def _look_up(
        self, names: set[str], folders: list[Path], source: Path, split: str | None
    ) -> dict[str, list[Path]]:
        """The images of these names, in those of the folders that belong most closely with ``source``."""
        tree, images = voc_tree(source), defaultdict(list)
        home = tree or source.parent
        place = words.place(home)
        folders = [folder for folder in folders if not tree or words.place(folder)[: len(place)] == place]
        folders = [folder for folder in folders if split and self.split_of(folder) == split] or folders
        hits = {folder: self._contents[folder].keys() & names for folder in folders}

        def rank(folder: Path) -> tuple[int, ...]:
            is_named, is_mask = f"_{source.stem}".endswith(f"_{folder.name}"), self.among_labels(folder)
            return not is_mask, is_named, words.place(folder) == place, folder.is_relative_to(home)

        for folder in best({folder: rank(folder) for folder in hits if hits[folder]}):
            for name in hits[folder]:
                images[name].append(self._contents[folder][name])
        return images


def voc_tree(file: Path) -> Path | None:
    """The VOC tree whose ``ImageSets`` holds this file."""
    return next((folder.parent for folder in file.parents[:2] if folder.name.lower() == "imagesets"), None)


@lru_cache(4096)
def _place_without_split(folder: Path) -> tuple[str, ...]:
    return tuple(part for part in words.place(folder) if not words.folder_splits([part]))


def best(ranks: Mapping[Path, tuple[int, ...]]) -> list[Path]:
    """The paths of the highest rank."""
    top = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == top]
