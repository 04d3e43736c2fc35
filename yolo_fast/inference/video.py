"""Reading videos and cameras, and writing videos, with PyAV."""

import contextlib
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from yolo_fast.data import DataError
from yolo_fast.extras import require

SUFFIXES = frozenset([
    ".3gp", ".asf", ".avi", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg",
    ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
])  # fmt: skip
_TICK = Fraction(1, 60_000)  # seconds

Source = Path | int  # a file, or a camera's number


class VideoInfo(NamedTuple):
    """What a video says of itself."""

    rate: Fraction  # frames per second
    length: int | None  # frames, if it is known
    pixel_aspect: Fraction  # a pixel's width over its height


class Frame(NamedTuple):
    """An image, or a frame of a video. It has either ``pixels`` or an ``error``."""

    source: Source
    pixels: np.ndarray | None = None  # upright RGB uint8 [H, W, 3]
    error: str | None = None
    number: int | None = None  # in its video, from 0
    seconds: float = 0.0  # since its video's first frame
    video: VideoInfo | None = None


def is_video(source: Source) -> bool:
    return isinstance(source, int) or source.suffix.lower() in SUFFIXES


def describe(source: Source) -> str:
    return f"camera {source}" if isinstance(source, int) else str(source)


def import_av() -> ModuleType:
    return require("av", "video", "deploy")


def read(source: Source) -> Iterator[Frame]:
    """The frames of a video or a camera. A broken one has an ``error``, and stops no other."""
    av, name = import_av(), describe(source)
    try:
        container = _open(source)
    except av.FFmpegError as error:
        kind = "cannot be opened" if isinstance(source, int) else "not a readable video"
        raise DataError(f"{name}: {kind} ({error.strerror})") from error
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise DataError(f"{name}: it has no video stream that can be decoded")
        # With frame threads, an error surfaces some frames late, and can take good ones with it.
        stream.codec_context.thread_type = "SLICE"
        rate = stream.guessed_rate or stream.average_rate or Fraction(25)
        info = VideoInfo(rate, stream.frames or None, stream.sample_aspect_ratio or Fraction(1))
        number, packets, start = 0, [0], None
        for decoded in _decode(container, stream, packets):
            if isinstance(decoded, str):
                yield Frame(source, None, f"{name}: frame {number} is broken ({decoded})", number)
            else:
                seconds = number / rate if decoded.time is None else decoded.time
                start = seconds if start is None else start
                turns = round(decoded.rotation / 90) % 4  # a phone stores its frames as the sensor lay
                pixels = np.ascontiguousarray(np.rot90(decoded.to_ndarray(format="rgb24"), turns))
                turned = info._replace(pixel_aspect=1 / info.pixel_aspect) if turns % 2 else info
                yield Frame(source, pixels, None, number, float(seconds - start), turned)
            number += 1
        if not number:
            raise DataError(f"{name}: it has no frames")
        if len(stream.index_entries) > packets[0]:
            yield Frame(source, None, f"{name}: it is cut off after {number} frames", number)


def _open(source: Source) -> Any:
    av = import_av()
    if not isinstance(source, int):
        # A playlist in a video's guise must not make FFmpeg fetch anything.
        return av.open(f"file:{source.absolute()}", options={"protocol_whitelist": "file"})
    if sys.platform == "darwin":
        return av.open(str(source), format="avfoundation", options={"framerate": "30"})
    if sys.platform == "win32":
        return av.open(str(source), format="vfwcap")
    return av.open(f"/dev/video{source}", format="v4l2")


def _decode(container: Any, stream: Any, packets: list[int]) -> Iterator[Any]:
    """PyAV's frames, with a reason in place of each that fails. It counts the packets in ``packets[0]``."""
    av = import_av()
    while True:
        try:
            for packet in container.demux(stream):
                packets[0] += packet.size > 0
                try:
                    yield from packet.decode()
                except av.FFmpegError as error:
                    yield error.strerror
            return
        except BlockingIOError:  # a camera has no frame yet
            time.sleep(0.002)
        except av.FFmpegError as error:
            with contextlib.suppress(av.FFmpegError):
                yield from stream.decode(None)  # those that the decoder still holds
            yield f"{error.strerror}, and nothing after it can be read"
            return


class VideoWriter:
    """Writes an MP4 in which each frame keeps its time, so that dropped ones do not speed it up."""

    def __init__(self, path: Path, size: tuple[int, int], info: VideoInfo) -> None:
        self._av = import_av()
        self._container = self._av.open(f"file:{path.absolute()}", "w", format="mp4")
        if "libx264" in self._av.codecs_available:
            stream = self._container.add_stream("libx264", info.rate, {"preset": "veryfast"})
        else:
            stream = self._container.add_stream(
                "mpeg4", info.rate, bit_rate=int(size[0] * size[1] * info.rate / 4)
            )
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in size)  # 4:2:0 colour needs even sides
        codec.pix_fmt, codec.time_base, codec.sample_aspect_ratio = "yuv420p", _TICK, info.pixel_aspect
        self._stream, self._tick = stream, -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        margins = [(0, side % 2) for side in pixels.shape[:2]]
        if margins != [(0, 0)] * 2:
            pixels = np.pad(pixels, [*margins, (0, 0)], mode="edge")
        frame = self._av.VideoFrame.from_ndarray(pixels, format="rgb24")
        self._tick = max(self._tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._tick, _TICK
        self._encode(frame)

    def close(self) -> None:
        with self._container:
            self._encode(None)

    def _encode(self, frame: Any) -> None:
        try:
            self._container.mux(self._stream.encode(frame))
        except self._av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error
