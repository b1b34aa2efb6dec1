"""A linear layer whose weights are packed into panels for the GEMM kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterpoint.backends.cpu.activations import ACTIVATIONS
from counterpoint.backends.cpu.gemm import gather_gemm, gemm
from counterpoint.backends.cpu.memory import Arena
from counterpoint.backends.cpu.quantize import (
    GROUP_SIZE,
    INT8,
    INT16,
    QUANT_FORMATS,
    dequantize_weights,
    quantize_activations,
    quantize_weights,
)
from counterpoint.backends.cpu.simd import BFLOAT16, FLOAT16, Array
from counterpoint.backends.cpu.target import IS_ARM, LANES, PANEL_WIDTH
from counterpoint.errors import StartupError
from counterpoint.models.architectures import LinearWeights

# The NumPy dtype that the kernels dispatch on, for each weight dtype.
STORAGE_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16.storage_dtype,
    torch.int8: INT8.storage_dtype,
}
# The weight dtype for `--weights fp16`. On x86, int16 has twice the arithmetic throughput of
# floats, and about the quantization error of fp16.
HALF_PRECISION_DTYPE = torch.float16 if IS_ARM else torch.int16
_FLOAT16_MAX = torch.finfo(torch.float16).max
_PACKING_CHUNK_SIZE = 512  # output features; small enough for the temporaries to stay in cache


def _view_as_storage(tensor: Tensor) -> Array:
    """Return a NumPy view of `tensor` with its dtype from STORAGE_DTYPES."""
    bits = tensor.view(torch.int16) if tensor.dtype.itemsize == 2 else tensor
    return bits.numpy().view(STORAGE_DTYPES[tensor.dtype])


class Linear:
    """`activation(x @ weight.T + bias)`. Arithmetic is float32 unless the weights are integers.

    If `is_gated`, the first half of the outputs is activated and multiplies the second half.
    """

    def __init__(
        self,
        source: LinearWeights,
        dtype: torch.dtype,
        arena: Arena,
        activation: str = "linear",
        is_gated: bool = False,
    ) -> None:
        self.dtype = dtype
        self._quant_format = QUANT_FORMATS.get(STORAGE_DTYPES[dtype])
        self._activation = ACTIVATIONS[activation]
        self._is_gated = is_gated
        self._out_features = len(source.weight) >> is_gated
        self._in_features = source.weight.shape[1]

        source_rows = _get_packing_order(self._out_features, is_gated)
        packed_k = self._in_features
        if self._quant_format:
            packed_k = -(-self._in_features // GROUP_SIZE) * self._quant_format.words_per_group
        shape = (len(source_rows) // PANEL_WIDTH, packed_k, PANEL_WIDTH)
        self._panels = arena.allocate_zeros(shape, STORAGE_DTYPES[dtype])
        scales, biases = np.ones((2, len(source_rows)), np.float32)
        biases[:] = 0 if source.bias is None else source.bias[source_rows].float().numpy()
        for start in range(0, len(source_rows), _PACKING_CHUNK_SIZE):
            chunk = slice(start, start + _PACKING_CHUNK_SIZE)
            weight = source.weight[source_rows[chunk]]
            converts_to_fp16 = dtype == torch.float16 and weight.dtype != torch.float16
            if converts_to_fp16 and weight.abs().max() > _FLOAT16_MAX:
                raise StartupError("This model has weights too large for fp16: use --weights auto.")
            if self._quant_format:
                packed, scales[chunk] = quantize_weights(weight.float().numpy(), self._quant_format)
            else:
                packed = _view_as_storage(weight.to(dtype))
            panels = packed.reshape(-1, PANEL_WIDTH, packed_k).transpose(0, 2, 1)
            self._panels[start // PANEL_WIDTH :][: len(panels)] = panels
        self._scale_bias = np.stack(
            [scales.reshape(-1, PANEL_WIDTH), biases.reshape(-1, PANEL_WIDTH)], axis=1
        )

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        """Map [rows, in_features] to [rows, out_features]. Add to `residual` in place, if given."""
        out = np.empty((len(x), self._out_features), np.float32) if residual is None else residual
        gemm(
            self._prepare_inputs(x), self._panels, self._scale_bias, out, self._activation,
            self._is_gated, residual is not None,
        )  # fmt: skip
        return out

    def compute_elements(self, x: Array, rows: Array, columns: Array) -> Array:
        """Return `self(x)[rows, columns]`, reading only the panels that hold those columns.

        Each element reads a whole panel, so above two elements per panel this runs the full GEMM.
        """
        if len(columns) > 2 * len(self._panels):
            elements: Array = self(x)[rows, columns]
            return elements
        out = np.empty(len(rows), np.float32)
        gather_gemm(self._prepare_inputs(x), self._panels, self._scale_bias, rows, columns, out)
        return out

    def get_weight_rows(self, indices: Array) -> Tensor:
        """Return `weight[indices]` as float32, for an embedding that is tied to the LM head."""
        panel, offset = np.divmod(indices, PANEL_WIDTH)
        packed_rows = np.ascontiguousarray(self._panels[panel, :, offset])
        if self._quant_format:
            dequantized = dequantize_weights(packed_rows, self._scale_bias[panel, 0, offset])
            return torch.from_numpy(dequantized[:, : self._in_features])
        return torch.from_numpy(packed_rows).view(self.dtype).float()

    def _prepare_inputs(self, x: Array) -> Array:
        return quantize_activations(x, self._quant_format) if self._quant_format else x


def _get_packing_order(out_features: int, is_gated: bool) -> Tensor:
    """Return the weight's row index for each packed column. Padding repeats the last row."""
    num_padded = out_features + -out_features % (PANEL_WIDTH >> is_gated)
    order = torch.arange(num_padded).clamp(max=out_features - 1)
    if is_gated:
        order = torch.cat([order.view(-1, LANES), order.view(-1, LANES) + out_features], dim=1)
    return order.flatten()
