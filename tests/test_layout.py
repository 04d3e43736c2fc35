"""Each package uses only those below it."""

import ast
from pathlib import Path

import pytest

import yolo_fast

ROOT = Path(yolo_fast.__file__).parent
LAYERS = ["models", "data", "inference", "evaluation", "training", "cli"]


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (path[1] for path in paths if path[0] == "yolo_fast" and path[1:])


@pytest.mark.parametrize("package", ["ops", "reference", "backends", "adapters", *LAYERS[:-1]])
def test_a_package_imports_nothing_above_it(package):
    above = LAYERS[LAYERS.index(package) + 1 :] if package in LAYERS else LAYERS
    used = {(name, file.name) for file in (ROOT / package).rglob("*.py") for name in imported_packages(file)}
    assert used
    assert [pair for pair in used if pair[0] in above] == []
