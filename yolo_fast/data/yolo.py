"""YOLO: a text file per image, of ``class cx cy w h`` in fractions of it."""

from pathlib import Path

from yolo_fast.data import files as disk
from yolo_fast.data.config import MAX_CLASSES, Config
from yolo_fast.data.dataset import DataError
from yolo_fast.data.labels import Annotation, Labels, Object, bounds, centred, distinct, number
from yolo_fast.data.survey import Survey

NAME_FILES = ("classes.txt", "_darknet.labels", "labels.txt")


def read(survey: Survey, texts: list[Path], stated: Config) -> Labels:
    """Names that are not stated come from a file of them, or else each class is named by its number."""
    labels, by_image = Labels("YOLO"), dict[Path, list[Path]]()
    for text in texts:
        for image in survey.images_of(text):
            by_image.setdefault(image, []).append(text)
    names = stated.names or (_found_names(survey) if by_image else None)
    if names and len(names) < stated.num_classes:
        raise DataError(
            f"{survey.root} states {stated.num_classes} classes, but names {len(names)}: {names!r:.200}"
        )
    for image, sources in by_image.items():
        # A converted data set, such as VisDrone, keeps its own text files in annotations/ beside labels/.
        in_labels = [
            text for text in sources if "labels" in map(str.lower, set(text.parts) - set(image.parts))
        ]
        for text in sources:
            if not in_labels or text in in_labels or text.parent == image.parent:
                with labels.reading(image):
                    objects = _objects(text, names, stated.has_keypoints)
                    labels.add(image, Annotation(text, objects, normalised=True))
    used = (item.name for found in labels.annotations.values() for each in found for item in each.objects)
    count = 0 if names else max([stated.num_classes, *(int(name) + 1 for name in used)])
    labels.names = names or [str(label) for label in range(count)]
    return labels


def _objects(text: Path, names: list[str] | None, has_keypoints: bool) -> list[Object]:
    rows = ((at, line.partition("#")[0].split()) for at, line in disk.read_lines(text))
    columns = slice(5 if has_keypoints else None)
    return [_object(row[columns], names, f"{text}, line {at}") for at, row in rows if row]


def _object(columns: list[str], names: list[str] | None, where: str) -> Object:
    label, *values = (number(column, where) for column in columns)
    flags = set(values[6::3]) if len(values) % 3 == 1 else set()
    if flags and flags <= {0, 1, 2} and (2 in flags or len(values) % 2):  # keypoints, and no polygon
        del values[4:]
    elif len(values) > 4 and len(values) % 2 and columns[-1].isdigit():  # CVAT's track id
        del values[-1]
    if len(values) < 4 or len(values) % 2:
        hint = " (a sixth column is a saved prediction's score)" if len(columns) == 6 else ""
        raise DataError(f"{where}: expected 'class cx cy w h' or a polygon, got {len(columns)} columns{hint}")
    count = len(names) if names else MAX_CLASSES
    if not label.is_integer() or not 0 <= label < count:
        raise DataError(f"{where}: expected a class from 0 to {count - 1}, got {columns[0]:.40}")
    if not all(-1 <= value <= 2 for value in values):
        raise DataError(f"{where}: coordinates must be fractions of the image, not pixels")
    box = centred(*values) if len(values) == 4 else bounds(values)
    return Object(names[int(label)] if names else str(int(label)), box)


def _found_names(survey: Survey) -> list[str] | None:
    """From the files of names, which must agree as far as each goes. labels.txt counts only alone."""
    files = [
        file for file in survey.files if file.name.lower() in NAME_FILES or file.suffix.lower() == ".names"
    ]
    files = [file for file in files if not survey.namesakes(file) or file.suffix.lower() != ".txt"]
    files = [file for file in files if file.name.lower() != "labels.txt"] or files
    lists = {file: disk.read_names(file) for file in files}
    longest = max(lists, key=lambda file: len(lists[file]), default=None)
    if longest is None:
        return None
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise DataError(f"{file} and {longest} list different classes: remove one, or write a data.yaml")
    survey.used.update(lists)
    return distinct(lists[longest])
