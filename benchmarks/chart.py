"""Draws how many times longer each peer takes than yolo_fast, from pytest-benchmark's JSON.

pytest benchmarks/ --benchmark-only --benchmark-json run.json
python benchmarks/chart.py run.json docs/nms.svg --cases '^nms, (.*), cpu$' --without floor
"""

import argparse
import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

OURS = "yolo_fast"


def read_ratios(paths, cases, without):
    """``{label: {peer: its median over ours}}``. The label is the groups of the pattern ``cases``."""
    medians = defaultdict(dict)
    for path in paths:
        for entry in json.loads(path.read_text(encoding="utf-8"))["benchmarks"]:
            medians[entry["group"]][entry["extra_info"]["contender"]] = entry["stats"]["median"]
    ratios = {}
    for case, times in medians.items():
        if (match := re.search(cases, case)) and OURS in times:
            label = ", ".join(filter(None, match.groups())) or case
            ratios[case if label in ratios else label] = {
                peer: time / times[OURS]
                for peer, time in times.items()
                if peer != OURS and not (without and re.search(without, peer))
            }
    return {label: peers for label, peers in ratios.items() if peers}


def draw(ratios, title):
    """A row a case, a mark a peer, and a bar with its figure up to the fastest peer."""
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
    figure.legend(loc="outside lower center", ncols=min(len(names), 5), frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="JSON files; of equal cases the last counts")
    parser.add_argument("picture", type=Path, help="the SVG or PNG to write")
    parser.add_argument("--cases", default="", help="a regular expression; its groups label the rows")
    parser.add_argument("--without", help="a regular expression for the contenders to leave out")
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    if arguments.picture.suffix not in (".svg", ".png"):
        parser.error(f"the picture must be an .svg or .png file, got {arguments.picture}")
    ratios = read_ratios(arguments.runs, arguments.cases, arguments.without)
    if not ratios:
        parser.error(f"no case with {OURS} and a peer matches {arguments.cases!r}")
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": OURS}):
        draw(ratios, arguments.title).savefig(arguments.picture, dpi=120, metadata={"Date": None})


if __name__ == "__main__":
    main()
