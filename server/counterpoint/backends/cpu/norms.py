"""LayerNorm and RMSNorm."""

import math

import numpy as np
from numba import prange

from counterpoint.backends.cpu.simd import (
    Address,
    Array,
    fma,
    get_address,
    load,
    mask_lanes,
    reduce_sum,
    splat,
    store,
)
from counterpoint.backends.cpu.target import LANES, kernel, parallel_kernel
from counterpoint.models.architectures import NormWeights


class Norm:
    def __init__(self, weights: NormWeights) -> None:
        self.weight_bias = np.stack([weights.weight.numpy(), weights.bias.numpy()])
        self.eps = weights.eps
        self._is_layer_norm = weights.is_layer_norm

    def __call__(self, x: Array) -> Array:
        out = np.empty_like(x)
        _normalize_rows(x, self.weight_bias, self.eps, self._is_layer_norm, out)
        return out


@parallel_kernel
def _normalize_rows(
    x: Array, weight_bias: Array, eps: float, is_layer_norm: bool, out: Array
) -> None:
    for row in prange(len(x)):
        _normalize_row(x, row, weight_bias, eps, is_layer_norm, out)


@kernel
def _normalize_row(
    x: Array, row: int, weight_bias: Array, eps: float, is_layer_norm: bool, out: Array
) -> None:
    apply_norm(
        get_address(x, row), x.shape[1], get_address(weight_bias), eps, is_layer_norm,
        get_address(out, row),
    )  # fmt: skip


@kernel
def apply_norm(
    x: Address, size: int, weight_bias: Address, eps: float, is_layer_norm: bool, out: Address
) -> None:
    """Normalize `x[:size]` into `out`, which may alias `x`.

    `weight_bias` holds `size` weights, then `size` biases.
    """
    sums = splat(0.0)
    for i in range(0, size if is_layer_norm else 0, LANES):
        sums = sums + load(x, i, size - i)
    mean = reduce_sum(sums) / size
    squares = splat(0.0)
    for i in range(0, size, LANES):
        deviation = mask_lanes(load(x, i, size - i) - mean, size - i)
        squares = fma(deviation, deviation, squares)
    scale = 1 / math.sqrt(reduce_sum(squares) / size + eps)
    for i in range(0, size, LANES):
        weight = load(weight_bias, i, size - i)
        bias = load(weight_bias, size + i, size - i)
        store(out, i, fma((load(x, i, size - i) - mean) * scale, weight, bias), size - i)
