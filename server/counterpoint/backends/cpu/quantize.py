"""Integer quantization of weights and activations, and the dot product instructions for it.

Both operands are first multiplied by a Hadamard matrix, in groups of GROUP_SIZE input features.
That scales their dot product by GROUP_SIZE. It also spreads each outlier over its group, which
reduces the quantization error. Weights have one scale per output feature, and activations one per
group. Consecutive input features are packed into 32-bit words.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types

from counterpoint.backends.cpu.simd import (
    I8,
    I16,
    I32,
    I32_VECTOR,
    Array,
    Builder,
    Pointer,
    Value,
    emit_broadcast,
    emit_intrinsic,
    emit_shuffle,
    get_address,
    primitive,
)
from counterpoint.backends.cpu.target import FEATURES, IS_ARM, LANES, kernel, parallel_kernel

GROUP_SIZE = 64

_HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
_NUM_HADAMARD_STAGES = GROUP_SIZE.bit_length() - 1
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * _NUM_HADAMARD_STAGES)
_I16_VECTOR = ir.VectorType(I16, 2 * LANES)


@dataclass(frozen=True)
class QuantFormat:
    storage_dtype: np.dtype[Any]  # of the packed words; kernels dispatch on it
    bits: int
    weight_qmax: int  # GROUP_SIZE * weight_qmax * activation_qmax must fit in an int32
    activation_qmax: int
    zero_point: int = 0  # of the weights; each accumulator's initial value compensates for it

    @property
    def words_per_group(self) -> int:
        return GROUP_SIZE * self.bits // 32

    @property
    def words_per_block(self) -> int:
        """The size of an activation block: one group, its zero-point compensation and its scale."""
        return self.words_per_group + 2


# VNNI's int8 instruction requires one unsigned operand.
INT8 = QuantFormat(np.dtype(np.int32), 8, 127, 127, zero_point=128 if _HAS_VNNI else 0)
INT16 = QuantFormat(np.dtype(np.uint32), 16, 8191, 4095)
QUANT_FORMATS = {quant_format.storage_dtype: quant_format for quant_format in (INT8, INT16)}


def emit_dot_product(
    quant_format: QuantFormat, builder: Builder, inputs: Value, weights: Value, sums: Value
) -> Value:
    """Add to each lane of `sums` the dot product of the integers packed in that lane's words."""
    if _HAS_VNNI:
        instruction = "vpdpbusd" if quant_format is INT8 else "vpdpwssd"
        name = f"llvm.x86.avx512.{instruction}.{32 * LANES}"
        return emit_intrinsic(builder, name, I32_VECTOR, sums, weights, inputs)
    if quant_format is INT8 and IS_ARM and "dotprod" in FEATURES:
        operands = [builder.bitcast(words, ir.VectorType(I8, 16)) for words in (inputs, weights)]
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return emit_intrinsic(builder, name, I32_VECTOR, sums, *operands)
    operands = [builder.bitcast(words, _I16_VECTOR) for words in (inputs, weights)]
    if quant_format is INT16:
        return _emit_int16_dot_product(builder, operands, sums)
    for shift in (8, 0):  # even bytes, then odd bytes
        sign_extended = [
            builder.ashr(builder.shl(operand, _I16_VECTOR(shift)), _I16_VECTOR(8))
            for operand in operands
        ]
        sums = _emit_int16_dot_product(builder, sign_extended, sums)
    return sums


def _emit_int16_dot_product(builder: Builder, operands: list[Value], sums: Value) -> Value:
    """Emit the IR pattern that LLVM compiles to `pmaddwd` on x86."""
    wide_type = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(*(builder.sext(operand, wide_type) for operand in operands))
    even = emit_shuffle(builder, products, list(range(0, 2 * LANES, 2)))
    odd = emit_shuffle(builder, products, list(range(1, 2 * LANES, 2)))
    return builder.add(sums, builder.add(even, odd))


def quantize_weights(weight: Array, quant_format: QuantFormat) -> tuple[Array, Array]:
    """Convert float32 [N, K] to packed words [N, groups * words_per_group] and scales [N]."""
    padded = np.pad(weight, ((0, 0), (0, -weight.shape[1] % GROUP_SIZE)))
    rotated = _apply_hadamard(padded)
    scales = np.maximum(np.abs(rotated).max(axis=1) / quant_format.weight_qmax, np.float32(1e-30))
    quantized = np.rint(rotated / scales[:, None]) + quant_format.zero_point
    integer_dtype = f"{'u' if quant_format.zero_point else ''}int{quant_format.bits}"
    words = quantized.astype(integer_dtype, order="C").view(quant_format.storage_dtype)
    return words, scales / GROUP_SIZE


def dequantize_weights(words: Array, scales: Array) -> Array:
    """Invert `quantize_weights` for INT16. It sums integers exactly, so it is batch-invariant."""
    weight: Array = _apply_hadamard(words.view(np.int16).astype(np.float32)) * scales[:, None]
    return weight


def _apply_hadamard(rows: Array) -> Array:
    """Multiply each group of GROUP_SIZE values in `rows` by the Hadamard matrix."""
    # Use torch: after a NumPy matmul, its BLAS threads busy-wait on the cores that run the kernels.
    groups = torch.from_numpy(rows.reshape(-1, GROUP_SIZE))
    return (groups @ _HADAMARD).numpy().reshape(rows.shape)


def quantize_activations(x: Array, quant_format: QuantFormat) -> Array:
    """Convert float32 [M, K] to activation blocks [M, groups * words_per_block]."""
    words_per_block = quant_format.words_per_block
    num_groups = -(-x.shape[1] // GROUP_SIZE)
    blocks = np.empty((len(x), num_groups * words_per_block), quant_format.storage_dtype)
    _quantize_rows(x, blocks, words_per_block)
    return blocks


@parallel_kernel
def _quantize_rows(x: Array, blocks: Array, words_per_block: int) -> None:
    for row in prange(len(x)):
        _quantize_row(x, blocks, words_per_block, row)


@kernel
def _quantize_row(x: Array, blocks: Array, words_per_block: int, row: int) -> None:
    for group in range(blocks.shape[1] // words_per_block):
        start = group * GROUP_SIZE
        _quantize_group(
            get_address(x, row, start),
            x.shape[1] - start,
            get_address(blocks, row, group * words_per_block),
        )


@primitive(types.none)
def _quantize_group(builder: Builder, source: Pointer, count: Value, block: Pointer) -> None:
    """Quantize up to `count` values at `source`, zero-padded to GROUP_SIZE, into `block`."""
    quant_format = QUANT_FORMATS[block.dtype]
    f32 = ir.FloatType()
    f32_group, i32_group = ir.VectorType(f32, GROUP_SIZE), ir.VectorType(I32, GROUP_SIZE)
    lanes = range(GROUP_SIZE)

    def emit_float_op(name: str, *operands: Value) -> Value:
        return emit_intrinsic(builder, f"llvm.{name}.v{GROUP_SIZE}f32", f32_group, *operands)

    def emit_int_reduction(name: str, operand: Value) -> Value:
        return emit_intrinsic(builder, f"llvm.vector.reduce.{name}.v{GROUP_SIZE}i32", I32, operand)

    limit = emit_broadcast(builder, builder.trunc(count, I32), GROUP_SIZE)
    mask = builder.icmp_signed("<", i32_group(list(lanes)), limit)
    operands = source.cast(f32_group), I32(1), mask, f32_group(0.0)
    x = emit_intrinsic(builder, f"llvm.masked.load.v{GROUP_SIZE}f32.p0", f32_group, *operands)
    for stage in range(_NUM_HADAMARD_STAGES):  # the fast Walsh-Hadamard transform
        bit = 1 << stage
        signs = f32_group([-1.0 if lane & bit else 1.0 for lane in lanes])
        partners = emit_shuffle(builder, x, [lane ^ bit for lane in lanes])
        x = emit_float_op("fma", x, signs, partners)

    # Non-negative floats have the order of their bit patterns. In that order NaN is the maximum,
    # so it propagates to the output.
    magnitude_bits = builder.bitcast(emit_float_op("fabs", x), i32_group)
    absmax = builder.bitcast(emit_int_reduction("smax", magnitude_bits), f32)
    absmax = builder.fadd(absmax, f32(1e-30))  # prevents division by zero for an all-zero group
    inverse_scale = builder.fdiv(f32(quant_format.activation_qmax), absmax)
    scaled = builder.fmul(x, emit_broadcast(builder, inverse_scale, GROUP_SIZE))
    quantized = builder.fptosi(emit_float_op("rint", scaled), i32_group)
    group_sum = emit_int_reduction("add", quantized)
    block.store(builder.trunc(quantized, ir.VectorType(ir.IntType(quant_format.bits), GROUP_SIZE)))
    compensation_ptr = block + quant_format.words_per_group
    compensation_ptr.store(builder.mul(group_sum, I32(-quant_format.zero_point)))
    scale_ptr = block + quant_format.words_per_group + 1
    scale_ptr.store(builder.fmul(absmax, f32(1 / quant_format.activation_qmax)))
