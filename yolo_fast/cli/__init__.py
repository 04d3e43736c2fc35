"""The ``yolo-fast`` command."""

import io
import sys
import warnings
from collections.abc import Sequence

from yolo_fast import training
from yolo_fast.backends import Unavailable
from yolo_fast.backends.native import StaleBuild
from yolo_fast.cli.commands import tell
from yolo_fast.cli.parser import make_parser
from yolo_fast.extras import MissingExtra


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status. Bad input gets a message, not a traceback."""
    arguments = vars(make_parser().parse_args(argv))
    command = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the terminal lacks must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            return command(**arguments) or 0
    except (ValueError, OSError, MissingExtra, Unavailable, StaleBuild, training.Diverged) as error:
        tell(f"error: {error}", *getattr(error, "__notes__", []))
        return 1
    except KeyboardInterrupt as error:
        tell("interrupted", *getattr(error, "__notes__", []))
        return 130
