"""Writes the tables and charts of the README and the docs from benchmarks/results.jsonl.

A page asks for one with a comment on a line of its own. What follows, up to <!-- end -->, is replaced.

  <!-- table: TITLE -->                      the cases named "TITLE, ...", with a column per peer
  <!-- table: TITLE; columns: A | B -->      with the fastest peer, and only these others
  <!-- table: TITLE; rate: HEADING -->       with a column of our calls per second
  <!-- mean: TITLE; matching: PATTERN -->    their geometric mean, over the labels that match
  <!-- chart: TITLE; file: F; title: T -->   a picture of them
  <!-- headlines: DEVICE -->                 the cases marked as headlines

The first three kinds also take "device: cuda", and all take "only: PATTERN", which a case's name must match.
"""

import argparse
import re
import sys
from pathlib import Path

from harness import chart, results, tables

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^<!-- (table|mean|chart|headlines): ([^\n]*) -->\n.*?^<!-- end -->$", re.M | re.S)


def publish(root, cases, write):
    """The files under ``root`` that are out of step with ``cases``. With ``write``, it rewrites them."""
    stale = []

    def render(page, kind, request):
        title, *rest = request.split("; ")
        options = {name: value.strip() for name, value in (option.split(":", 1) for option in rest)}
        device = title if kind == "headlines" else options.pop("device", "cpu")
        measured = [case for case in cases if case.device == device]
        pattern = options.pop("only", "")
        measured = [case for case in measured if re.search(pattern, case.name)]
        if kind == "headlines":
            return tables.table(
                {case.name: case for case in measured if case.headline}, ["Ultralytics"], with_floor=False
            )
        if not (rows := tables.select(measured, title)):
            return tables.NOT_MEASURED
        if kind == "mean":
            return tables.mean(rows, **options)
        if kind == "table":
            return tables.table(rows, **{key: value.split(" | ") for key, value in options.items()})
        path = page.parent / options["file"]
        if not chart.is_current(path, rows, options["title"]):
            stale.append(path)
            if write:
                chart.draw(path, rows, options["title"])
        return f"![{options['title']}]({options['file']})"

    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        old = page.read_text(encoding="utf-8")
        new = _BLOCK.sub(
            lambda m, page=page: f"<!-- {m[1]}: {m[2]} -->\n\n{render(page, m[1], m[2])}\n\n<!-- end -->", old
        )
        if new != old:
            stale.append(page)
            if write:
                page.write_text(new, encoding="utf-8")
    return stale


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--check", action="store_true", help="change nothing, and fail if anything would change"
    )
    check = parser.parse_args().check
    stale = publish(ROOT, results.load(), write=not check)
    for path in stale:
        print("out of step:" if check else "wrote", path.relative_to(ROOT))
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
