"""The commands' progress bars."""

from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: float | None, quiet: bool, **style: Any) -> "tqdm[Any]":
    """A bar that shows on a terminal only, and leaves nothing behind."""
    return tqdm(desc=label, total=total, leave=False, disable=quiet or None, **style)
