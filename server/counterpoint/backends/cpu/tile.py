"""The register-tile microkernel: the inner loop of every GEMM, including those of attention.

It adds `a[:m, :k] @ b[:k, :width]` to `c`, or replaces `c` if `overwrite`. Each output accumulates
over k in order, so its bits depend neither on `m` nor on how k is split among calls. It also
prefetches from `prefetch_ptr`, advancing by `prefetch_stride` bytes for each cache line of `b`.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from counterpoint.backends.cpu.quantize import (
    GROUP_SIZE,
    QUANT_FORMATS,
    QuantFormat,
    emit_dot_product,
)
from counterpoint.backends.cpu.simd import (
    F32_VECTOR,
    I8,
    I32,
    I32_VECTOR,
    I64,
    Builder,
    Pointer,
    Value,
    emit_broadcast,
    emit_fma,
    emit_intrinsic,
    primitive,
)
from counterpoint.backends.cpu.target import IS_ZEN_5, LANES, TILE_ROWS, TILE_VECTORS

CACHE_LINE_BYTES = 64
# Arguments of `llvm.prefetch`.
_NON_TEMPORAL_LOCALITY, _L2_LOCALITY = 0, 2
_READ_ACCESS, _DATA_CACHE = I32(0), I32(1)


def _emit_microkernel(
    num_vectors: int,
    locality: int,
    builder: Builder,
    m: Value,
    k: Value,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    b_stride: Value,
    c: Pointer,
    c_stride: Value,
    overwrite: Value,
    prefetch_ptr: Pointer,
    prefetch_stride: Value,
) -> None:
    quant_format = QUANT_FORMATS.get(b.dtype)
    cache_lines_per_row = max(1, num_vectors * LANES * b.dtype.itemsize // CACHE_LINE_BYTES)

    def get_row(matrix: Pointer, index: Value | int, stride: Value) -> Pointer:
        offset = builder.mul(I64(index) if isinstance(index, int) else index, stride)
        row_ptr: Pointer = matrix + offset
        return row_ptr

    def load_b_row(index: Value) -> list[Value]:
        """Load the vectors of `b[index]`, and issue one prefetch for each of its cache lines."""
        for line in range(cache_lines_per_row):
            line_index = builder.add(builder.mul(index, I64(cache_lines_per_row)), I64(line))
            address = builder.gep(prefetch_ptr.cast(I8), [builder.mul(line_index, prefetch_stride)])
            operands = address, _READ_ACCESS, I32(locality), _DATA_CACHE
            emit_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), *operands)
        pointers = [get_row(b, index, b_stride) + vector * LANES for vector in range(num_vectors)]
        if quant_format:
            return [pointer.load(I32_VECTOR) for pointer in pointers]
        return [pointer.load_as_float32() for pointer in pointers]

    def accumulate_rows(
        a_rows: list[Pointer], initial_sums: list[Value], start: Value, count: Value
    ) -> list[Value]:
        """Accumulate over `b[start : start + count]`, with every accumulator in a register."""
        accumulators = [cgutils.alloca_once_value(builder, value) for value in initial_sums]
        a_type = I32 if quant_format else ir.FloatType()
        emit_multiply_add = partial(emit_dot_product, quant_format) if quant_format else emit_fma
        with cgutils.for_range(builder, count) as loop:
            b_vectors = load_b_row(builder.add(start, loop.index))
            for row, a_row in enumerate(a_rows):
                a_vector = emit_broadcast(builder, (a_row + loop.index).load(a_type))
                for vector, b_vector in enumerate(b_vectors):
                    accumulator = accumulators[row * num_vectors + vector]
                    total = builder.load(accumulator)
                    total = emit_multiply_add(builder, a_vector, b_vector, total)
                    builder.store(total, accumulator)
        return [builder.load(accumulator) for accumulator in accumulators]

    def accumulate_groups(
        quant_format: QuantFormat, a_rows: list[Pointer], initial_sums: list[Value]
    ) -> list[Value]:
        """Sum each quantization group exactly in int32, then scale it and add it in float32."""
        words_per_group = I64(quant_format.words_per_group)
        words_per_block = I64(quant_format.words_per_block)
        accumulators = [cgutils.alloca_once_value(builder, value) for value in initial_sums]
        with cgutils.for_range(builder, builder.udiv(k, words_per_group)) as group:
            blocks = [get_row(a_row, group.index, words_per_block) for a_row in a_rows]
            # A block's trailer holds its zero-point compensation, then its scale.
            trailers = [block + words_per_group for block in blocks for _ in range(num_vectors)]
            compensations = [emit_broadcast(builder, trailer.load(I32)) for trailer in trailers]
            start = builder.mul(group.index, words_per_group)
            int_sums = accumulate_rows(blocks, compensations, start, words_per_group)
            for accumulator, trailer, int_sum in zip(accumulators, trailers, int_sums, strict=True):
                scale = (trailer + 1).load(ir.FloatType())
                float_sum = builder.sitofp(int_sum, F32_VECTOR)
                total = emit_fma(builder, float_sum, scale, builder.load(accumulator))
                builder.store(total, accumulator)
        return [builder.load(accumulator) for accumulator in accumulators]

    # Registers cannot be indexed at run time, so each value of `m` has its own unrolled code.
    for num_rows in range(1, _get_max_tile_rows(b.dtype) + 1):
        with builder.if_then(builder.icmp_signed("==", m, I64(num_rows))):
            a_rows = [get_row(a, row, a_stride) for row in range(num_rows)]
            outputs = [
                get_row(c, row, c_stride) + vector * LANES
                for row, vector in product(range(num_rows), range(num_vectors))
            ]
            sums = [
                builder.select(overwrite, F32_VECTOR(0.0), output.load_as_float32())
                for output in outputs
            ]
            if quant_format:
                sums = accumulate_groups(quant_format, a_rows, sums)
            else:
                sums = accumulate_rows(a_rows, sums, I64(0), k)
            for output, value in zip(outputs, sums, strict=True):
                output.store(value)


def _create_microkernel(num_vectors: int, locality: int) -> Callable[..., Any]:
    """Return a primitive whose parameters are those of `_emit_microkernel`, starting at `m`."""
    return primitive(types.none)(partial(_emit_microkernel, num_vectors, locality))


def _get_max_tile_rows(weight_dtype: np.dtype[Any]) -> int:
    """Return the largest `m` whose accumulators fit in the vector registers.

    Quantized weights need two registers per output vector: an int32 group sum and a float32 total.
    """
    return TILE_ROWS // 2 if weight_dtype in QUANT_FORMATS else TILE_ROWS


def _get_k_per_group(weight_dtype: np.dtype[Any]) -> int:
    """Return the number of rows of `b` that hold GROUP_SIZE input features."""
    quant_format = QUANT_FORMATS.get(weight_dtype)
    return quant_format.words_per_group if quant_format else GROUP_SIZE


get_k_per_group = primitive(types.int64)(lambda _, b: I64(_get_k_per_group(b.dtype)))
get_max_tile_rows = primitive(types.int64)(lambda _, b: I64(_get_max_tile_rows(b.dtype)))
multiply_wide_tile = _create_microkernel(TILE_VECTORS, _L2_LOCALITY)  # width = PANEL_WIDTH
multiply_narrow_tile = _create_microkernel(1, _L2_LOCALITY)  # width = LANES
# On Zen 5, non-temporal prefetches read weights faster, and do not evict the interpreter's data.
multiply_weight_tile = _create_microkernel(
    TILE_VECTORS, _NON_TEMPORAL_LOCALITY if IS_ZEN_5 else _L2_LOCALITY
)
