"""The packages of the extras, which the ops and the demo do without."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    """A job needs a package that is not installed."""


def require(module: str, job: str, extra: str = "train") -> ModuleType:
    """Import ``module``, or say that ``job`` needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f'{job} needs the {extra} extra ({error}): pip install "yolo_fast[{extra}]"'
        ) from error
