"""The words in the names of folders and files that tell a split, or what a folder holds."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from yolo_fast.data.files import fold

_SPLITS = {
    "train": "train|training|trainval",
    "val": "val|valid|validation",
    "test": "test|testing",
    # These raise a doubt and decide nothing: English words that do not say which split, then other languages.
    "unsure": "eval|[eé]valu.+|holdout|heldout|unseen|trn|tst|[vw]alid.+|test(?:s|es?|i|ow.|daten|bilder)"
    "|trainings.+|entrenamiento|pruebas?|trein(?:o|amento)|avalia..o|entra[iî]nement|apprentissage|essais?"
    "|addestramento|prova|verifica|prüfung|trening.*|träning|e[gğ]itim|do[gğ]rulama|latih|pelatihan|uji"
    "|pengujian|обуч.+|трен[иу].+|навчан.+|тест.*|вал[иі]д.+|провер.+|(?:ال)?(?:تدريب|اختبار)"
    "|.*(?:训练|訓練|测试|測試|验证|驗證|学習|検証|評価|テスト|학습|훈련|검증|평가|테스트).*",
}
_IMAGES = "(?:jpeg|png)?images?|imgs?"
_LABELS = "labels?|annotations?|annots?|anns?|xmls?"
_ROLE = re.compile(rf"(?<![^\W_])(?:{_IMAGES}|{_LABELS}|data)(?![^\W_])")
_FILLER = f"{_IMAGES}|{_LABELS}|data|set|dataset|split|list|dev|obj|instances|coco"
_SPLIT = re.compile(f"(?:{'|'.join(f'(?P<{key}>{words})' for key, words in _SPLITS.items())})(?:{_FILLER})?")


def parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split that a name mentions, and its other words, less fillers: none in ``val2017_images``.

    A split in doubt is none of train, val and test, but the words themselves: "eval", or "test val".
    """
    words = {word: _SPLIT.fullmatch(word) for word in _words(name)}
    splits = {word if hit.lastgroup == "unsure" else str(hit.lastgroup) for word, hit in words.items() if hit}
    splits = splits or words.keys() & {"dev"}  # in test-dev it is a filler
    others = tuple(word for word, hit in words.items() if not hit and not re.fullmatch(_FILLER, word))
    return " ".join(sorted(splits)) if splits and not splits > {"train"} else None, others


def _words(name: str) -> list[str]:
    """In lower case. ``carsTest`` has two, and ``train_val`` and ``hold-out`` have one."""
    name = fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
    name = re.sub(r"(?<=train)[ _-](?=val(?![a-z]))|(?<=h[eo]ld)[ _-](?=out)", "", name)
    return re.findall(r"[^\W\d_]+", name)


def folder_splits(names: Iterable[str]) -> dict[str, str]:
    """The splits of sibling folders. Other words need a twin: ``cars_val`` counts beside ``cars_train``."""
    parsed, twins = {name: parse(name) for name in names}, defaultdict(set)
    for split, others in parsed.values():
        twins[others].add(split)
    return {
        name: split for name, (split, rest) in parsed.items() if split and (not rest or len(twins[rest]) > 1)
    }


def file_splits(files: Iterable[Path]) -> dict[Path, str]:
    """The splits of lists or COCO files. Other words are allowed where two splits are mentioned."""
    parsed = {file: parse(file.stem) for file in files}
    several = len({split for split, _ in parsed.values()} - {None}) > 1
    return {file: split for file, (split, rest) in parsed.items() if split and (several or not rest)}


def held_out_by_name(images: list[Path]) -> list[Path]:
    """Those named like test_01.jpg among others. A stray test.jpg is none, nor is a class of test tubes."""
    stems = {image.stem for image in images}
    named = {stem: split for stem in stems if (split := parse(stem)[0])}
    if 2 * len(named) <= len(stems) or len(set(named.values())) < 2:
        named = folder_splits(stems if named else ())
    kinds = {named.get(stem) for stem in stems}
    found = [image for image in images if named.get(image.stem, "train") != "train"]
    return found if len(kinds) > 1 and ("train" in kinds or len(found) > 1) else []


def is_just_a_split(file: Path) -> bool:
    """Whether a file is named like train.txt, and not like train_01.txt, which may be an image's labels."""
    return file.stem.isalpha() and bool(file_splits([file]))


def is_trainval(name: str) -> bool:
    return any(word.startswith("trainval") for word in _words(name))


def holds_images(name: str) -> bool:
    return re.fullmatch(_IMAGES, name.lower()) is not None


def holds_labels(name: str) -> bool:
    return re.fullmatch(_LABELS, name.lower()) is not None


@lru_cache(4096)
def place(folder: Path) -> tuple[str, ...]:
    """What a folder of images and the folder of their labels have in common: the path less those words."""
    return tuple(filter(None, (_ROLE.sub("", fold(part)).strip("_- ") for part in folder.parts)))
