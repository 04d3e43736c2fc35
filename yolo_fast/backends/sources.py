"""The native sources and how they are compiled. setup.py runs this file by path, so it imports no torch."""

import hashlib
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
STANDARD_HEADERS = CSRC / "platform/standard.h"
BUILD_LOG = "not-built.txt"  # lies where a module would, and says why it was not built

# Decisions must round alike everywhere, so no compiler may fuse a multiplication with an addition.
CXX_FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
NVCC_FLAGS = ["-std=c++17", "-O3", "-fmad=false", "--extended-lambda", "--expt-relaxed-constexpr"]

ISA_FLAGS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mbmi", "-mbmi2"],
}


def binding_sources() -> list[Path]:
    return sorted(CSRC.glob("bindings/*.cpp"))


def kernel_sources(device: str) -> list[Path]:
    """What is compiled for ``"cpu"`` or ``"cuda"``: its folders, and all that belongs to neither."""
    files = sorted(path for path in CSRC.rglob("*") if path.suffix in (".cpp", ".cu"))
    others = {"bindings", "cpu", "cuda"} - {device}
    return [path for path in files if others.isdisjoint(path.relative_to(CSRC).parts)]


def include_flags(device: str) -> list[str]:
    """These decide which device.h and lanes.h the shared sources get."""
    return [f"-I{CSRC}", f"-I{CSRC / 'platform' / device}"]


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(CSRC.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp", ".cu"):
            digest.update(path.relative_to(CSRC).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]
