"""What every kernel backend offers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from yolo_fast.heads import Head


class Unavailable(RuntimeError):
    """A backend cannot run here; the message says why."""


class Job(NamedTuple):
    """What a backend is asked to run."""

    op: str  # its name in yolo_fast.ops
    head: Head | None = None
    options: tuple[str, ...] = ()  # the choices that take another kernel, such as an overlap rule

    def __str__(self) -> str:
        kind = [self.head.kind + " (YOLO26)" * self.assigns_by_extras] if self.head else []
        return ", ".join([self.op, *kind, *self.extensions, *self.options])

    @property
    def assigns_by_extras(self) -> bool:
        """Whether it runs one of YOLO26's assigners, which have kernels of their own."""
        return self.head is not None and self.head.assigns_by_extras and self.op in ("yolo_loss", "assign")

    @property
    def extensions(self) -> tuple[str, ...]:
        """The head's ``loss_extensions``, if this is its loss."""
        return self.head.loss_extensions if self.head and self.op == "yolo_loss" else ()


class Kernels(ABC):
    """One backend on one device. Ops check the arguments and allocate the outputs; a kernel fills them."""

    name: str

    @staticmethod
    def supports(job: Job) -> bool:
        """Whether it has a kernel for ``job``. The native modules have one for every built-in head."""
        return True

    @abstractmethod
    def run(self, kernel: str, *arguments: Any) -> Any:
        """Call a kernel. Each has one name and one list of arguments on all backends."""
