"""The frames of files, folders and cameras, and reading them ahead of the network."""

import contextlib
import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import TypeVar

from yolo_fast.data import DataError, files
from yolo_fast.inference import video
from yolo_fast.inference.inputs import as_pixels
from yolo_fast.inference.video import Frame, Source

T = TypeVar("T")

_AHEAD = 3  # frames
_PATIENCE = 5  # seconds to wait for a source to close; a camera may hang
_NEVER_IMAGES = (".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".md", ".names", ".cache", ".db", ".ini")


def list_sources(
    entries: Iterable[str | Path | int] | str | Path | int,
    is_output: Callable[[Path], bool] = lambda _: False,
) -> list[Source]:
    """Each image, video and camera once. A folder stands for its images, but for those that ``is_output``."""
    sources: list[Source] = []
    for entry in [entries] if isinstance(entries, str | Path | int) else entries:
        path, device = Path(str(entry)), re.fullmatch(r"/dev/video(\d+)", str(entry))
        if device or isinstance(entry, int) or (str(entry).isdecimal() and not path.exists()):
            sources.append(int(device[1] if device else str(entry)))
        elif path.is_dir():
            sources += _images_in(path, is_output)
        elif path.exists():
            sources.append(path)
        else:
            raise DataError(f"{entry}: no such file or folder")
    if any(map(video.is_video, sources)):
        video.import_av()  # fails before any work is done
    return list(dict.fromkeys(sources))


def _images_in(folder: Path, is_output: Callable[[Path], bool]) -> list[Path]:
    found = [path for path in files.walk(folder) if not is_output(path)]
    images = [path for path in files.images_among(found) if not video.is_video(path)]
    others = sorted(set(found) - {*images, *files.with_suffix(found, *_NEVER_IMAGES)})
    skipped = ", ".join(str(path.relative_to(folder)) for path in others[:10]) + ", ..." * (len(others) > 10)
    if any(map(video.is_video, others)):
        skipped += ". To take a video, name it"
    if not images:
        raise DataError(f"{folder}: no images in this folder" + f", only {skipped}" * bool(others))
    if others:
        warnings.warn(
            f"{folder}: skipped {len(others)} files that are no known image: {skipped}", stacklevel=2
        )
    return images


def read_frames(sources: Iterable[Source]) -> Generator[Frame, None, None]:
    """Each source's frames, decoded once. What cannot be read gives a frame with an ``error``."""
    for source in sources:
        try:
            if isinstance(source, int) or video.is_video(source):
                yield from video.read(source)
            else:
                yield Frame(source, as_pixels(source))
        except DataError as error:
            yield Frame(source, error=str(error))


def read_ahead(
    frames: Generator[Frame, None, None], prepare: Callable[[Frame], T]
) -> Generator[tuple[Frame, T], None, None]:
    """Decodes and prepares a few frames in another thread, while the caller works on the one before.

    A camera does not wait: its newest frame replaces one that is still waiting, so there is no growing delay.
    """
    waiting: deque[tuple[Frame, T]] = deque()
    changed, stopped = threading.Condition(), threading.Event()

    def stop() -> None:
        with changed:
            stopped.set()
            changed.notify_all()

    def produce() -> None:
        with contextlib.closing(frames):
            for frame in frames:
                item = frame, prepare(frame)
                with changed:
                    if waiting and _replaces(frame, waiting[-1][0]):
                        waiting.pop()
                    changed.wait_for(lambda: len(waiting) < _AHEAD or stopped.is_set())
                    if stopped.is_set():
                        return
                    waiting.append(item)
                    changed.notify_all()

    def run() -> None:
        try:
            produce()
        except BaseException as error:
            errors.append(error)
        finally:
            stop()

    errors: list[BaseException] = []
    # A daemon, so that a stream that is left unfinished does not keep the program from ending.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or stopped.is_set())
                if not waiting:
                    break
                item = waiting.popleft()
                changed.notify_all()
            yield item
    finally:
        stop()
        thread.join(_PATIENCE)
    if errors:
        raise errors[0]


def _replaces(new: Frame, old: Frame) -> bool:
    return isinstance(new.source, int) and new.source == old.source and not (new.error or old.error)
