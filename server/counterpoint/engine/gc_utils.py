"""Garbage collector settings for a process that has loaded its models."""

import atexit
import ctypes
import gc
import sys
from contextlib import suppress

# A step with a large batch allocates thousands of short-lived objects. At Python's default
# threshold they would be scanned several times in each step.
_GC_THRESHOLD = 50_000


def freeze_gc_heap() -> None:
    """Exclude all existing objects from collection, since scanning them would stall decoding."""
    _trim_heap()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.unfreeze)  # Triton reports objects that are frozen at exit as leaks


def release_memory() -> None:
    """Return the memory of unreachable objects to the operating system and the GPU driver."""
    _trim_heap()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # does nothing unless this process has initialized CUDA


def _trim_heap() -> None:
    gc.collect()
    # glibc's allocator retains freed memory. Other C libraries have no `malloc_trim`.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
