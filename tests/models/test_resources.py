"""Free memory and the CPU count respect the limits of cgroup v1 and v2."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from counterpoint.errors import StartupError
from counterpoint.models.resources import get_cpu_count, get_free_memory, resolve_device

V1_LIMIT, V1_STAT = "memory/memory.limit_in_bytes", "memory/memory.stat"
V1_QUOTA, V1_PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.fixture
def cgroup_root(cgroup_files, tmp_path):
    for name, text in cgroup_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 9000),
        ({"memory.max": "max", "memory.stat": "anon 100"}, 9000),
        ({"memory.max": 4000, "memory.stat": "anon 1000\nfile 2500\nanon_thp 600"}, 3000),
        ({"memory.max": 50000, "memory.stat": "anon 1000"}, 9000),
        ({V1_LIMIT: 4000, V1_STAT: "cache 2500\nrss 200\ntotal_rss 1000"}, 3000),
        # cgroup v1 reports this value if there is no limit.
        ({V1_LIMIT: 2**63 - 4096, V1_STAT: "total_rss 1000"}, 9000),
    ],
)
def test_free_memory_is_the_minimum_of_host_and_cgroup(cgroup_root, expected, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    assert get_free_memory(torch.device("cpu"), cgroup_root) == expected


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "125000 50000"}, 2),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 12),
        ({V1_QUOTA: -1, V1_PERIOD: 100000}, 12),
        ({V1_QUOTA: 300000, V1_PERIOD: 100000}, 3),
    ],
)
def test_cpu_count_respects_affinity_and_quota(cgroup_root, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)), raising=False)
    assert get_cpu_count(cgroup_root) == expected


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_unavailable_device_error_names_the_device(name):
    with pytest.raises(StartupError, match=name):
        resolve_device(name)


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="requires GNU OpenMP")
def test_pause_openmp_threads_terminates_idle_workers():
    script = (
        "import psutil, torch\n"
        "from counterpoint.models.resources import pause_openmp_threads, set_num_threads\n"
        "set_num_threads(2)\n"
        "torch.ones(1 << 22).sum()\n"
        "num_threads_before = psutil.Process().num_threads()\n"
        "pause_openmp_threads()\n"
        "print(num_threads_before - psutil.Process().num_threads())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) == 1
