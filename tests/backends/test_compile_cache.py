"""A corrupt or unwritable Numba cache causes a recompilation, and no exception."""

import errno
import os

import numpy as np
import pytest
from numba import prange

from counterpoint.backends.cpu import compile_cache
from counterpoint.backends.cpu.target import parallel_kernel


def increment_all(values):
    for index in prange(len(values)):
        values[index] += 1


def run_kernel(dtype=np.int64):
    """Call a new Numba dispatcher, as a new process would, and return its count of cache hits."""
    dispatcher, values = parallel_kernel(increment_all), np.zeros(1, dtype)
    dispatcher(values)
    assert values[0] == 1
    return dispatcher.stats.cache_hits.total()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "CACHE_DIRECTORY", tmp_path / "kernels")
    return tmp_path / "kernels"


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_file_is_rebuilt(cache_directory, pattern, kept_fraction):
    assert run_kernel() == 0
    [path] = cache_directory.rglob(pattern)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert run_kernel() == 0
    assert run_kernel() == 1


def test_kernel_runs_if_the_directory_cannot_be_created(cache_directory, caplog):
    cache_directory.touch()  # unlike permission bits, a regular file makes mkdir fail for root too
    assert run_kernel() == 0
    assert run_kernel() == 0  # still no hit: Numba's default cache directories are not used
    assert caplog.text.count(str(cache_directory)) == 1


def test_read_only_cache_is_read(cache_directory, monkeypatch):
    def deny_write(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    assert run_kernel() == 0
    monkeypatch.setattr("tempfile.TemporaryFile", deny_write)  # Numba's check for write access
    assert run_kernel() == 1
    assert run_kernel(np.float32) == 0
    assert run_kernel() == 1


def test_failed_write_leaves_no_index_entry_for_stale_data(cache_directory, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_kernel(np.int64)
    [index_path] = cache_directory.rglob("*.nbi")
    os.truncate(index_path, 0)
    with monkeypatch.context() as patch:
        patch.setattr("numba.core.caching.IndexDataCacheFile._save_data", fail_write)
        assert run_kernel(np.float32) == 0
    assert run_kernel(np.float32) == 0
