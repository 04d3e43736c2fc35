"""Times each op beside its peers, and ends the run with a table of ratios.

A test checks a contender's answer and hands its call to ``measure``. docs/performance.md has an example.
"""

import math
import os
import time
from pathlib import Path

import offline
import pytest
import torch
from harness import gpu, memory, results
from harness.cases import DEVICES
from harness.recorder import Recorder, device_of
from offline import tame_ultralytics  # noqa: F401
from pytest_benchmark.stats import Stats

_WARM_UP, _ROUND, _BUDGET = 0.03, 1e-3, 0.2  # seconds: before the timing, of a round at least, of all rounds


def pytest_addoption(parser):
    group = parser.getgroup("yolo_fast benchmarks")
    group.addoption("--small", action="store_true", help="rehearse: time a small case of each kind, once")
    group.addoption("--default-allocator", action="store_true", help="leave malloc as a program finds it")
    group.addoption("--save-results", action="store_true", help="update this run's cases in the results file")
    group.addoption("--results-file", type=Path, default=results.PATH, help="default: %(default)s")


def pytest_configure(config):
    option = config.option
    if (
        (option.small or option.default_allocator)
        and option.save_results
        and option.results_file == results.PATH
    ):
        raise pytest.UsageError("these figures are not for the docs: give another --results-file")
    offline.set_up()
    if not option.default_allocator:
        memory.warm_allocator()
    config.addinivalue_line("markers", "headline: a case for the README, which runs first")
    config.addinivalue_line("markers", "small: runs only under --small")
    config.option.benchmark_quiet = True  # the table of ratios stands in for a table per case
    config.pluginmanager.register(Recorder(), "recorder")
    if config.getoption("small"):
        gpu.Rotation.most_copies = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    small, clock = config.getoption("small"), gpu.CudaClock()
    wanted = {item: bool(item.get_closest_marker("small")) == small for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = sorted(filter(wanted.get, items), key=lambda item: not item.get_closest_marker("headline"))
    for item in items:
        timer = clock if device_of(item) == "cuda" else time.perf_counter
        item.add_marker(pytest.mark.benchmark(timer=timer, disable_gc=True))


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("YOLO_FAST_DATA"):
        pytest.skip("needs the test data: set YOLO_FAST_DATA")
    return Path(os.environ["YOLO_FAST_DATA"])


@pytest.fixture
def clock(request):
    return request.node.get_closest_marker("benchmark").kwargs["timer"]


@pytest.fixture
def measure(benchmark, clock, request):
    """``measure(case, contender, call)`` times ``call()``, and returns its first result, to be checked.

    ``case`` is "TITLE, label", where TITLE names a table of the docs. The contender ``GRAPH`` is timed
    as replays of a CUDA graph. ``peak=True`` also records the peak memory. ``slow=True`` is for a call of
    seconds: its first run serves for the answer, the memory and the warm-up.
    """
    item, small = request.node, request.config.getoption("small")

    def run(case, contender, call, peak=False, slow=False):
        if benchmark.disabled:
            return benchmark(call)
        peak = peak and not request.config.option.default_allocator  # measuring it changes the allocator
        start, device = clock(), torch.device(device_of(item))
        answer, peak_bytes = memory.with_peak(call, device) if peak and slow else (call(), None)
        seconds = clock() - start
        if peak and not slow:
            peak_bytes = memory.with_peak(call, device)[1]
        if contender == results.GRAPH:
            call = gpu.captured(call)
        if not small and not (slow and seconds > 0.5):
            seconds = _warm_up(call, clock)
        iterations = math.ceil(_ROUND / seconds)
        rounds = max(int(_BUDGET / (iterations * seconds)), 7 if seconds < 0.15 else 3 if seconds < 1 else 1)
        benchmark.group, benchmark.extra_info["contender"] = case, contender
        benchmark.pedantic(call, **({} if small else {"rounds": rounds, "iterations": iterations}))
        _recorder(request).add(item, case, contender, benchmark.stats.stats, peak_bytes)
        return answer

    return run


@pytest.fixture
def measure_in_turns(benchmark, clock, request):
    """``measure_in_turns(case, ours, peer, theirs, rounds)`` alternates two calls that are nearly alike, such
    as whole steps, so that the machine's drift falls on both. It returns the first result of each."""

    def run(case, ours, peer, theirs, rounds):
        stats = Stats()

        def their_turn():
            start = clock()
            theirs()
            stats.update(clock() - start)

        answers = ours(), theirs()
        benchmark.group = case
        benchmark.pedantic(ours, setup=their_turn, rounds=1 if request.config.getoption("small") else rounds)
        if benchmark.stats:
            benchmark.extra_info.update({"contender": results.OURS, f"median of {peer}": stats.median})
            _recorder(request).add(request.node, case, results.OURS, benchmark.stats.stats)
            _recorder(request).add(request.node, case, peer, stats)
        return answers

    return run


def _warm_up(call, clock):
    """Seconds per call, after enough of them to wake the threads and fill the caches."""
    count, end = 1, clock() + _WARM_UP
    while True:
        start = clock()
        for _ in range(count):
            call()
        if (now := clock()) > end:
            return (now - start) / count
        count *= 2


def _recorder(request):
    return request.config.pluginmanager.get_plugin("recorder")
