"""Triton kernels for a decoder layer's norms, activations and single-row linear layers.

All arithmetic is in float32.
"""

import triton
import triton.language as tl


@triton.jit
def _apply_activation(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # x * (1 + tanh(u)) / 2 equals x * sigmoid(2u), for u = sqrt(2 / pi) * (x + 0.044715 x**3).
        x = x * tl.sigmoid(x * (1.5957691216057 + 0.0713548162726 * x * x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    return x


@triton.jit
def normalize_rows(
    x, weight, bias, output, eps,
    SIZE: tl.constexpr, IS_LAYER_NORM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """LayerNorm or RMSNorm, with one program for each row."""
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < SIZE, tl.program_id(0).to(tl.int64) * SIZE + columns
    weights = tl.load(weight + columns, mask, 0.0)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if IS_LAYER_NORM:
        values = tl.where(mask, values - tl.sum(values, 0) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * weights
    if IS_LAYER_NORM:
        values += tl.load(bias + columns, mask, 0.0)
    tl.store(output + offsets, values.to(output.dtype.element_ty), mask)


@triton.jit
def activate_rows(
    x, output,
    SIZE: tl.constexpr, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write `activation(x)` to `output` [rows, SIZE].

    With IS_GATED, a row of `x` is SIZE gates, then SIZE values: write `activation(gate) * value`.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < SIZE
    source = x + row * (2 * SIZE if IS_GATED else SIZE) + columns
    values = _apply_activation(tl.load(source, mask, 0.0).to(tl.float32), ACTIVATION)
    if IS_GATED:
        values *= tl.load(source + SIZE, mask, 0.0).to(tl.float32)
    tl.store(output + row * SIZE + columns, values.to(output.dtype.element_ty), mask)


@triton.jit
def gemv(
    x, weight, bias, norm_weight, output, eps,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`output[:N] = activation(weight @ rms_norm(x) + bias)`, for one row `x` of length K.

    `bias` and `norm_weight` may be None. With IS_GATED, `weight` has N gate rows, then N value
    rows. With ACCUMULATE, the result is added to `output`.
    """
    output_indices = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_output = output_indices < N
    sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    value_sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    sums_of_squares = tl.zeros([1, BLOCK_K], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        mask = is_output[:, None] & (columns < K)
        pointers = weight + output_indices[:, None].to(tl.int64) * K + columns
        weights = tl.load(pointers, mask, 0.0, eviction_policy="evict_first")
        if IS_GATED:
            value_weights = tl.load(pointers + N * K, mask, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
        if norm_weight is not None:
            sums_of_squares += inputs * inputs
            inputs *= tl.load(norm_weight + columns, columns < K, 0.0)
        sums += weights.to(tl.float32) * inputs
        if IS_GATED:
            value_sums += value_weights.to(tl.float32) * inputs

    rstd = 1.0
    if norm_weight is not None:
        rstd = tl.rsqrt(tl.sum(sums_of_squares) / K + eps)
    result = tl.sum(sums, 1) * rstd
    if bias is not None:
        result += tl.load(bias + output_indices, is_output, 0.0).to(tl.float32)
    result = _apply_activation(result, ACTIVATION)
    if IS_GATED:
        values = tl.sum(value_sums, 1) * rstd
        if bias is not None:
            values += tl.load(bias + N + output_indices, is_output, 0.0).to(tl.float32)
        result *= values
    if ACCUMULATE:
        result += tl.load(output + output_indices, is_output, 0.0).to(tl.float32)
    tl.store(output + output_indices, result.to(output.dtype.element_ty), is_output)
