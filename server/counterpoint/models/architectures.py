"""The supported architectures, and how to extract the weights of each one's decoder layer.

transformers' model class runs everything outside the decoder layers. The backends replace each
layer with a fused one, built from a `DecoderLayerWeights`, which is the same for all architectures.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class LinearWeights:
    weight: Tensor  # [out features, in features]
    bias: Tensor | None = None
    modules: tuple[Any, ...] = ()  # the linear modules whose rows `weight` holds, in order

    @staticmethod
    def from_modules(*modules: Any) -> "LinearWeights":
        """Concatenate linear `modules` along their output features."""
        weights = [
            module.weight.T if isinstance(module, Conv1D) else module.weight for module in modules
        ]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
        return LinearWeights(weight, bias, modules)


@dataclass(frozen=True)
class NormWeights:
    weight: Tensor  # float32
    bias: Tensor
    eps: float
    is_layer_norm: bool  # otherwise RMSNorm

    @staticmethod
    def from_module(module: Any) -> "NormWeights":
        if isinstance(module, nn.LayerNorm):
            ones = torch.ones(module.normalized_shape)
            weight = ones if module.weight is None else module.weight.float()
            bias = torch.zeros_like(weight) if module.bias is None else module.bias.float()
            return NormWeights(weight, bias, module.eps, is_layer_norm=True)
        weight = module.weight.float()
        bias = torch.zeros_like(weight)
        if type(module).__name__.startswith("Gemma"):  # Gemma stores `weight - 1`
            return NormWeights(1 + weight, bias, module.eps, is_layer_norm=False)
        return NormWeights(weight, bias, module.variance_epsilon, is_layer_norm=False)


@dataclass(frozen=True)
class DecoderLayerWeights:
    """The weights and settings of a layer. With the default settings, it computes:

    x += o_proj(attention(qkv_proj(attention_norm(x))))
    x += down_proj(activation(up_proj(mlp_norm(x))))
    """

    attention_norm: NormWeights
    qkv_proj: LinearWeights  # all query heads, then the key heads, then the value heads
    scale: float  # of the attention scores
    o_proj: LinearWeights
    mlp_norm: NormWeights
    up_proj: LinearWeights
    activation: str
    down_proj: LinearWeights
    is_gated: bool = False  # `up_proj` holds the gate projection, then the up projection
    sliding_window: int | None = None
    softcap: float | None = None  # of the attention scores
    qk_norms: tuple[NormWeights, NormWeights] | None = None  # for each head, before RoPE
    post_norms: tuple[NormWeights, NormWeights] | None = None  # after `o_proj` and `down_proj`
    use_parallel_residual: bool = False  # attention and the MLP both read the layer's input
    is_pre_norm: bool = True  # otherwise each norm is applied after its residual addition


def _extract_gpt2_weights(layer: Any, config: Any) -> DecoderLayerWeights:
    return DecoderLayerWeights(
        attention_norm=NormWeights.from_module(layer.ln_1),
        qkv_proj=LinearWeights.from_modules(layer.attn.c_attn),
        scale=layer.attn.scaling,
        o_proj=LinearWeights.from_modules(layer.attn.c_proj),
        mlp_norm=NormWeights.from_module(layer.ln_2),
        up_proj=LinearWeights.from_modules(layer.mlp.c_fc),
        activation=get_activation_name(config),
        down_proj=LinearWeights.from_modules(layer.mlp.c_proj),
    )


def _extract_opt_weights(layer: Any, config: Any) -> DecoderLayerWeights:
    attention = layer.self_attn
    return DecoderLayerWeights(
        attention_norm=NormWeights.from_module(layer.self_attn_layer_norm),
        qkv_proj=LinearWeights.from_modules(attention.q_proj, attention.k_proj, attention.v_proj),
        scale=attention.scaling,
        o_proj=LinearWeights.from_modules(attention.out_proj),
        mlp_norm=NormWeights.from_module(layer.final_layer_norm),
        up_proj=LinearWeights.from_modules(layer.fc1),
        activation=get_activation_name(config),
        down_proj=LinearWeights.from_modules(layer.fc2),
        is_pre_norm=layer.do_layer_norm_before,
    )


def _extract_gpt_neox_weights(layer: Any, config: Any) -> DecoderLayerWeights:
    attention = layer.attention
    # The checkpoint's rows are [head, 3 (query, key, value), head dim]. Swap the first two axes.
    interleaved = LinearWeights.from_modules(attention.query_key_value)
    order = torch.arange(len(interleaved.weight)).view(-1, 3, attention.head_size)
    order = order.transpose(0, 1).flatten()
    qkv_bias = None if interleaved.bias is None else interleaved.bias[order]
    return DecoderLayerWeights(
        attention_norm=NormWeights.from_module(layer.input_layernorm),
        qkv_proj=LinearWeights(interleaved.weight[order], qkv_bias),
        scale=attention.scaling,
        o_proj=LinearWeights.from_modules(attention.dense),
        mlp_norm=NormWeights.from_module(layer.post_attention_layernorm),
        up_proj=LinearWeights.from_modules(layer.mlp.dense_h_to_4h),
        activation=get_activation_name(config),
        down_proj=LinearWeights.from_modules(layer.mlp.dense_4h_to_h),
        use_parallel_residual=layer.use_parallel_residual,
    )


def _extract_llama_weights(layer: Any, config: Any) -> DecoderLayerWeights:
    """Also covers the architectures that differ from Llama only in optional modules."""
    attention, mlp = layer.self_attn, layer.mlp
    mlp_norm = NormWeights.from_module(layer.post_attention_layernorm)
    post_norms = qk_norms = None
    if hasattr(layer, "pre_feedforward_layernorm"):
        # In Gemma, `post_attention_layernorm` normalizes attention's output, not the MLP's input.
        post_norms = mlp_norm, NormWeights.from_module(layer.post_feedforward_layernorm)
        mlp_norm = NormWeights.from_module(layer.pre_feedforward_layernorm)
    if hasattr(attention, "q_norm"):
        query_norm = NormWeights.from_module(attention.q_norm)
        qk_norms = query_norm, NormWeights.from_module(attention.k_norm)
    # Qwen and Gemma set the sliding window per layer, Mistral and Phi-3 per model. Llama has none.
    model_window = config.sliding_window if config.model_type in ("mistral", "phi3") else None
    return DecoderLayerWeights(
        attention_norm=NormWeights.from_module(layer.input_layernorm),
        qkv_proj=_merge_projections(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        scale=attention.scaling,
        o_proj=LinearWeights.from_modules(attention.o_proj),
        mlp_norm=mlp_norm,
        up_proj=_merge_projections(mlp, "gate_up_proj", "gate_proj", "up_proj"),
        activation=get_activation_name(config),
        down_proj=LinearWeights.from_modules(mlp.down_proj),
        is_gated=True,
        sliding_window=getattr(attention, "sliding_window", model_window),
        # Gemma 3 has this attribute too, but does not apply it.
        softcap=attention.attn_logit_softcapping if config.model_type == "gemma2" else None,
        qk_norms=qk_norms,
        post_norms=post_norms,
    )


def _merge_projections(parent: nn.Module, *names: str) -> LinearWeights:
    """Concatenate the linear modules among `names` that `parent` has."""
    modules = [getattr(parent, name) for name in names if hasattr(parent, name)]
    return LinearWeights.from_modules(*modules)


@dataclass(frozen=True)
class Architecture:
    """An architecture's weight extractor, and the config keys that its model class reads.

    The keys are explicit because a converted checkpoint's config may have unused ones.
    """

    extract_weights: Callable[[Any, Any], DecoderLayerWeights]  # from a layer and the text config
    activation_key: str = "hidden_act"
    # Whether the model class reads the config keys `num_key_value_heads` and `head_dim`.
    reads_kv_heads_and_head_dim: bool = True


_LLAMA = Architecture(_extract_llama_weights)
_GEMMA = Architecture(_extract_llama_weights, "hidden_activation")
# Keyed by the `model_type` of the text model.
ARCHITECTURES = {
    "gpt2": Architecture(
        _extract_gpt2_weights, "activation_function", reads_kv_heads_and_head_dim=False
    ),
    "opt": Architecture(
        _extract_opt_weights, "activation_function", reads_kv_heads_and_head_dim=False
    ),
    "gpt_neox": Architecture(_extract_gpt_neox_weights, reads_kv_heads_and_head_dim=False),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
}


def get_activation_name(config: Any) -> str:
    return str(getattr(config, ARCHITECTURES[config.model_type].activation_key))


def get_decoder_layers(hf_model: Any) -> nn.ModuleList:
    children = hf_model.get_decoder().children()
    return next(child for child in children if isinstance(child, nn.ModuleList))


def copy_with_layers(hf_model: Any, layers: nn.ModuleList) -> nn.Module:
    """Return a shallow copy of the model's decoder that runs `layers` in place of its own."""
    decoder: nn.Module = copy.copy(hf_model.get_decoder())
    original = get_decoder_layers(hf_model)
    decoder._modules = {
        name: layers if child is original else child for name, child in decoder._modules.items()
    }
    return decoder


def get_final_logit_softcap(hf_model: Any) -> float | None:
    """Only Gemma's text-only classes apply `final_logit_softcapping`. Other classes ignore it."""
    has_softcap = hf_model.config.model_type in ("gemma2", "gemma3_text")
    return hf_model.config.final_logit_softcapping if has_softcap else None
