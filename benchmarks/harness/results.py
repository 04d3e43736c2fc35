"""The committed results: a line of JSON per case and device, with its hardware, versions and date."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

PATH = Path(__file__).parents[1] / "results.jsonl"

# Contenders that are not peers. A floor's name says what it is: "floor: zeroing the gradient".
OURS, TRITON, GRAPH, FLOOR = "yolo_fast", "yolo_fast, Triton", "yolo_fast, CUDA graph", "floor"


@dataclass
class Case:
    name: str  # "TABLE, the row's label"
    device: str
    # For each contender: the median in "seconds", its "spread" (interquartile range / median), the number of
    # "rounds", and perhaps "peak_mib".
    figures: dict = field(default_factory=dict)
    headline: bool = False
    file: str = ""
    hardware: str = ""
    versions: dict = field(default_factory=dict)
    date: str = ""

    @property
    def key(self):
        return self.name, self.device

    def ratio(self, contender):
        return self.figures[contender]["seconds"] / self.figures[OURS]["seconds"]

    def peers(self):
        """From the fastest to the slowest."""
        names = (name for name in self.figures if not name.startswith((OURS, FLOOR)))
        return sorted(names, key=lambda name: self.figures[name]["seconds"])


def load(path=PATH):
    return [Case(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines()]


def save(cases, path=PATH):
    lines = [json.dumps(asdict(case)) + "\n" for case in sorted(cases, key=_natural_order)]
    path.write_text("".join(lines), encoding="utf-8")


def merge(old, new, complete):
    """The ``old`` cases with the ``new`` in their place, and those of the ``new`` that were refused.

    A case is replaced whole, so that a ratio never spans two runs. ``complete`` has each (file, device)
    whose every test passed: its other old cases go. Elsewhere, a case is refused if it has lost a
    contender, which may have been the fastest peer.
    """
    merged = {case.key: case for case in old if (case.file, case.device) not in complete}
    refused = []
    for case in new:
        if {OURS, *merged.get(case.key, case).figures} <= set(case.figures):
            merged[case.key] = case
        else:
            refused.append(case)
    return list(merged.values()), refused


def _natural_order(case):
    parts = re.split(r"(\d+(?:,\d{3})*)", case.name.lower())
    return case.device, [int(part.replace(",", "")) if i % 2 else part for i, part in enumerate(parts)]
