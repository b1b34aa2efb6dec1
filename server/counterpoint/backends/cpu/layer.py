"""A decoder layer as a few kernel calls, in place of transformers' implementation."""

import sys

import numpy as np
import torch
from torch import Tensor, nn

from counterpoint.backends.cpu.attention import paged_attention
from counterpoint.backends.cpu.kv_cache import AttentionMetadata
from counterpoint.backends.cpu.linear import Linear
from counterpoint.backends.cpu.memory import Arena
from counterpoint.backends.cpu.norms import Norm
from counterpoint.backends.cpu.simd import Array
from counterpoint.models.architectures import DecoderLayerWeights

_NO_ROPE = np.empty((0, 0), np.float32)
_NO_QK_NORMS = np.empty((0, 2, 0), np.float32)


class FusedDecoderLayer(nn.Module):
    def __init__(
        self, weights: DecoderLayerWeights, index: int, dtype: torch.dtype, arena: Arena
    ) -> None:
        super().__init__()
        self._index = index
        self._attention_norm = Norm(weights.attention_norm)
        self._mlp_norm = Norm(weights.mlp_norm)
        self._qkv_proj = Linear(weights.qkv_proj, dtype, arena)
        self._o_proj = Linear(weights.o_proj, dtype, arena)
        self._up_proj = Linear(weights.up_proj, dtype, arena, weights.activation, weights.is_gated)
        self._down_proj = Linear(weights.down_proj, dtype, arena)
        post_norms = [Norm(norm) for norm in weights.post_norms or ()]
        self._post_attention_norm = post_norms[0] if post_norms else None
        self._post_mlp_norm = post_norms[1] if post_norms else None
        self._use_parallel_residual = weights.use_parallel_residual
        self._is_pre_norm = weights.is_pre_norm
        self._query_size = weights.o_proj.weight.shape[1]
        qk_norms = [Norm(norm) for norm in weights.qk_norms or ()]
        # The arguments of `paged_attention` from `qk_norms` to `softcap`.
        self._attention_params = (
            np.stack([norm.weight_bias for norm in qk_norms]) if qk_norms else _NO_QK_NORMS,
            qk_norms[0].eps if qk_norms else 0.0,
            float(weights.scale),
            weights.sliding_window or sys.maxsize,
            float(weights.softcap or 0),
        )

    def forward(
        self,
        hidden_states: Tensor,  # [1, rows, hidden size]; updated in place
        *_: object,
        paged: AttentionMetadata,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **__: object,
    ) -> Tensor:
        x = hidden_states.numpy()[0]
        attention_input = self._attention_norm(x) if self._is_pre_norm else x
        attention_output = self._compute_attention(attention_input, paged, position_embeddings)
        if self._index == len(paged.key_cache) - 1:  # no later layer reads the other rows
            rows = paged.logits_indices
            x[rows] = self._apply_o_proj_and_mlp(x[rows], attention_output[rows])
        else:
            self._apply_o_proj_and_mlp(x, attention_output)
        return hidden_states

    __call__ = forward  # skips nn.Module's check for hooks, which takes 1% of a forward pass

    def _apply_o_proj_and_mlp(self, x: Array, attention_output: Array) -> Array:
        """Update the residual stream `x` in place, and return it."""
        mlp_input = self._mlp_norm(x) if self._use_parallel_residual else None
        _add_to_residual(x, self._o_proj, attention_output, self._post_attention_norm)
        if not self._is_pre_norm:
            mlp_input = x[:] = self._attention_norm(x)
        intermediate = self._up_proj(self._mlp_norm(x) if mlp_input is None else mlp_input)
        _add_to_residual(x, self._down_proj, intermediate, self._post_mlp_norm)
        if not self._is_pre_norm:
            x[:] = self._mlp_norm(x)
        return x

    def _compute_attention(
        self, x: Array, metadata: AttentionMetadata, rotary: tuple[Tensor, Tensor] | None
    ) -> Array:
        cos = sin = _NO_ROPE
        if rotary:
            cos, sin = rotary[0].numpy()[0], rotary[1].numpy()[0]
        out = np.empty((len(x), self._query_size), np.float32)
        paged_attention(
            self._qkv_proj(x), metadata.key_cache, metadata.value_cache, self._index,
            metadata.row_metadata, metadata.block_tables, metadata.chunk_starts,
            metadata.has_cross_chunk_dependency, cos, sin, *self._attention_params,
            metadata.workspace, out,
        )  # fmt: skip
        return out


def _add_to_residual(residual: Array, linear: Linear, x: Array, post_norm: Norm | None) -> None:
    if post_norm:
        residual += post_norm(linear(x))
    else:
        linear(x, residual)
