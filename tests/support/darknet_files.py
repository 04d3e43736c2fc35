"""Small darknet files. As a program, ``darknet_files.py ROUNDS [SEED]``, it fuzzes the reader with them."""

import contextlib
import math
import random
import resource
import signal
import struct
import sys
import tempfile
from pathlib import Path

import torch

from yolo_fast import geometry
from yolo_fast.models import load_darknet, load_darknet_weights

NET = "[net]\nwidth=8\nheight=8\nchannels=3\n"
CONV = "[convolutional]\nbatch_normalize=1\nfilters=4\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
LAST = "[convolutional]\nfilters=12\nactivation=linear\n"
YOLO = "[yolo]\nmask=0,1\nanchors=1,2, 3,4\nnum=2\nclasses=1\n"
V3 = NET + CONV + LAST + YOLO
CONV_FLOATS, LAST_FLOATS = 4 * 4 + 4 * 27, 12 + 12 * 4
V2 = (
    NET + CONV + "[maxpool]\nsize=2\nstride=2\n[route]\nlayers=-2\n[reorg]\nstride=2\n[route]\nlayers=-1,1\n"
    "[shortcut]\nfrom=-1\n[conv]\nfilters=8\nactivation=linear\n"
    "[region]\nanchors=1,0.5\nnum=1\nclasses=3\ncoords=4\nsoftmax=1\nobject_scale=5\nthresh=.6\nbias_match=1\n"
)
V1 = (
    NET + CONV + "[batchnorm]\n[local]\nfilters=2\nsize=3\npad=1\nactivation=linear\n[dropout]\n"
    "[connected]\noutput=5\nbatch_normalize=1\nactivation=relu\n[connected]\noutput=24\nactivation=linear\n"
    "[detection]\nclasses=1\ncoords=4\nside=2\nnum=1\nsqrt=1\nrescore=1\nsoftmax=0\n"
    "coord_scale=5\nnoobject_scale=.5\n"
)


def _conv(filters, size=1, stride=1, activation="mish"):
    norm = f"batch_normalize={int(activation in ('mish', 'leaky'))}"
    window = f"size={size}\nstride={stride}\npad=1"
    return f"[convolutional]\n{norm}\nfilters={filters}\n{window}\nactivation={activation}\n"


def _level(mask, options):
    last = _conv(14, activation="logistic" if "new_coords" in options else "linear")
    return f"{last}[yolo]\nmask={mask}\nanchors=4,6, 9,7, 14,20, 30,24\nnum=4\nclasses=2\n{options}\n"


# With a shortcut from a narrower layer and one from a wider, squeeze and excitation, and spatial attention.
_BODY = (
    NET.replace("=8", "=32") + _conv(8, 3, 4) + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"
    + _conv(12, 3) + "[shortcut]\nfrom=-3\nactivation=leaky\n" + _conv(6, 3, 2) + _conv(10) + _conv(4)
    + "[shortcut]\nfrom=-3\nactivation=linear\n"
    + "[avgpool]\n" + _conv(2, activation="swish") + _conv(4, activation="logistic")
    + "[scale_channels]\nfrom=-4\n"
    + _conv(4, activation="logistic") + "[sam]\nfrom=-2\n" + _conv(8, 3, 2, "leaky")
)  # fmt: skip
_FINER = "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers=-1,5\n"
V4 = _BODY + _level("2,3", "scale_x_y=1.05") + _FINER + _level("0,1", "scale_x_y=1.2")
V7 = _BODY + _level("2,3", "scale_x_y=2\nnew_coords=1") + _FINER + _level("0,1", "scale_x_y=2\nnew_coords=1")
MIXED = _BODY + _level("2,3", "") + _FINER + _level("1,2", "new_coords=1")
HEADER = struct.pack("<3iq", 0, 2, 0, 7)

CPU_SECONDS, MEMORY = 30, 3 * 2**30  # for one case; the largest network that is accepted takes 2 GiB
_VALUES = ["0", "1", "2", "3", "-1", "-3", "", "nan", "1e30", "0.5", "1,2", "4096", "16777215", "9" * 5000]
_VALUES += ["-1," * 20_000, "0," * 20_000]
_LINES = (
    V1
    + V2
    + V3
    + "[sam]\nnew_coords=1\nscale_wh=1\n[upsample]\n[avgpool]\ngroups=2\npadding=9\ntree=model.tree"
).splitlines()


def mutate_lines(text, rng):
    lines = text.splitlines()
    for _ in range(rng.randint(0, 3)):
        at, action = rng.randrange(len(lines)), rng.random()
        if action < 0.6 and "=" in lines[at]:
            lines[at] = f"{lines[at].partition('=')[0]}={rng.choice(_VALUES)}"
        elif action < 0.8:
            lines.insert(at, rng.choice(_LINES))
        elif action < 0.85:
            lines[at:at] = lines[at : at + rng.randint(1, 9)] * rng.choice([1, 5, 50])
        else:
            del lines[at]
    return "\n".join(lines).encode()


def mutate_bytes(data, rng):
    for _ in range(rng.choice([0, 0, 0, 1, 4])):
        at = rng.randrange(min(len(data), rng.choice([20, 10**6])) + 1)
        data = data[:at] + rng.randbytes(rng.choice([0, 1, 4])) + data[at + rng.choice([1, 4, 10**6]) :]
    return data


def try_one(folder, rng):
    """Whether the .cfg loads and runs, and whether its weights load. Anything but a ValueError escapes."""
    cfg, weights = folder / "model.cfg", folder / "model.weights"
    cfg.write_bytes(
        mutate_bytes(mutate_lines(rng.choice([V1, V2, V2 + "tree=model.tree", V3, V7]), rng), rng)
    )
    parents = (rng.randint(-2, 3) if rng.random() < 0.2 else i - 1 for i in range(3))
    (folder / "model.tree").write_bytes(mutate_bytes("".join(f"n {p}\n" for p in parents).encode(), rng))
    try:
        model = load_darknet(cfg)
    except ValueError:
        return False, False
    floats = sum(x.numel() for x in model.state_dict().values() if x.is_floating_point())
    windows = [
        step.output.channels * getattr(x, "size", 1) ** 2
        for x, step in zip(model.layers, model.steps, strict=True)
    ]
    if max(floats, *windows, *(math.prod(s.input) + math.prod(s.output) for s in model.steps)) > 10**5:
        return False, False  # to run it is a large job
    pred = geometry.as_tensors(model(torch.rand(1, model.channels, *model.image_size)))
    model.head.geometry_of([p.shape for p in pred], model.image_size)
    weights.write_bytes(mutate_bytes(HEADER + struct.pack("<f", 0.5) * floats, rng))
    with contextlib.suppress(ValueError):
        load_darknet_weights(model, weights, backbone_only=rng.random() < 0.5)
        assert all(x.isfinite().all() for x in model.state_dict().values())
        return True, True
    return True, False


def capped(cases):
    """Gives each case, with a limit on its time and on the memory of this process."""
    torch.set_num_threads(1)
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY, held + MEMORY))
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        yield case


def fuzz(rounds, seed=0):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [try_one(Path(folder), rng) for _ in capped(range(rounds))]
    print(*map(sum, zip(*outcomes, strict=True)))


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))
