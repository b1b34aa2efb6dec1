"""Runs a decoder on the Triton kernels, from a CUDA graph wherever the batch allows."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from counterpoint.backends.cuda import layout
from counterpoint.backends.cuda.attention import (
    AttentionConfig,
    PagedAttention,
    get_device_limits,
    select_attention_config,
)
from counterpoint.backends.cuda.fusion import compile_layers, create_fused_decoder
from counterpoint.backends.cuda.graphs import ForwardFn, create_graph_recorder
from counterpoint.backends.cuda.transfer import copy_to_device, pin_array, use_device
from counterpoint.backends.reference import ReferenceKVCache, create_reference_model
from counterpoint.models.batch import ForwardBatch, SequenceInput
from counterpoint.models.causal_lm import CausalLM, KVCache

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# A graph has only decode tiles. They are small and each reads its whole context, so a batch whose
# prefill chunks have more query-key pairs than this runs without a graph.
_MAX_GRAPH_PREFILL_PAIRS = 512 * 1024
_MAX_NUM_BATCHED_TOKENS = 2048

# Called before the forward pass, with the device's copy of the array from `layout.pack_metadata`.
MetadataHook = Callable[[Tensor], None]


@dataclass(frozen=True)
class CudaCausalLM(CausalLM):
    graph_sizes: Sequence[int] = ()

    def forward(self, inputs: Sequence[SequenceInput], kv_cache: KVCache) -> Tensor:
        assert isinstance(kv_cache, CudaKVCache)
        batch = ForwardBatch.pack(inputs)
        with use_device(self.device):
            hidden = kv_cache.run_forward(batch)
        return hidden.index_select(0, copy_to_device(batch.logits_indices, hidden.device))

    def capture_graphs(self, kv_cache: KVCache) -> None:
        assert isinstance(kv_cache, CudaKVCache)
        with use_device(self.device):
            kv_cache.capture_graphs(self.graph_sizes)


def create_cuda_model(hf_model: Any, graph_sizes: Sequence[int] = GRAPH_SIZES) -> CudaCausalLM:
    """Return a model that shares its weights with `hf_model`, which stays usable."""
    reference = create_reference_model(hf_model)
    # GPT-2 would search `input_ids` for the pad token, which synchronizes with the host.
    hf_model.config.pad_token_id = None
    for module in reference.decoder.modules():
        # Dynamic RoPE types read positions on the host to rescale their frequencies. No position
        # below `max_model_len` triggers that, so the default type gives the same result.
        if rope_type := getattr(module, "rope_type", None):
            vars(module)["rope_type"] = _get_static_rope_type(rope_type)

    decoder = reference.decoder
    if len({weight.device for weight in hf_model.parameters()}) > 1:
        graph_sizes = ()  # a graph holds the work of one device
    elif fused_decoder := create_fused_decoder(hf_model):
        decoder = fused_decoder
    elif hf_model.device.type == "cuda":
        compile_layers(hf_model)

    devices = reference.layer_devices
    limits = min(map(get_device_limits, devices))
    attention_config = select_attention_config(reference.config, hf_model.dtype, limits)
    overrides: dict[str, Any] = {
        "create_kv_cache": partial(CudaKVCache, decoder, attention_config, hf_model.dtype, devices),
        "max_num_batched_tokens": _MAX_NUM_BATCHED_TOKENS,
        "uses_cuda_backend": True,
    }
    return CudaCausalLM(**vars(reference) | overrides, graph_sizes=graph_sizes)


def _get_static_rope_type(rope_type: Any) -> Any:
    if isinstance(rope_type, dict):  # Gemma 3 has one for each layer type
        return {name: _get_static_rope_type(value) for name, value in rope_type.items()}
    return "default" if rope_type in ("dynamic", "longrope") else rope_type


class CudaKVCache(ReferenceKVCache):
    """A model's KV cache and its CUDA graphs, which hold the cache's address."""

    def __init__(
        self, decoder: nn.Module, attention_config: AttentionConfig, dtype: torch.dtype,
        devices: Sequence[torch.device], num_blocks: int, block_size: int,
    ) -> None:  # fmt: skip
        super().__init__(attention_config.model_config, dtype, devices, num_blocks, block_size)
        self._decoder = decoder
        self._attention_config = attention_config
        self._device = devices[0]
        self._graph_sizes: list[int] = []
        self._replay_fns: dict[int, ForwardFn] = {}
        self._static_metadata = torch.empty(0)

    def capture_graphs(self, sizes: Sequence[int]) -> None:
        if not sizes:
            return
        gc.collect()  # a graph that is collected during a capture would invalidate the capture
        recorder = create_graph_recorder(self._device)
        max_blocks = -(-self._attention_config.model_config.max_model_len // self._block_size)
        capacity = max(sizes) * (layout.NUM_FIELDS + layout.MAX_DECODE_QUERY_LENGTH + max_blocks)
        self._static_metadata = torch.empty(capacity, dtype=torch.int64, device=self._device)
        padding = layout.create_padding_records(max(sizes)).ravel()
        self._static_metadata[: len(padding)].copy_(torch.from_numpy(padding))
        for size in sorted(sizes, reverse=True):  # smaller graphs reuse the largest one's memory
            attention = self._create_attention({self._device: self._static_metadata}, size, 0)
            self._replay_fns[size] = recorder.capture(partial(self._run_decoder, attention, size))
        self._graph_sizes = sorted(sizes)

    def run_forward(self, batch: ForwardBatch, metadata_hook: MetadataHook | None = None) -> Tensor:
        """Return the hidden states of all rows. They are valid until the next call."""
        num_rows, tile_sizes = len(batch.token_ids), self._attention_config.tile_sizes
        if graph_size := self._select_graph_size(batch):
            array, _, _ = layout.pack_metadata(batch, graph_size, tile_sizes, False)
            if len(array) <= len(self._static_metadata):
                metadata = self._static_metadata[: len(array)]
                metadata.copy_(pin_array(array, self._device), non_blocking=True)
                if metadata_hook:
                    metadata_hook(metadata)
                return self._replay_fns[graph_size]()[:num_rows]

        array, *tile_counts = layout.pack_metadata(batch, num_rows, tile_sizes, True)
        metadata_by_device = {device: copy_to_device(array, device) for device in self.pools}
        if metadata_hook:
            metadata_hook(metadata_by_device[self._device])
        return self._run_decoder(self._create_attention(metadata_by_device, *tile_counts), num_rows)

    def _select_graph_size(self, batch: ForwardBatch) -> int | None:
        index = bisect_left(self._graph_sizes, len(batch.token_ids))
        if index == len(self._graph_sizes):
            return None
        query_lengths = np.diff(batch.query_start_loc)
        num_pairs = query_lengths * batch.kv_indices[batch.query_start_loc[1:] - 1]
        num_prefill_pairs = num_pairs[query_lengths > layout.MAX_DECODE_QUERY_LENGTH].sum()
        return self._graph_sizes[index] if num_prefill_pairs <= _MAX_GRAPH_PREFILL_PAIRS else None

    def _create_attention(
        self, metadata: dict[torch.device, Tensor], num_decode_tiles: int, num_prefill_tiles: int
    ) -> PagedAttention:
        return PagedAttention(
            self._attention_config, self.layers, self._block_size, metadata,
            num_decode_tiles, num_prefill_tiles,
        )  # fmt: skip

    def _run_decoder(self, attention: PagedAttention, num_rows: int) -> Tensor:
        metadata = attention.metadata[self._device]
        row_fields = metadata[: num_rows * layout.NUM_FIELDS].view(1, num_rows, layout.NUM_FIELDS)
        result = self._decoder(
            input_ids=row_fields[..., layout.TOKEN],
            position_ids=row_fields[..., layout.POSITION],
            use_cache=False,
            paged=attention,
        )
        hidden: Tensor = result.last_hidden_state[0]
        return hidden
