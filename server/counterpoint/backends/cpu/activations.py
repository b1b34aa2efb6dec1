"""Activation functions over one SIMD vector."""

from counterpoint.backends.cpu.simd import Vector, exp, fma, select_if_less, splat
from counterpoint.backends.cpu.target import kernel

IDENTITY, RELU, SILU, GELU_TANH, GELU = range(5)

# The kernels' id for each activation name in transformers' configs.
ACTIVATIONS = {
    "linear": IDENTITY,
    "relu": RELU,
    "silu": SILU,
    "swish": SILU,
    "gelu_new": GELU_TANH,
    "gelu_fast": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "gelu": GELU,
}


@kernel
def apply_activation(x: Vector, activation: int) -> Vector:
    if activation == IDENTITY:
        return x
    if activation == RELU:
        return select_if_less(x, 0.0, 0.0, x)
    if activation == GELU:
        return x * _compute_normal_cdf(x)
    # SiLU and tanh GELU are both x * sigmoid(-factor * x), as (1 + tanh(u)) / 2 = sigmoid(2u).
    factor = splat(-1.0) if activation == SILU else fma(x * x, -0.0713548162726, -1.5957691216057)
    return x / (1.0 + exp(x * factor))


@kernel
def tanh(x: Vector) -> Vector:
    # Use the Taylor series near 0, where the exp form has a cancellation error that a large
    # softcap would amplify.
    square = x * x
    series = splat(62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = fma(series, square, coefficient)
    return select_if_less(square, 0.09, x * series, 1.0 - 2.0 / (exp(x + x) + 1.0))


@kernel
def _compute_normal_cdf(x: Vector) -> Vector:
    """Use Abramowitz and Stegun's formula 7.1.26 for erf. The error is within 1e-7."""
    t = 1.0 / fma(select_if_less(x, 0.0, 0.0 - x, x), 0.3275911 * 0.5**0.5, 1.0)
    series = splat(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0):
        series = fma(series, t, coefficient)
    tail_prob = series * exp(x * x * -0.5) * 0.5
    return select_if_less(x, 0.0, tail_prob, 1.0 - tail_prob)
