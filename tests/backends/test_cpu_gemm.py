"""The CPU GEMM matches torch's, at sizes that exceed a tile, BLOCK_M and BLOCK_K_BYTES."""

import pytest
import torch
from torch.nn import functional

from counterpoint.backends.cpu.linear import Linear
from counterpoint.backends.cpu.memory import Arena
from counterpoint.models.architectures import LinearWeights

NUM_ROWS, IN_FEATURES, OUT_FEATURES = 101, 1100, 150


@pytest.fixture
def operands():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn((NUM_ROWS, IN_FEATURES), generator=generator)
    weight = torch.randn((OUT_FEATURES, IN_FEATURES), generator=generator)
    bias = torch.randn((OUT_FEATURES,), generator=generator)
    return x, weight / IN_FEATURES**0.5, bias


def run_linear(linear, x):
    """Return `linear(x)`, after asserting that smaller batches give bit-identical rows."""
    output = linear(x.numpy())
    for num_rows in range(1, 14):
        assert (linear(x[:num_rows].numpy()) == output[:num_rows]).all()
    return torch.from_numpy(output)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_float_gemm_rounds_only_the_weights(operands, dtype):
    x, weight, bias = operands
    linear = Linear(LinearWeights(weight, bias), dtype, Arena(), "silu", is_gated=True)
    gate, up = functional.linear(x, weight.to(dtype).float(), bias).chunk(2, dim=1)
    torch.testing.assert_close(run_linear(linear, x), functional.silu(gate) * up, atol=1e-4, rtol=0)


@pytest.mark.parametrize("outlier_scale", [1, 30])
def test_int16_gemm_error_is_comparable_to_fp16(operands, outlier_scale):
    x, weight, bias = operands
    x[:, 7] *= outlier_scale
    expected = functional.linear(x.double(), weight.double(), bias.double())
    fp16_error = functional.linear(x.half().float(), weight.half().float(), bias) - expected
    error = run_linear(Linear(LinearWeights(weight, bias), torch.int16, Arena()), x) - expected
    assert error.norm() < 1.2 * fp16_error.norm()


def test_int16_accumulator_does_not_overflow_at_qmax():
    one_hot = torch.eye(1, 64)  # after the Hadamard transform, every element quantizes to qmax
    linear = Linear(LinearWeights(torch.cat([one_hot, -one_hot])), torch.int16, Arena())
    assert linear(one_hot.numpy())[0] == pytest.approx([1, -1], abs=1e-5)


def test_get_weight_rows_dequantizes_the_selected_rows(operands):
    _, weight, _ = operands
    indices = torch.tensor([149, 0, 64, 0])
    rows = Linear(LinearWeights(weight), torch.int16, Arena()).get_weight_rows(indices.numpy())
    torch.testing.assert_close(rows, weight[indices], atol=3e-5, rtol=0)


def test_int8_gemm_error_is_small_with_activation_outliers(operands):
    x, weight, bias = operands
    # As in real models, an input feature with very large activations has small weights.
    x[:, 7] *= 100
    weight[:, 7] /= 100
    expected = functional.linear(x, weight, bias)
    error = run_linear(Linear(LinearWeights(weight, bias), torch.int8, Arena()), x) - expected
    assert error.norm() < 0.03 * expected.norm()
