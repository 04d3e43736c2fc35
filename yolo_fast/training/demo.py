"""A minute's training on generated shapes, and the ops' speed beside the reference."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from yolo_fast import ops, output_files
from yolo_fast.data import write_shapes
from yolo_fast.data.dataset import table
from yolo_fast.evaluation import distributed
from yolo_fast.heads import YOLOv1
from yolo_fast.samples import make_pred, make_rows
from yolo_fast.training import run_folder
from yolo_fast.training.detection import train
from yolo_fast.training.loop import Result

MODEL = "yolov1-small"
MINUTES = 0.75
_SIDE = 128
_BATCH = 64


def demo(
    out: str | Path | None = None,
    *,
    minutes: float = MINUTES,
    overwrite: bool = False,
    backend: str | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Print the speed-ups, then train ``yolov1-small`` on circles, squares and triangles."""
    if out is not None:
        run_folder.check_free(Path(out), overwrite)
    rows = [["", "reference", "kernel", "speed-up"]]
    for name, (slow, fast) in time_ops(distributed.local(device).device, backend).items():
        rows.append([name, f"{slow * 1e6:,.0f} us", f"{fast * 1e6:,.0f} us", f"{slow / fast:.1f}x"])
    print(f"YOLOv1's ops on {_BATCH} images, beside the PyTorch reference:\n{table(rows)}", flush=True)
    out = run_folder.new_folder("demo") if out is None else Path(out)
    shapes = _write_shapes(out / "demo-shapes")
    recipe: dict[str, Any] = {"minutes": minutes, "size": _SIDE, "mosaic": 0}
    return train(shapes, MODEL, out, overwrite=overwrite, backend=backend, device=device, **recipe)


def _write_shapes(folder: Path) -> Path:
    """The shapes are the same each time, so a file that differs is a user's."""
    with tempfile.TemporaryDirectory() as scratch:
        for file in write_shapes(scratch, size=_SIDE).rglob("*.*"):
            target = folder / file.relative_to(scratch)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with output_files.replacing(target) as partial:
                    shutil.copyfile(file, partial)
            elif target.read_bytes() != file.read_bytes():
                raise output_files.not_ours(target)
    return folder


def time_ops(device: torch.device, backend: str | None) -> dict[str, tuple[float, float]]:
    """The seconds that each op takes on the reference and on ``backend``."""
    head = YOLOv1()
    pred = make_pred(head, _BATCH, (448, 448), device)[0].requires_grad_()
    rows = make_rows(_BATCH, 7, head.num_classes, device)
    jobs: dict[str, Callable[[str | None], object]] = {
        "yolo_loss and backward": lambda on: torch.autograd.grad(
            ops.yolo_loss(pred, rows, head, backend=on), pred
        ),
        "encode_targets": lambda on: ops.encode_targets(rows, head, batch_size=_BATCH, backend=on),
        "detect": lambda on: ops.detect(pred.detach(), head, backend=on),
    }
    return {
        name: (_seconds(job, "reference", device), _seconds(job, backend, device))
        for name, job in jobs.items()
    }


def _seconds(job: Callable[[str | None], object], backend: str | None, device: torch.device) -> float:
    """The median of the calls that fit a quarter of a second, after one to warm up."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.25:
        start = time.perf_counter()
        job(backend)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
