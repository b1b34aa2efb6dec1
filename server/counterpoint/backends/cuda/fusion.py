"""Fuses the operations of a loaded model's decoder layers, with Triton or `torch.compile`."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from counterpoint.backends.cuda.layers import ACTIVATIONS, FusedDecoderLayer
from counterpoint.models.architectures import (
    ARCHITECTURES,
    DecoderLayerWeights,
    LinearWeights,
    copy_with_layers,
    get_decoder_layers,
)

# Layers share their compiled code, but each model, layer type and row count (one, or several)
# needs its own variant. Past torch's default limit of 8, a layer would run uncompiled.
_RECOMPILE_LIMIT = 64


def create_fused_decoder(hf_model: Any) -> nn.Module | None:
    """Return a decoder with `FusedDecoderLayer`s, or None if they cannot express this model.

    It shares its weights with `hf_model`, which stays usable.
    """
    config = hf_model.config.get_text_config()
    fused_layers = nn.ModuleList()
    for index, layer in enumerate(get_decoder_layers(hf_model)):
        weights = ARCHITECTURES[config.model_type].extract_weights(layer, config)
        if not _is_fusable(weights):
            return None
        linears: dict[str, Any] = {
            name: _share_weights(getattr(weights, name))
            for name in ("qkv_proj", "o_proj", "up_proj", "down_proj")
        }
        fused_layers.append(FusedDecoderLayer(replace(weights, **linears), index))
    return copy_with_layers(hf_model, fused_layers)


def _is_fusable(weights: DecoderLayerWeights) -> bool:
    is_sequential_pre_norm = weights.is_pre_norm and not weights.use_parallel_residual
    can_share_weights = bool(weights.qkv_proj.modules)
    return is_sequential_pre_norm and can_share_weights and weights.activation in ACTIVATIONS


def _share_weights(linear: LinearWeights) -> LinearWeights:
    """Make `linear.weight` row-major, and each source module's weight a slice of it."""
    weight, start = linear.weight.contiguous(), 0
    for module in linear.modules:
        is_transposed = isinstance(module, Conv1D)
        end = start + module.weight.shape[is_transposed]
        module.weight.data = weight[start:end].T if is_transposed else weight[start:end]
        start = end
    return replace(linear, weight=weight)


def compile_layers(hf_model: Any, backend: Any = "inductor") -> None:
    """Fuse transformers' own layers with `torch.compile`, on their first call."""
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.specialize_float = True  # otherwise a norm's epsilon is a host tensor
    for layer in get_decoder_layers(hf_model):
        layer.compile(backend=backend, dynamic=True)
