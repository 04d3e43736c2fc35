"""An SVG of how many times longer each peer takes than yolo_fast."""

import hashlib
import itertools

from harness.results import OURS


def is_current(path, rows, title):
    """Whether ``path`` was drawn from these cases. Its bytes also depend on the version of matplotlib."""
    return path.exists() and _digest(_ratios(rows), title) in path.read_text(encoding="utf-8")


def draw(path, rows, title):
    from matplotlib import rc_context

    ratios = _ratios(rows)
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": OURS}):
        _figure(ratios, title).savefig(path, metadata={"Date": None, "Identifier": _digest(ratios, title)})


def _ratios(rows):
    ratios = {label: {name: case.ratio(name) for name in case.peers()} for label, case in rows.items()}
    return {label: peers for label, peers in ratios.items() if peers}


def _digest(ratios, title):
    return hashlib.sha256(repr((ratios, title)).encode()).hexdigest()


def _figure(ratios, title):
    """A row per case, a mark per peer, and a bar with its figure up to the fastest peer."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.5 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    best = [min(peers.values()) for peers in ratios.values()]
    axes.barh(list(ratios), [ratio - 1 for ratio in best], left=1, height=0.7, color="#d5e5f5")
    for row, ratio in enumerate(best):
        axes.annotate(f"{ratio:.1f}x", (1, row), (-4, 0), textcoords="offset points", ha="right", va="center")
    names = dict.fromkeys(itertools.chain.from_iterable(ratios.values()))
    for name, marker in zip(names, itertools.cycle("os^DvP*X<>h")):
        points = [(peers[name], row) for row, peers in enumerate(ratios.values()) if name in peers]
        axes.plot(*zip(*points, strict=True), marker, markersize=5, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel=f"time as a multiple of {OURS}'s", ylim=(len(ratios) - 0.4, -0.6))
    span = axes.get_xlim()[1] / min(1, *best)
    axes.set_xlim(left=min(1, *best) / span**0.12)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}x"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(axis="x", color="#dddddd")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=min(len(names), 4), frameon=False)
    return figure
