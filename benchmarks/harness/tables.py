"""Markdown from the cases of the results file."""

import re
import statistics

from harness.results import FLOOR, OURS

NOT_MEASURED = "Not measured."


def select(cases, title):
    """``{label: case}`` of the cases that are named "``title``, label"."""
    return {case.name[len(title) + 2 :]: case for case in cases if case.name.startswith(f"{title}, ")}


def table(rows, columns=None, rate=(), with_floor=True):
    """A row per case, with our time, the floor's, and each peer's as a multiple of ours.

    ``columns`` names the peers to show. The fastest peer is then shown too, whichever it is.
    ``rate`` has the title of a column of our calls per second.
    """
    if not rows:
        return NOT_MEASURED
    cases = list(rows.values())
    names = list(dict.fromkeys(name for case in cases for name in case.figures if name != OURS))
    cells = {"": list(rows), "Time": [show_time(case.figures[OURS]["seconds"]) for case in cases]}
    for title in rate:
        cells[title] = [_rounded(1 / case.figures[OURS]["seconds"]) for case in cases]
    for floor in (name for name in names if name.startswith(FLOOR) and with_floor):
        cells["Floor"] = [_or_blank(case, floor, lambda x: show_time(x["seconds"])) for case in cases]
    if columns is not None:
        cells["Fastest peer"] = [_fastest(case) for case in cases]
    for name in [name for name in names if not name.startswith(FLOOR)] if columns is None else columns:
        cells[name] = [show_ratio(case.ratio(name)) if name in case.figures else "" for case in cases]
    if any(memory := [_memory(case) for case in cases]):
        cells["Memory; the fastest peer's"] = memory
    alignment = ["---" if title in ("", "Fastest peer") else "--:" for title in cells]
    lines = [list(cells), alignment, *zip(*cells.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{_conditions(cases)}"


def mean(rows, matching=""):
    """A sentence on the ratio to the fastest peer, over those matching cases in which every peer ran."""
    rows = {label: case for label, case in rows.items() if re.search(matching, label)}
    peers = {name for case in rows.values() for name in case.peers()}
    ratios = {
        label: case.ratio(case.peers()[0])
        for label, case in rows.items()
        if peers and peers == {*case.peers()}
    }
    if not ratios:
        return NOT_MEASURED
    worst, average = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    return (
        f"In the {len(ratios)} cases where all {len(peers)} peers ran, the fastest takes "
        f"{show_ratio(average)} our time in geometric mean,\n"
        f"and {show_ratio(ratios[worst])} at the least ({worst})."
    )


def show_time(seconds):
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{_rounded(seconds * scale)} {unit}"


def show_ratio(ratio):
    return f"{_rounded(ratio)}x"


def _rounded(value):
    return f"{value:,.{2 if value < 2 else 1 if value < 9.95 else 0}f}"


def _or_blank(case, name, show):
    return show(case.figures[name]) if name in case.figures else ""


def _fastest(case):
    return next((f"{show_ratio(case.ratio(name))} {name}" for name in case.peers()), "")


def _memory(case):
    peaks = [case.figures[name].get("peak_mib") for name in [OURS, *case.peers()[:1]]]
    return "" if None in peaks else "; ".join(f"{peak:,.0f}" for peak in peaks) + " MiB"


def _conditions(cases):
    hardware = sorted({case.hardware for case in cases})
    versions = dict.fromkeys(f"{name} {version}" for case in cases for name, version in case.versions.items())
    dates = sorted({min(case.date for case in cases), max(case.date for case in cases)})
    return f"<sub>{' or '.join(hardware)}; {', '.join(versions)}; {' to '.join(dates)}.</sub>"
