"""``yolo-fast check``: which backends run on this machine, and whether each agrees with the reference."""

import textwrap

import torch
from torch import Tensor

from yolo_fast import backends, sample_calls
from yolo_fast.backends import Job, native

Answers = list[tuple[Job, list[Tensor]]]


def run() -> int:
    """Print a line per backend and device, and give the exit status.

    It is 1 if a backend fails or disagrees, or if a GPU lacks the backend that is its first choice.
    """
    print(f"torch {torch.__version__}")
    cpu = torch.device("cpu")
    answers = [(job, sample_calls.run(job, "reference", cpu)) for job in sample_calls.jobs()]
    faults = _report("cpu", cpu, native.instruction_sets()[-1], answers)
    for name in ("cuda", "triton"):
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without GPU support"
            print(f"{name}: missing, because torch {cause}")
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            faults += _report(name, torch.device("cuda", index), torch.cuda.get_device_name(index), answers)
    print("reference: runs wherever torch does")
    if log := native.build_log("cuda"):
        print("The CUDA module was not built:", textwrap.indent(log, "    "), sep="\n")
    return int(faults > 0)


def _report(backend: str, device: torch.device, hardware: str, answers: Answers) -> int:
    """The number of faults."""
    try:
        kernels = backends.load(backend, device)
    except backends.Unavailable as cause:
        print(f"{backend} ({hardware}): missing, because {cause}")
        return int(backend == backends.DEFAULTS["cuda"][0])
    faults = [
        f"    {job}: {fault}"
        for job, expected in answers
        if kernels.supports(job) and (fault := sample_calls.fault(job, backend, device, expected))
    ]
    verdict = "FAILS" if faults else "every op agrees with the reference"
    print(f"{backend} ({hardware}): {verdict}", *faults, sep="\n", flush=True)
    return len(faults)
