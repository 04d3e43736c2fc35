"""Printing text that came from a user's files."""

import re

# Control codes but the line feed, what reorders text, and the surrogates of file names that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """``text`` with whatever a terminal would obey written out, as in ``\\x1b``. Line breaks stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
