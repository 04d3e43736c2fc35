"""Times each op beside its peers, and ends the run with a table of ratios."""

import ctypes
import os
import platform
import re
import time
from collections import defaultdict
from pathlib import Path

import offline
import pytest
import torch
from offline import tame_ultralytics  # noqa: F401
from pytest_benchmark.stats import Stats

OURS = "yolo_fast"
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RESULTS = pytest.StashKey[dict]()
PEAKS = pytest.StashKey[dict]()


class CudaClock:
    """Seconds as the GPU's stream counts them, from CUDA events."""

    __name__ = "cuda_events"

    def __init__(self):
        self.last, self.seconds = None, 0.0

    def __call__(self):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        self.seconds += self.last.elapsed_time(event) / 1000 if self.last else 0.0
        self.last = event
        return self.seconds


def pytest_configure(config):
    offline.set_up()
    config.stash[RESULTS] = defaultdict(dict)
    config.stash[PEAKS] = {}
    config.option.benchmark_quiet = True  # the table of ratios stands in for a table a case


def pytest_collection_modifyitems(items):
    clock = CudaClock()
    for item in items:
        if "measure" in item.fixturenames:
            on_gpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda"
            timer = clock if on_gpu else time.perf_counter
            item.add_marker(pytest.mark.benchmark(timer=timer, min_time=1e-3, max_time=0.3, min_rounds=3))


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("YOLO_FAST_DATA"):
        pytest.skip("needs the test data: set YOLO_FAST_DATA")
    return Path(os.environ["YOLO_FAST_DATA"])


@pytest.fixture
def measure(benchmark, request):
    """``measure(case, contender, call)`` times ``call()``, whose answer the test has checked.

    The contender ``"yolo_fast"`` is what the others in its case are compared with. ``graph=True`` times
    replays of the call as a CUDA graph. ``memory_on=device`` also records the call's peak memory there.
    """

    def run(case, contender, call, graph=False, memory_on=None):
        call()
        if memory_on:
            benchmark.extra_info["peak_mib"] = peak_bytes(call, memory_on) / 2**20
        if graph:
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                call()
            call = captured.replay
        benchmark.group = case
        benchmark.extra_info["contender"] = contender
        benchmark(call)
        if benchmark.stats:
            request.config.stash[RESULTS][case][contender] = benchmark.stats.stats
            request.config.stash[PEAKS][case, contender] = benchmark.extra_info.get("peak_mib")

    return run


@pytest.fixture
def measure_in_turns(measure, benchmark, request):
    """``measure_in_turns(case, ours, peer, theirs, rounds)`` alternates two calls that are nearly alike, such
    as whole steps, so that the machine's drift falls on both."""
    clock = request.node.get_closest_marker("benchmark").kwargs["timer"]

    def run(case, ours, peer, theirs, rounds):
        stats = Stats()

        def their_turn():
            start = clock()
            theirs()
            stats.update(clock() - start)

        theirs()
        ours()
        benchmark.group = case
        benchmark.pedantic(ours, setup=their_turn, rounds=rounds)
        if benchmark.stats:
            benchmark.extra_info.update({"contender": OURS, f"median of {peer}": stats.median})
            request.config.stash[RESULTS][case] = {OURS: benchmark.stats.stats, peer: stats}
            request.config.stash[PEAKS].update({(case, OURS): None, (case, peer): None})

    return run


def peak_bytes(call, device):
    """How far memory rises during the call: torch's count on a GPU, resident pages on Linux, or else 0."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc":
        return 0

    def highest():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the highest to the present
    before = highest()
    call()
    return highest() - before


def show_time(seconds):
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RESULTS]
    if not results:
        return
    write = terminalreporter.write_line
    terminalreporter.section("median time, its interquartile range, and its ratio to yolo_fast")
    gpu = f", {torch.cuda.get_device_name()}" if "cuda" in DEVICES else ""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    write(f"torch {torch.__version__}, {cpu}{gpu}")
    for case, contenders in results.items():
        write(case)
        for name, stats in contenders.items():
            ratio = (
                f"{stats.median / contenders[OURS].median:9.2f}x"
                if OURS in contenders and name != OURS
                else ""
            )
            peak = config.stash[PEAKS][case, name]
            memory = f"{peak:9,.0f} MiB" if peak else ""
            spread = stats.iqr / stats.median
            write(f"    {name:<34}{show_time(stats.median):>14} {spread:>5.0%}{ratio:>10}{memory}".rstrip())
