"""What every kernel backend offers."""

from abc import ABC, abstractmethod
from typing import Any


class Unavailable(RuntimeError):
    """A backend cannot run here; the message says why."""


class Kernels(ABC):
    """One backend on one device. Ops check the arguments and allocate the outputs; a kernel fills them."""

    name: str

    @abstractmethod
    def run(self, kernel: str, *arguments: Any) -> Any:
        """Call a kernel. Each has one name and one list of arguments on all backends."""
