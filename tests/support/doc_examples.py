"""Runs the examples in the docs."""

import re
from pathlib import Path


def run_examples(page, heading=""):
    """Run the Python blocks of a page of the docs, or of one of its sections. Gives their variables."""
    sections = (Path(__file__).parents[2] / "docs" / page).read_text().split("\n## ")
    text = "".join(section for section in sections if section.startswith(heading))
    blocks, variables = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, variables)
    return variables
