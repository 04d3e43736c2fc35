"""Telling the user which parts of Ultralytics were replaced, and which were left."""

import logging

from yolo_fast.adapters.fallback import log


class NotCovered(Exception):
    """We cannot stand in for this part of Ultralytics. The message says why."""


class Report:
    """The parts that one trainer, validator, predictor or criterion has used so far."""

    def __init__(self) -> None:
        self._replaced: dict[str, bool] = {}
        self._announced = False

    def record(self, part: str, reason: str | None = None) -> None:
        """Note that ``part`` is replaced, or else warn, once, that it is left for this ``reason``."""
        if self._replaced.get(part) is False:
            return
        self._replaced[part] = reason is None
        if reason is not None:
            log.warning("yolo_fast: keeping Ultralytics' %s: %s", part, reason)

    def announce(self, mode: str) -> None:
        """Log one line on all the parts, the first time that it is called."""
        if self._announced:
            return
        self._announced = True
        replaced, left = (
            ", ".join(part for part, state in self._replaced.items() if state is wanted)
            for wanted in (True, False)
        )
        # Unless the program has set up logging, only Ultralytics' logger shows a line of this level.
        logger = log if log.isEnabledFor(logging.INFO) else logging.getLogger("ultralytics")
        if logger is not log and mode == "train":
            logger.info("")  # ends the line of the progress bar
        logger.info("yolo_fast: %s: replaced %s%s", mode, replaced or "nothing", left and f"; left {left}")


def is_supported() -> bool:
    """Whether the installed Ultralytics is 8.4 or later. It warns if not."""
    from ultralytics import __version__

    if tuple(map(int, __version__.split(".")[:2])) >= (8, 4):
        return True
    log.warning(
        "yolo_fast: replacing nothing: it needs Ultralytics 8.4 or later, and this is %s", __version__
    )
    return False
