"""A decoder layer as a few kernel launches, in place of transformers' implementation."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from counterpoint.backends.cuda import layer_kernels as kernels
from counterpoint.backends.cuda.attention import AttentionParams, PagedAttention
from counterpoint.models.architectures import DecoderLayerWeights, LinearWeights, NormWeights

# The kernels' name for each activation in transformers' configs.
ACTIVATIONS = {
    "linear": "identity",
    "relu": "relu",
    "gelu": "gelu",
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_ACTIVATION_BLOCK = 2048


def apply_norm(x: Tensor, norm: NormWeights) -> Tensor:
    output, size = torch.empty_like(x), x.shape[1]
    block = next_power_of_2(size)
    kernels.normalize_rows[(len(x),)](
        x, norm.weight, norm.bias, output, norm.eps, size, norm.is_layer_norm, block,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return output


def select_gemv_config(weight: Tensor, is_gated: bool) -> tuple[int, int, int]:
    """Return BLOCK_N, BLOCK_K and num_warps."""
    if weight.is_cpu:  # Triton's interpreter: its time is proportional to the number of programs
        return 64, 32, 4
    return (2 if is_gated else 4), min(1024, next_power_of_2(weight.shape[1])), 4


@dataclass(frozen=True)
class FusedLinear:
    """`activation(linear(norm(x)))`. If `is_gated`, the first half of the outputs are the gates."""

    linear: LinearWeights
    norm: NormWeights | None = None
    activation: str = "identity"
    is_gated: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """If `residual` is given, add the result to it in place, with no activation."""
        if len(x) == 1:
            return self._run_gemv(x, residual)
        weight, bias = self.linear.weight, self.linear.bias
        if self.norm:
            x = apply_norm(x, self.norm)
        if residual is not None:
            if bias is None:
                return residual.addmm_(x, weight.T)
            return residual.add_(nn.functional.linear(x, weight, bias))
        x = nn.functional.linear(x, weight, bias)
        if self.activation == "identity" and not self.is_gated:
            return x
        size = x.shape[1] // 2 if self.is_gated else x.shape[1]
        output = x.new_empty((len(x), size))
        kernels.activate_rows[len(x), cdiv(size, _ACTIVATION_BLOCK)](
            x, output, size, self.activation, self.is_gated, _ACTIVATION_BLOCK,
        )  # fmt: skip
        return output

    def _run_gemv(self, x: Tensor, residual: Tensor | None) -> Tensor:
        weight, norm = self.linear.weight, self.norm
        if norm and norm.is_layer_norm:  # the kernel fuses only RMSNorm
            x, norm = apply_norm(x, norm), None
        size = len(weight) // 2 if self.is_gated else len(weight)
        output = x.new_empty((1, size)) if residual is None else residual
        block_n, block_k, num_warps = select_gemv_config(weight, self.is_gated)
        kernels.gemv[(cdiv(size, block_n),)](
            x, weight, self.linear.bias, norm.weight if norm else None, output,
            norm.eps if norm else 0.0, size, weight.shape[1], self.activation, self.is_gated,
            residual is not None, block_n, block_k, num_warps=num_warps,
        )  # fmt: skip
        return output


class FusedDecoderLayer(nn.Module):
    """A pre-norm decoder layer that runs attention and then the MLP, with no parallel residual."""

    def __init__(self, weights: DecoderLayerWeights, index: int) -> None:
        super().__init__()
        self._index = index
        self._qkv_proj = FusedLinear(weights.qkv_proj, weights.attention_norm)
        self._o_proj = FusedLinear(weights.o_proj)
        activation = ACTIVATIONS[weights.activation]
        self._up_proj = FusedLinear(weights.up_proj, weights.mlp_norm, activation, weights.is_gated)
        self._down_proj = FusedLinear(weights.down_proj)
        self._post_norms = weights.post_norms or (None, None)
        self._attention_params = AttentionParams(
            weights.scale, weights.sliding_window, weights.softcap
        )
        if weights.qk_norms:
            self._attention_params = self._attention_params._replace(
                head_norm_weights=torch.stack([norm.weight for norm in weights.qk_norms]),
                head_norm_eps=weights.qk_norms[0].eps,
            )

    def forward(
        self,
        hidden_states: Tensor,  # [1, rows, hidden size]; updated in place
        *_: object,
        paged: PagedAttention,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **__: object,
    ) -> Tensor:
        x = hidden_states[0]
        qkv = self._qkv_proj(x)
        attention_output = paged.attend_packed(
            self._index, qkv, self._attention_params, position_embeddings
        )
        _add_to_residual(x, self._o_proj, attention_output.flatten(1), self._post_norms[0])
        _add_to_residual(x, self._down_proj, self._up_proj(x), self._post_norms[1])
        return hidden_states


def _add_to_residual(
    residual: Tensor, linear: FusedLinear, x: Tensor, post_norm: NormWeights | None
) -> None:
    if post_norm:
        residual += apply_norm(linear(x), post_norm)
    else:
        linear(x, residual)
