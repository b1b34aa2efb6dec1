"""The devices, memory and CPUs that this process may use, within its cgroup's limits."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import numba
import psutil
import torch

from counterpoint.errors import StartupError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2, then v1: the limit file, the statistics file, and its key for anonymous memory.
# The cgroup's total usage would include the page cache, which is reclaimable.
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
_OMP_PAUSE_SOFT = 1


def resolve_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise StartupError(f"The device {name} is not available on this machine.") from error


def get_free_memory(device: torch.device, cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return the number of bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free_bytes = psutil.virtual_memory().available
    for limit_file, stat_file, usage_key in _CGROUP_MEMORY_FILES:
        limit = _read_fields(cgroup_root / limit_file)
        if limit and limit[0] != "max":
            stats = _read_fields(cgroup_root / stat_file)
            used_bytes = int(stats[stats.index(usage_key) + 1]) if usage_key in stats else 0
            free_bytes = min(free_bytes, int(limit[0]) - used_bytes)
    return free_bytes


def get_cpu_count(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return torch's thread count, capped by the CPU affinity mask and the cgroup's CPU quota.

    torch's count already accounts for physical cores and OMP_NUM_THREADS.
    """
    cpu_count = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cpu_count = min(cpu_count, len(os.sched_getaffinity(0)))
    quota_and_period = _read_fields(cgroup_root / "cpu.max") or [
        *_read_fields(cgroup_root / "cpu/cpu.cfs_quota_us"),
        *_read_fields(cgroup_root / "cpu/cpu.cfs_period_us"),
    ]
    if quota_and_period and quota_and_period[0] not in ("max", "-1"):
        quota_cpus = int(quota_and_period[0]) / int(quota_and_period[1])
        cpu_count = min(cpu_count, max(1, math.floor(quota_cpus)))
    return cpu_count


def set_num_threads(num_threads: int) -> None:
    """Set the calling thread's parallelism. Numba's and OpenMP's counts are both thread-local."""
    # Set Numba's first: its first call resets the count of the OpenMP runtime shared with torch.
    numba.set_num_threads(min(num_threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(num_threads)


def pause_openmp_threads() -> None:
    """Terminate the calling thread's OpenMP workers, before another thread runs the kernels.

    When GNU OpenMP has more workers than cores, including idle workers, they sleep between kernels
    instead of spinning. Waking them takes longer than most kernels do.
    """
    with suppress(AttributeError):  # torch was built with another OpenMP runtime, or none
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _read_fields(path: Path) -> list[str]:
    """Return the file's whitespace-separated fields, or an empty list if it does not exist."""
    return path.read_text().split() if path.is_file() else []
