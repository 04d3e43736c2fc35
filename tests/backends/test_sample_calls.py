"""Every op with every head, from the table that a GPU's first use and ``yolo-fast check`` run."""

import functools

import pytest
import torch

from yolo_fast import backends, sample_calls
from yolo_fast.backends import native

CPU = torch.device("cpu")
JOBS = [job for job in sample_calls.jobs() if native.CudaKernels.supports(job)]

pytestmark = pytest.mark.backends("cuda", "triton")


def over_jobs(jobs):
    def marks(job):
        return () if backends.TritonKernels.supports(job) else pytest.mark.native_only

    return pytest.mark.parametrize("job", [pytest.param(job, id=str(job), marks=marks(job)) for job in jobs])


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@over_jobs(JOBS)
def test_a_gpu_backend_passes_its_first_use(job, backend, device):
    assert sample_calls.fault(job, backend, device, sample_calls.run(job, "cpu", CPU)) is None


@pytest.mark.gpu
@over_jobs([job for job in JOBS if sample_calls.OPS[job.op].heads != "none" or job.op == "multiclass_nms"])
def test_a_graph_captures_the_call(job, backend, device, monkeypatch):
    """A wait is an error during capture. That holds for the module's own, which torch's debug mode misses."""
    for name, make in list(vars(sample_calls.Inputs).items()):
        if not name.startswith("_") and callable(make):  # the capture then copies nothing from the CPU
            monkeypatch.setattr(sample_calls.Inputs, name, functools.cache(make))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        expected = sample_calls.run(job, backend, device)
    with torch.cuda.graph(graph, stream=stream):
        found = sample_calls.call(job, backend, device)
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
