"""Replaces the layers, norms, embedding and LM head of a transformers model with CPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from counterpoint.backends.cpu.activations import ACTIVATIONS
from counterpoint.backends.cpu.kv_cache import CpuKVCache
from counterpoint.backends.cpu.layer import FusedDecoderLayer
from counterpoint.backends.cpu.linear import STORAGE_DTYPES, Linear
from counterpoint.backends.cpu.memory import Arena, free_weights
from counterpoint.backends.cpu.norms import Norm
from counterpoint.backends.cpu.simd import Array
from counterpoint.backends.cpu.target import IS_SUPPORTED
from counterpoint.models.architectures import (
    ARCHITECTURES,
    LinearWeights,
    NormWeights,
    copy_with_layers,
    get_activation_name,
    get_decoder_layers,
    get_final_logit_softcap,
)
from counterpoint.models.causal_lm import CausalLM
from counterpoint.models.config import ModelConfig


def supports_cpu_kernels(hf_config: Any) -> bool:
    return IS_SUPPORTED and get_activation_name(hf_config.get_text_config()) in ACTIVATIONS


def create_cpu_models(
    hf_model: Any, dtypes: Sequence[torch.dtype], kv_dtype: torch.dtype
) -> list[CausalLM]:
    """Return one model for each weight dtype. They share an embedding, and can share a KV cache.

    This frees the weights of `hf_model` layer by layer, so that peak memory holds only one layer
    twice. `hf_model` is unusable afterwards.
    """
    hf_config, decoder = hf_model.config.get_text_config(), hf_model.get_decoder()
    config = ModelConfig.from_config(hf_config)
    arenas = [Arena() for _ in dtypes]

    # An int8 LM head changes too many sampled tokens, so only draft models (`dtypes[1:]`) have one.
    embedding_dtype = torch.float16 if dtypes[0] == torch.int8 else dtypes[0]
    embedding, lm_head = decoder.get_input_embeddings(), hf_model.get_output_embeddings()
    packed_embedding = Linear(LinearWeights(embedding.weight), embedding_dtype, arenas[0])
    packed_heads = []
    for dtype, arena in zip([embedding_dtype, *dtypes[1:]], arenas, strict=True):
        if lm_head.weight is embedding.weight and dtype == embedding_dtype:
            packed_heads.append(packed_embedding)
        else:
            packed_heads.append(Linear(LinearWeights.from_modules(lm_head), dtype, arena))
    free_weights(embedding, lm_head)
    embedding_scale = getattr(embedding, "scalar_embed_scale", 1.0)
    decoder.set_input_embeddings(_PackedEmbedding(packed_embedding, embedding_scale))

    layers_by_model = [nn.ModuleList() for _ in dtypes]
    for index, hf_layer in enumerate(get_decoder_layers(hf_model)):
        weights = ARCHITECTURES[hf_config.model_type].extract_weights(hf_layer, hf_config)
        for layers, dtype, arena in zip(layers_by_model, dtypes, arenas, strict=True):
            layers.append(FusedDecoderLayer(weights, index, dtype, arena))
        free_weights(hf_layer)

    for name, module in decoder.named_children():
        if "Norm" in type(module).__name__:
            setattr(decoder, name, _KernelModule(Norm(NormWeights.from_module(module))))
        elif isinstance(module, nn.Linear):  # OPT's `project_in` and `project_out`
            projection = Linear(LinearWeights.from_modules(module), embedding_dtype, arenas[0])
            setattr(decoder, name, _KernelModule(projection))
        elif isinstance(module, nn.Embedding):  # learned position embeddings
            module.weight.data = module.weight.to(torch.float32, copy=True)

    return [
        CausalLM(
            decoder=copy_with_layers(hf_model, layers),
            lm_head=_CpuLMHead(packed_head),
            logit_softcap=get_final_logit_softcap(hf_model),
            config=config,
            device=torch.device("cpu"),
            weight_bytes=arena.allocated_bytes,
            kv_bytes_per_token=config.kv_elements_per_token * kv_dtype.itemsize,
            create_kv_cache=partial(CpuKVCache, config, STORAGE_DTYPES[kv_dtype]),
        )
        for layers, packed_head, arena in zip(layers_by_model, packed_heads, arenas, strict=True)
    ]


class _KernelModule(nn.Module):
    """Adapts a function of a NumPy array [rows, features] to tensors [1, rows, features]."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._function(x.numpy()[0])[None])


class _PackedEmbedding(nn.Module):
    def __init__(self, linear: Linear, scale: float) -> None:
        super().__init__()
        self._linear = linear
        self._scale = scale

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._linear.get_weight_rows(token_ids.numpy()[0])[None] * self._scale


@dataclass(frozen=True)
class _CpuLMHead:
    linear: Linear

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return torch.from_numpy(self.linear(hidden_states.numpy()))

    def compute_candidate_logits(self, hidden_states: Tensor, token_ids: Tensor) -> Tensor:
        rows = np.arange(len(token_ids)).repeat(token_ids.shape[1])
        columns = token_ids.numpy().ravel()
        logits = self.linear.compute_elements(hidden_states.numpy(), rows, columns)
        return torch.from_numpy(logits.reshape(token_ids.shape))
