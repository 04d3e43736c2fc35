"""Seeded damage to the files that the commands read: a result or a message, and never a traceback.

As a program, ``fuzz_commands.py KIND ROUNDS [SEED]`` prints how many rounds were read, and how many refused.
"""

import contextlib
import functools
import io
import json
import math
import random
import re
import sys
import tempfile
from pathlib import Path

import darknet_files
import numpy as np
import pytest
import torch
from data_files import photo
from exports import EXPORTS
from label_files import put
from runs import fail_at, tiny, train
from videos import write_video

from yolo_fast.cli import main
from yolo_fast.data import write_shapes
from yolo_fast.models import checkpoint
from yolo_fast.training.optimiser import Optimiser

VIDEOS = [
    ("a.mp4", "mpeg4"), ("a.mp4", "libx264"), ("a.mov", "png"), ("a.mkv", "libx264"), ("a.webm", "libvpx"),
    ("a.avi", "mjpeg"), ("a.ts", "mpeg2video"), ("a.flv", "flv"), ("a.h264", "libx264"),
    ("a.y4m", "rawvideo"),
]  # fmt: skip
WORDS = ["", "0", "-1", "0.5", "nan", "1e999", "9" * 30, "9" * 5000, "null", "[]", "{}", '"', "é", "\0"]
VALUES = [None, True, 0, -1, 2, 2**20, 2**70, 0.5, math.nan, "", "x", [], [[]], [0], {}, {"a": 1}]


def damaged(data, rng):
    """Cut off, or with bytes changed, lost or repeated. Headers lie at both ends."""
    for _ in range(rng.choice([1, 1, 2, 8])):
        near = rng.randrange(min(len(data), rng.choice([64, 700, 10**9])) + 1)
        at, count = rng.choice([near, near, len(data) - near]), rng.choice([1, 1, 2, 4, 64])
        new = rng.choice(
            [rng.randbytes(count), bytes(count), b"\xff" * count, b"", data[at : at + count] * 2]
        )
        data = data[:at] if rng.random() < 0.05 else data[:at] + new + data[at + count :]
    return data


def reworded(data, rng):
    parts = re.split(rb"([\w.]+)", data)
    place = rng.randrange(1, len(parts), 2) if len(parts) > 1 else 0
    parts[place] = rng.choice([rng.choice(WORDS).encode(), rng.choice(parts)])
    return b"".join(parts)


def edited(value, rng):
    """Nested lists and dicts, with one value changed or left out."""
    if isinstance(value, torch.Tensor) and rng.random() < 0.7:
        return rng.choice([value[None], value.flatten()[1:], value.double(), value * math.nan])
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.1:
        if isinstance(value, str) and rng.random() < 0.5:
            return reworded(value.encode(), rng).decode(errors="replace")
        return rng.choice(VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = edited(copy[key], rng)
    if rng.random() < 0.05:
        del copy[key]
    return copy


@functools.cache
def _saved(version):
    if version == 1:
        return (Path(__file__).parent / "checkpoint_v1_best.pt").read_bytes()
    checkpoint.save(Path("m.pt"), checkpoint.Checkpoint("custom", tiny("v3"), list("abc")))
    return Path("m.pt").read_bytes()


@functools.cache
def _video(name, codec):
    images = np.random.default_rng(0).integers(0, 255, (4, 4, 6, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    return write_video(Path(name), images, codec).read_bytes()


def _detect(model, source, *more):
    return ["detect", model, source, "--out", "out", "--runtime", "torch", "--device", "cpu", *more]


def video_case(rng):
    name, codec = rng.choice(VIDEOS)
    Path(name).write_bytes(damaged(_video(name, codec), rng))
    Path("m.pt").write_bytes(_saved(2))
    return _detect("m.pt", name)


def checkpoint_case(rng):
    """The checksums catch damage, so most of these are files that a program has rewritten."""
    data = _saved(rng.choice([1, 2]))
    if rng.random() < 0.2:
        Path("m.pt").write_bytes(damaged(data, rng))
    else:
        content = torch.load(io.BytesIO(data), weights_only=True)
        owner, key = rng.choice([(content, "network"), (content["network"], "layers"), (None, None)])
        if owner:
            owner[key] = edited(owner[key], rng)
        else:
            content = edited(content, rng)
        torch.save(content, "m.pt")
    return _detect("m.pt", str(photo("a.png")), "--score-threshold", "0")


@functools.cache
def _stopped_run(schedule):
    """The files of a run that was cut off after two of its three epochs, with its data."""
    data = write_shapes("shapes", train=4, val=2, test=0, size=48)
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        fail_at(patch, Optimiser, "step", 3, KeyboardInterrupt)
        train(data, tiny("v3"), "run", epochs=3, schedule=schedule, precision="float32", val="val")
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


def resume_case(rng):
    for path, data in _stopped_run(rng.choice(["linear", "linear", "paper"])).items():
        put(path, data)
    content = torch.load("run/last.pt", weights_only=True)
    state = content["training"]
    owners = [
        (content, rng.choice(list(content))),
        (content, "training"),
        (state["optimiser"]["optimiser"], "state"),
    ]
    owner, key = rng.choice([*owners, (state, "history"), (state, "optimiser"), (state, "options")])
    owner[key] = edited(owner[key], rng)
    torch.save(content, "run/last.pt")
    return ["train", "shapes", "--resume", "--out", "run", "--device", "cpu"]


def cfg_case(rng):
    text = rng.choice([darknet_files.V1, darknet_files.V2, darknet_files.V4, darknet_files.V7])
    Path("m.cfg").write_text(text)
    network = darknet_files.load_darknet("m.cfg")
    floats = sum(x.numel() for x in network.state_dict().values() if x.is_floating_point())
    Path("m.weights").write_bytes(darknet_files.HEADER + np.full(floats, 0.1, "<f4").tobytes())
    Path("m.cfg").write_bytes(darknet_files.mutate_bytes(darknet_files.mutate_lines(text, rng), rng))
    return _detect("m.cfg", str(photo("a.png")))


def data_case(rng):
    EXPORTS[rng.choice(list(EXPORTS))]()
    found = sorted(path for path in Path().rglob("*") if path.is_file())
    endings = sorted({path.suffix for path in found})
    for ending in rng.choices(endings, k=rng.choice([1, 1, 3])):
        path = rng.choice([path for path in found if path.suffix == ending])
        data = path.read_bytes()
        with contextlib.suppress(ValueError):
            if ending == ".json" and rng.random() < 0.7:
                path.write_text(json.dumps(edited(json.loads(data), rng)))
                continue
        path.write_bytes(rng.choice([damaged, reworded])(data, rng))
    return ["anchors", ".", "-k", "1", *["--skip-unreadable"] * rng.choice([0, 1, 1])]


CASES = {
    "video": video_case,
    "checkpoint": checkpoint_case,
    "cfg": cfg_case,
    "data": data_case,
    "resume": resume_case,
}


def try_one(kind, seed):
    """The command's exit status. A run that is refused keeps its files."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        command = CASES[kind](random.Random(seed))
        before = {path: path.read_bytes() for path in Path().glob("run/[!.]*")}
        status = main(command)
        assert all(path.read_bytes() == data or not status for path, data in before.items())
        return status


def fuzz(kind, rounds, seed=0):
    sys.modules["matplotlib.figure"] = None  # a plot takes longer than the rest of a round
    statuses = []
    for number in darknet_files.capped(range(seed, seed + rounds)):
        try:
            statuses.append(try_one(kind, number))
        except Exception as error:
            error.add_note(f"fuzz_commands.py {kind} 1 {number}")
            raise
    print(statuses.count(0), statuses.count(1))


if __name__ == "__main__":
    fuzz(sys.argv[1], *map(int, sys.argv[2:]))
