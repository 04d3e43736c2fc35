"""Keeping the CPU's allocator warm, and measuring a call's peak memory.

By default glibc hands a large freed block back to the kernel, unless it happens to lie below a live one, and
the next call pays a page fault for every 4 KiB of it. Ultralytics' loss then takes four times as long, by the
chance of what ran before. So every contender runs on memory that is never handed back.
"""

import ctypes
import mmap
import platform
import re
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MADV_POPULATE_WRITE = 23  # from mman.h
_DEFAULT_MMAP_MAX = 65536
_RESERVE = 2**30
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def warm_allocator(size=0):
    """Make malloc keep what is freed, give it ``size`` spare bytes or more, and fault in all that it has."""
    if _libc is None:
        return
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    torch.empty(max(size, _RESERVE), dtype=torch.uint8)
    for ends in re.findall(r"^(\w+)-(\w+) .*\[heap]$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        start, end = (int(address, 16) for address in ends)
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def with_peak(call, device):
    """The call's result, and the rise in memory during it: torch's count on a GPU, or resident pages."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    if _libc is None:
        return call(), None
    _libc.malloc_trim(0)
    _libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    Path("/proc/self/clear_refs").write_text("5")  # resets the highest to the present
    before = _highest_resident()
    result, peak = call(), _highest_resident() - before
    warm_allocator(peak * 3 // 2)
    return result, peak


def _highest_resident():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
