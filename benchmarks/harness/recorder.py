"""A pytest plugin that collects the figures of the tests that pass, prints them, and can save them."""

import datetime

import pytest

from harness import machine, results, tables


def device_of(item):
    device = getattr(item, "callspec", None) and item.callspec.params.get("device")
    return str(device or "cpu")


class Recorder:
    def __init__(self):
        self.cases = {}
        self._pending = []  # of the test that is running, which may still find that an answer is wrong
        self._incomplete, self._wrong = set(), set()

    def add(self, item, name, contender, stats, peak=None):
        figure = {
            "seconds": float(f"{stats.median:.4g}"),
            "spread": round(stats.iqr / stats.median, 2),
            "rounds": stats.rounds,
        }
        if peak is not None:
            figure["peak_mib"] = round(peak / 2**20, 1)
        headline = bool(item.get_closest_marker("headline"))
        case = results.Case(name, device_of(item), headline=headline, file=item.path.name)
        self._pending.append((case, contender, figure))

    def pytest_deselected(self, items):
        wanted = (item for item in items if not item.get_closest_marker("small"))
        self._incomplete.update((item.path.name, device_of(item)) for item in wanted)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.passed:
            for case, contender, figure in self._pending:
                self.cases.setdefault(case.key, case).figures[contender] = figure
        else:
            self._incomplete.add((item.path.name, device_of(item)))
            self._wrong.update(case.key for case, _, _ in self._pending)
        self._pending.clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter, exitstatus, config):
        if not self.cases:
            return
        write, cases = terminalreporter.write_line, list(self.cases.values())
        terminalreporter.section("median time, its interquartile range, and its ratio to yolo_fast")
        for case in cases:
            case.hardware, case.versions = machine.hardware(case.device), machine.versions(case.figures)
            case.date = datetime.date.today().isoformat()
            write(f"{case.name}, {case.device}")
            for name in case.figures:
                write(_line(case, name))
        write("; ".join(dict.fromkeys(case.hardware for case in cases)))

        if config.option.save_results:
            path = config.option.results_file
            whole_files = exitstatus == pytest.ExitCode.OK and not any("::" in name for name in config.args)
            complete = {(case.file, case.device) for case in cases if whole_files} - self._incomplete
            right = [case for case in cases if case.key not in self._wrong]
            merged, refused = results.merge(results.load(path) if path.exists() else [], right, complete)
            refused += [case for case in cases if case.key in self._wrong]
            results.save(merged, path)
            for case in refused:
                write(f"not saved, since a contender is missing: {case.name}, {case.device}")
            write(
                f"saved {len(cases) - len(refused)} cases in {path}; benchmarks/publish.py updates the docs"
            )


def _line(case, name):
    figure = case.figures[name]
    ratio = f"{case.ratio(name):,.2f}x" if results.OURS in case.figures and name != results.OURS else ""
    memory = f"{figure['peak_mib']:,.0f} MiB" if "peak_mib" in figure else ""
    time = tables.show_time(figure["seconds"])
    return f"    {name:<40}{time:>10} {figure['spread']:>5.0%}{ratio:>12}{memory:>12}".rstrip()
