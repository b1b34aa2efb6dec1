"""Allocates large arrays on huge pages, which use no physical memory until they are written."""

import ctypes
import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike
from torch import nn

from counterpoint.backends.cpu.simd import Array

_MIN_MAPPING_BYTES = 256 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Arena:
    """A bump allocator of page-aligned arrays, so that small arrays share huge pages."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._free = np.empty(0, np.uint8)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if num_bytes > len(self._free):
            mapping = mmap.mmap(-1, max(num_bytes, _MIN_MAPPING_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only some Linux kernels have huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(mapping, np.uint8)
        self.allocated_bytes += num_bytes
        allocation = self._free[:num_bytes]
        self._free = self._free[num_bytes + -num_bytes % mmap.PAGESIZE :]
        return allocation.view(dtype).reshape(shape)


def free_weights(*modules: nn.Module) -> None:
    """Free the original weights of `modules`, after they have been packed.

    A checkpoint file stays mapped until its last tensor is deleted. Without `madvise`, the pages of
    a deleted tensor would count toward the process's RSS in addition to their packed copy.
    """
    for module in modules:
        for weight in module.parameters():
            page_offset = -weight.data_ptr() % mmap.PAGESIZE
            num_bytes = (weight.nbytes - page_offset) // mmap.PAGESIZE * mmap.PAGESIZE
            if num_bytes > 0 and weight.is_contiguous():
                _madvise(weight.data_ptr() + page_offset, num_bytes, mmap.MADV_DONTNEED)
        module.to("meta")
