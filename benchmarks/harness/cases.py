"""Listing a benchmark's cases."""

import pytest
import torch

from harness.results import GRAPH, OURS, TRITON

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def cases(names, rows, contenders, *, headline=(), small=(), cpu_only=()):
    """Parametrize a test by ``names`` (one string), ``device`` and ``contender``.

    Each of ``rows`` runs on each device, with ours and then each of ``contenders``. That is a list, or a
    function of ``(on_gpu, *row)``. The rows in ``headline`` run first and go into the README. The rows of
    ``small`` run instead of all the others under ``--small``.
    """
    assert all(row in rows for row in headline)
    parameters = []
    for device in DEVICES:
        absent = cpu_only if device == "cuda" else (TRITON, GRAPH)
        for row, marks in [
            *((row, _marks(row, headline)) for row in rows),
            *((row, _SMALL) for row in small),
        ]:
            others = contenders(device == "cuda", *row) if callable(contenders) else contenders
            for name in (name for name in [OURS, *others] if name not in absent):
                label = "-".join(map(str, (*row, device, name)))
                parameters.append(pytest.param(*row, torch.device(device), name, id=label, marks=marks))
    return pytest.mark.parametrize((*names.split(), "device", "contender"), parameters)


def need(module):
    return pytest.importorskip(module, reason=f"{module.partition('.')[0]} is not installed")


def backend_of(contender):
    """What one of our own contenders passes as ``backend=``."""
    return "triton" if contender == TRITON else None


_SMALL = [pytest.mark.small]


def _marks(row, headline):
    return [pytest.mark.headline] if row in headline else []
