"""Writing files without losing any: atomically, one command at a time, and never over a user's own."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

_MARK_BYTES = 4096  # formats keep their metadata this close to the start or the end


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then becomes ``path``. After a failure ``path`` is as it was."""
    partial = path.with_name(f".partial-{zlib.crc32(os.fsencode(path.name)):08x}{path.suffix}")
    try:
        partial.unlink(missing_ok=True)  # left by a killed process
        yield partial
        os.replace(partial, path)
    except OSError as error:
        if error.filename not in (None, partial, str(partial)) or error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Afterwards ``path`` holds ``data``, or after any failure or power cut what it held before."""
    with replacing(path) as partial, open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def digest(path: Path) -> str:
    """A file's SHA-256."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_replaceable(path: Path, *marks: bytes) -> bool:
    """Whether ``path`` is absent or empty, or has the ``marks`` that we write into such a file."""
    if not path.is_file():
        return not os.path.lexists(path)
    with open(path, "rb") as file:
        ends = file.read(_MARK_BYTES)
        file.seek(max(0, path.stat().st_size - _MARK_BYTES))
        ends += file.read()
    return not ends or all(mark in ends for mark in marks)


def not_ours(path: Path, option: str = "--out") -> ValueError:
    """The error for a file that is in the way."""
    return ValueError(
        f"{path} would be overwritten, and is not as yolo-fast wrote it: move it, or choose another {option}"
    )


@contextlib.contextmanager
def locked(folder: Path, job: str) -> Iterator[None]:
    """Make ``folder``, and keep other commands of this ``job`` out of it. The lock ends with the process.

    A folder that was made here and stays empty is removed.
    """
    import filelock  # it imports asyncio, which most users of this module do not need

    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise ValueError(f"{folder} is a file: --out names a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f".{job}.lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another {job} is writing into {folder}: wait, or choose another --out") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes no open file; there the release does it
            os.unlink(lock.lock_file)
        lock.release()
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
