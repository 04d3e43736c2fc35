"""Tests of the values that a head's fields may take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

# The kernels take a head by value, in the 4 KiB that a CUDA launch carries.
MAX_LEVELS = 8
MAX_ANCHORS = 64


def plain(value: Any) -> Any:
    """Turn lists, arrays and their scalars into tuples and Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(plain(item) for item in value) if isinstance(value, list | tuple | range) else value


def is_literal(value: Any) -> bool:
    """Whether ``ast.literal_eval`` reads this plain value back from its ``repr``."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return math.isfinite(value) if type(value) is float else type(value) in (type(None), bool, int, str)


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and least <= value < 2**24


def is_weight(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def each(values: Any, test: Callable[[Any], bool]) -> bool:
    """Whether ``values`` is a tuple, not empty, whose items all pass."""
    return isinstance(values, tuple) and len(values) > 0 and all(test(value) for value in values)


def require(head: object, name: str, holds: bool, expected: str) -> None:
    """Unless ``holds``, raise an error that says what the field ``name`` must be."""
    if not holds:
        raise ValueError(f"{type(head).__name__}.{name} must be {expected}, got {getattr(head, name)!r:.200}")


def require_counts(head: object, *names: str) -> None:
    for name in names:
        require(head, name, is_count(getattr(head, name)), "a positive integer")


def require_fractions(head: object, *names: str) -> None:
    for name in names:
        require(head, name, getattr(head, name) <= 1, "between 0 and 1")


def require_strides(head: object, strides: Sequence[int]) -> None:
    holds = each(strides, is_count) and len(strides) <= MAX_LEVELS
    require(head, "strides", holds, f"1 to {MAX_LEVELS} positive integers")
