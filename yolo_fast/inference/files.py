"""The ``detect`` command: a detector run over images, videos and cameras, with its results in a folder."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from yolo_fast import output_files
from yolo_fast.data import files
from yolo_fast.inference import frames, results
from yolo_fast.inference.detector import Detector, ImageDetections
from yolo_fast.inference.output_folder import OutputFolder
from yolo_fast.inference.results import FORMATS, RESULTS, Record, Writer
from yolo_fast.inference.video import Frame, Source
from yolo_fast.progress import progress_bar

_UNWRITTEN = 3  # frames that may wait to be written


def detect_files(
    detector: Detector,
    images: Iterable[str | Path | int] | str | Path | int,
    out: str | Path,
    *,
    formats: Iterable[str] | str = (),
    draw: bool = True,
    quiet: bool = False,
    **nms_options: Any,
) -> list[Record]:
    """Detect in images, folders of them, videos and cameras, and write detections.json into ``out``.

    ``formats`` adds ``"yolo"`` txt files or ``"coco"`` results, and ``draw`` each source with its boxes.
    Gives each image's record, and for each video a summary with its ``frames``, ``objects`` and ``fps``.
    What is unreadable gets an ``error``, and stops nothing else. Ctrl-C loses nothing already found.
    """
    extra = {formats} if isinstance(formats, str) else set(formats)
    if unknown := extra - FORMATS.keys():
        raise ValueError(f"formats are {', '.join(FORMATS)}, got {', '.join(sorted(unknown))}")
    extra.discard("json")
    # The JSON comes last, since the pictures add to its records.
    kinds: list[type[Writer]] = [
        *[results.PictureWriter] * draw,
        *(FORMATS[name] for name in sorted(extra)),
        FORMATS["json"],
    ]
    with output_files.locked(Path(out), "detect"):
        folder = OutputFolder(Path(out))
        sources = frames.list_sources(images, is_output=folder.wrote)
        stems = _unique_stems(sources, with_suffix=not extra)
        writers = [kind(folder, stems, detector.names) for kind in kinds]
        _check_planned([name for writer in writers for name in writer.planned()], sources, folder)
        recorder = _Recorder(writers, detector.names)
        try:
            with (
                contextlib.closing(detector.on_sources(sources, **nms_options)) as found,
                contextlib.closing(recorder),
            ):
                for frame, detections in _with_progress(found, len(sources), quiet):
                    recorder.add(frame, detections)
        except KeyboardInterrupt as error:
            if recorder.records:
                error.add_note(f"What was found until now is in {Path(out, RESULTS)}")
            raise
    return list(recorder.records.values())


class _Recorder:
    """Hands frames to the writers in a thread of their own, beside the network and out of Ctrl-C's reach."""

    def __init__(self, writers: Sequence[Writer], names: Sequence[str]) -> None:
        self.records: dict[Source, Record] = {}
        self._writers, self._names, self._began = writers, names, 0.0
        self._thread = ThreadPoolExecutor(1)
        self._jobs: deque[Future[None]] = deque()

    def add(self, frame: Frame, found: ImageDetections | None) -> None:
        self._jobs.append(self._thread.submit(self._write, frame, found))
        while len(self._jobs) > _UNWRITTEN:
            self._jobs.popleft().result()

    def close(self) -> None:
        self._jobs += [self._thread.submit(writer.close) for writer in self._writers]
        self._thread.shutdown()
        for job in self._jobs:
            job.result()

    def _write(self, frame: Frame, found: ImageDetections | None) -> None:
        record = results.make_record(frame, found, self._names)
        for writer in self._writers:
            writer.add(frame, found, record)
        if "video" not in record:
            self.records[frame.source] = record
            return
        if frame.source not in self.records:
            self._began = time.monotonic()
            self.records[frame.source] = {"video": record["video"], "frames": 0, "objects": 0, "fps": None}
        summary = self.records[frame.source]
        summary["frames"] += found is not None
        summary["objects"] += len(record["detections"])
        if summary["frames"] > 1:  # the first also waits for the network to be converted
            summary["fps"] = (summary["frames"] - 1) / max(time.monotonic() - self._began, 1e-9)
        summary |= {key: record[key] for key in ("picture", "error") if key in record and key not in summary}


def _with_progress(
    found: Iterable[tuple[Frame, ImageDetections | None]], sources: int, quiet: bool
) -> Iterator[tuple[Frame, ImageDetections | None]]:
    """An image counts as one frame, and a video as all of its own once it is open."""
    with progress_bar("Detecting", sources, quiet, unit=" frames") as bar:
        source = None
        for frame, detections in found:
            if frame.video is not None and frame.source != source:
                source, length = frame.source, frame.video.length
                bar.total = bar.total and length and bar.total + length - 1
            yield frame, detections
            bar.update()


def _unique_stems(sources: Sequence[Source], with_suffix: bool) -> dict[Source, str]:
    """A name for each source's files. ``with_suffix``, a.png and a.jpg may both keep theirs."""
    stems: dict[Source, str] = {}
    uses: dict[str, int] = {}
    for source in sources:
        stem = f"camera{source}" if isinstance(source, int) else source.stem
        while (key := files.fold(stem + results.picture_suffix(source) * with_suffix)) in uses:
            uses[key] += 1
            stem = f"{stem}-{uses[key]}"
        uses[key], stems[source] = 1, stem
    return stems


def _check_planned(names: Sequence[str], sources: Sequence[Source], folder: OutputFolder) -> None:
    inputs = {os.path.realpath(source) for source in sources if isinstance(source, Path)}
    for name in names:
        if os.path.realpath(folder.path / name) in inputs:
            raise ValueError(f"{folder.path / name} would be overwritten: choose another --out")
    folder.check(names)
