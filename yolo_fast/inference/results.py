"""What ``detect`` writes: each frame's boxes as JSON, YOLO txt and COCO results, and drawn on the frame."""

import contextlib
import errno
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from yolo_fast.data.images import xyxy
from yolo_fast.inference import drawing, video
from yolo_fast.inference.detector import ImageDetections
from yolo_fast.inference.output_folder import OutputFolder
from yolo_fast.inference.video import Frame, Source

RESULTS = "detections.json"

Record = dict[str, Any]  # a frame's entry in detections.json


def make_record(frame: Frame, found: ImageDetections | None, names: Sequence[str]) -> Record:
    """``found`` is None for a frame with an error."""
    record: Record = {"video" if video.is_video(frame.source) else "image": video.describe(frame.source)}
    if frame.number is not None:
        record["frame"] = frame.number
    if found is None or frame.pixels is None:
        return record | {"error": frame.error, "detections": []}
    if frame.video is not None:
        record["seconds"] = round(frame.seconds, 4)
    rows = zip(found.boxes.round(2).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    detections = [
        {"name": names[label], "label": label, "score": round(score, 4), "box": box}
        for box, score, label in rows
    ]
    return record | {
        "width": frame.pixels.shape[1],
        "height": frame.pixels.shape[0],
        "detections": detections,
    }


def picture_suffix(source: Source) -> str:
    if isinstance(source, int) or video.is_video(source):
        return ".mp4"
    return source.suffix if source.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"


class Writer(ABC):
    """One kind of result, written frame by frame. After ``close`` its files are whole, however early that is.

    ``stems`` has the name under which each source's files go.
    """

    def __init__(self, folder: OutputFolder, stems: Mapping[Source, str], names: Sequence[str]) -> None:
        self.folder, self.stems, self.names = folder, stems, names
        self._open_files = contextlib.ExitStack()

    @abstractmethod
    def planned(self) -> Iterable[str]:
        """The files that it may write, or at least those of them that exist."""

    @abstractmethod
    def add(self, frame: Frame, found: ImageDetections | None, record: Record) -> None:
        """``found`` is None for a frame with an error."""

    def close(self) -> None:
        self._open_files.close()

    def _stem(self, frame: Frame) -> str:
        return self.stems[frame.source] + ("" if frame.number is None else f"_{frame.number:06}")


class JsonWriter(Writer):
    """A list of the frames' records, one per line."""

    name = RESULTS
    _file = None
    _separator = ""

    def planned(self) -> Iterable[str]:
        return [self.name]

    def add(self, frame: Frame, found: ImageDetections | None, record: Record) -> None:
        if self._file is None:
            partial = self._open_files.enter_context(self.folder.writing(self.name))
            self._file = self._open_files.enter_context(partial.open("w", encoding="ascii"))
            self._file.write("[")
            self._open_files.callback(self._file.write, "\n]\n")
        for entry in self._entries(frame, record):
            self._file.write(f"{self._separator}\n{json.dumps(entry)}")
            self._separator = ","

    def _entries(self, frame: Frame, record: Record) -> Iterable[Record]:
        return [record]


class CocoWriter(JsonWriter):
    """COCO's results format. Images named by a number, as COCO's are, get that as their id."""

    name = "coco.json"
    _COCO_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))

    def _entries(self, frame: Frame, record: Record) -> Iterable[Record]:
        stem, names = self._stem(frame), self.names
        is_coco = len(names) == 80 and (names[0], names[-1]) == ("person", "toothbrush")
        for each in record["detections"]:
            x, y, right, bottom = each["box"]
            yield {
                "image_id": int(stem) if stem.isdecimal() else stem,
                "category_id": self._COCO_IDS[each["label"]] if is_coco else each["label"] + 1,
                "bbox": [x, y, round(right - x, 2), round(bottom - y, 2)],
                "score": each["score"],
            }


class YoloWriter(Writer):
    """A label file for each frame, as training reads it, and the class names."""

    _CLASSES = "classes.txt"
    _has_names = False

    def planned(self) -> Iterable[str]:
        stems = set(self.stems.values())
        for file in (self.folder.path / "labels").glob("*.txt"):
            if file.stem in stems or re.sub(r"_\d{6,}$", "", file.stem) in stems:
                yield f"labels/{file.name}"
        yield self._CLASSES

    def add(self, frame: Frame, found: ImageDetections | None, record: Record) -> None:
        if found is None:
            return
        if not self._has_names:
            self._write(self._CLASSES, self.names)
            self._has_names = True
        low, high = np.split(found.boxes / xyxy((record["height"], record["width"])), 2, axis=1)
        rows = zip(found.labels, np.hstack([(low + high) / 2, high - low]), strict=True)
        lines = [f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}" for label, (x, y, w, h) in rows]
        self._write(f"labels/{self._stem(frame)}.txt", lines)

    def _write(self, name: str, lines: Iterable[str]) -> None:
        with self.folder.writing(name) as partial:
            partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


class PictureWriter(Writer):
    """Each image and video with its boxes. It adds the file's name, or its error, to the record."""

    _source: Source | None = None
    _video: video.VideoWriter | None = None
    _has_failed = False  # on this source

    def planned(self) -> Iterable[str]:
        return [stem + picture_suffix(source) for source, stem in self.stems.items()]

    def add(self, frame: Frame, found: ImageDetections | None, record: Record) -> None:
        if frame.source != self._source:
            self.close()
            self._source, self._video, self._has_failed = frame.source, None, False
        if found is None or frame.pixels is None or self._has_failed:
            return
        name = self.stems[frame.source] + picture_suffix(frame.source)
        try:
            self._write(name, drawing.draw(Image.fromarray(frame.pixels), found, self.names), frame)
            record["picture"] = name
        except OSError as error:
            self._has_failed = True
            with contextlib.suppress(OSError):
                self.close()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            record["error"] = f"{video.describe(frame.source)}: its picture cannot be written ({error})"

    def _write(self, name: str, picture: Image.Image, frame: Frame) -> None:
        if frame.video is None:
            with self.folder.writing(name) as partial:
                picture.save(partial, quality=90)
            return
        if self._video is None:
            partial = self._open_files.enter_context(self.folder.writing(name))
            self._video = video.VideoWriter(partial, (picture.height, picture.width), frame.video)
            self._open_files.callback(self._video.close)
        self._video.write(np.asarray(picture), frame.seconds)


FORMATS: dict[str, type[Writer]] = {"json": JsonWriter, "yolo": YoloWriter, "coco": CocoWriter}
