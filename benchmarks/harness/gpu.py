"""Timing on a GPU: its own clock, inputs that do not stay in its cache, and replays of CUDA graphs."""

import itertools
import math

import torch

_MORE_THAN_L2 = 100e6


class CudaClock:
    """Seconds as the GPU's stream counts them, from CUDA events."""

    __name__ = "cuda_events"

    def __init__(self):
        self.last, self.seconds = None, 0.0

    def __call__(self):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        self.seconds += self.last.elapsed_time(event) / 1000 if self.last else 0.0
        self.last = event
        return self.seconds


class Rotation:
    """Makes the next of ``calls`` each time that it is called."""

    most_copies = 256

    def __init__(self, calls):
        self.calls, self._next = calls, itertools.cycle(calls).__next__

    def __call__(self):
        return self._next()()


def rotating(prepare, tensors):
    """The call that ``prepare(*tensors)`` gives. On a GPU it goes round more copies of them than L2 holds."""
    if not tensors[0].is_cuda:
        return prepare(*tensors)
    copies = min(math.ceil(_MORE_THAN_L2 / sum(tensor.nbytes for tensor in tensors)), Rotation.most_copies)
    return Rotation([prepare(*(tensor.detach().clone() for tensor in tensors)) for _ in range(copies)])


def captured(call):
    """A call that replays ``call`` as a CUDA graph. Each copy of rotating inputs has a graph of its own."""
    pool, replays = torch.cuda.graph_pool_handle(), []
    for each in call.calls if isinstance(call, Rotation) else [call]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            each()
        replays.append(graph.replay)
    return Rotation(replays)
