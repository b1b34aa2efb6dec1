"""The target CPU's features and tile sizes, and the decorators that compile kernels for it."""

import platform
from collections.abc import Callable
from typing import cast

import numba
from numba.core.codegen import get_host_cpu_features

from counterpoint.backends.cpu.compile_cache import CompileCache

_flags = numba.config.CPU_FEATURES
_flags = get_host_cpu_features() if _flags is None else _flags
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
# Only AMD CPUs have SSE4a. Among them, only Zen 5 and later have VP2INTERSECT.
IS_ZEN_5 = {"sse4a", "avx512vp2intersect"} <= FEATURES
IS_EARLIER_ZEN = "sse4a" in FEATURES and not IS_ZEN_5
IS_SUPPORTED = IS_ARM or {"avx2", "fma", "f16c"} <= FEATURES

# TILE_ROWS x TILE_VECTORS accumulators, one row of weights and one input must fit in the vector
# registers: 32 of them with AVX-512 and on Arm, 16 with AVX2.
LANES = 4 if IS_ARM else 16 if "avx512bw" in FEATURES else 8  # float32 values in a vector
TILE_VECTORS = 2 if LANES == 8 else 4
TILE_ROWS = 6
PANEL_WIDTH = TILE_VECTORS * LANES


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that only other kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(function, _nrt=False, **options))


def parallel_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that Python calls, and whose `prange` loops run on all threads."""
    dispatcher = numba.njit(function, parallel=True, nogil=True, error_model="numpy")
    dispatcher._cache = CompileCache(function)  # `cache=True` takes no custom cache class
    return cast(Function, dispatcher)
