"""Training in two CPU processes on loopback. ``torchrun`` runs this file as their program."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from runs import fail_at, same_weights, tiny, train, trainer

from yolo_fast import training
from yolo_fast.data import load_dataset
from yolo_fast.data.batches import Scenes
from yolo_fast.evaluation import distributed
from yolo_fast.training import optimiser


def gradients(dataset, here):
    """Of a first step, without batch norm, on a head that has no batch-wide normaliser."""
    network = tiny("v3", batch_norm=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimiser, "MAX_GRADIENT_NORM", math.inf)  # clipping would hide a wrong scale
        next(trainer(dataset, network, here, schedule="paper").steps(0))
    return [parameter.grad for parameter in network.parameters()]


def gloo_threads_end(seconds):
    for _ in range(100 * seconds + 1):
        with contextlib.suppress(OSError):  # a thread may end while it is read
            if not any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")):
                return True
        time.sleep(0.01)
    return False


def work(data, out):
    dataset, seen, usual = load_dataset(data), [], Scenes.__getitem__
    sys.modules["matplotlib.figure"] = None

    def record(scenes, order):
        seen.extend(str(scenes.samples[index].path) for index in order.indices)
        return usual(scenes, order)

    with distributed.joined("cpu", 0, True) as here:
        results = {"gradients": gradients(dataset, here)}
        results["timed"] = len(train(dataset, tiny(), out / "timed", epochs=None, minutes=0.003).history)
        results["score"] = train(dataset, tiny("v8"), out / "run", epochs=8, learning_rate=0.02).score
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="full"):  # noqa: PT012
            fail_at(patch, os, "fsync", 9, OSError(28, "full"))  # only the leader writes, and both must stop
            train(dataset, tiny("v8"), out / "cut", epochs=8, learning_rate=0.02)
        train(dataset, out=out / "cut", resume=True)
        with pytest.raises(ValueError, match="holds a run already"):
            train(dataset, tiny(), out / "run")
        Scenes.__getitem__ = record
        detector = training.load_detector(out / "run/best.pt", device="cpu")
        results |= {"report": training.evaluate(detector, dataset, "val"), "seen": seen}
        torch.save(results, out / f"{here.rank}.pt")
        assert not gloo_threads_end(0)
    assert gloo_threads_end(10)  # one that outlives the interpreter can abort the process


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_act_as_one(shapes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, *launch, __file__, shapes.path, tmp_path], env=settings, check=True, timeout=600
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    for results in (first, second):
        torch.testing.assert_close(
            results["gradients"], gradients(shapes, distributed.local("cpu")), rtol=1e-4, atol=1e-5
        )
    assert same_weights(tmp_path / "cut/last.pt", tmp_path / "run/last.pt")
    assert first["timed"] == second["timed"]
    assert sorted(first["seen"] + second["seen"]) == [str(sample.path) for sample in shapes.split("val")]
    assert (len(first["seen"]), len(second["seen"])) == (4, 3)
    alone = training.load_detector(tmp_path / "run/best.pt", device="cpu")
    assert first["report"] == second["report"]
    assert (
        0
        < first["report"]["map50"]
        == pytest.approx(training.evaluate(alone, shapes, "val")["map50"], abs=1e-4)
    )
    assert (
        first["score"]
        == second["score"]
        == pytest.approx(training.evaluate(alone, shapes)["map50"], abs=1e-4)
    )


if __name__ == "__main__":
    work(Path(sys.argv[1]), Path(sys.argv[2]))
