"""Ultralytics' ``yolo`` command, accelerated."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace

from yolo_fast.adapters.ultralytics.callbacks import accelerate, restore
from yolo_fast.extras import MissingExtra


def run(arguments: Sequence[str]) -> None:
    """Run ``yolo`` with these arguments in this process, with every model that it makes accelerated."""
    try:
        from ultralytics import cfg, utils
        from ultralytics.utils.callbacks import default_callbacks
    except ImportError as error:
        raise MissingExtra(f"this command needs Ultralytics ({error}): pip install ultralytics") from error

    with contextlib.ExitStack() as undo:
        # Each new model copies the default callbacks.
        undo.callback(restore, accelerate(SimpleNamespace(callbacks=default_callbacks)))
        # Both are usually sys.argv. By the program's name, predict knows to save its pictures.
        for argv in (cfg.ARGV, utils.ARGV):
            undo.callback(argv.__setitem__, slice(None), list(argv))
            argv[:] = ["ultralytics", *arguments]
        try:
            cfg.entrypoint()
        except SyntaxError as error:  # how it reports an unknown argument
            raise ValueError(str(error)) from error
