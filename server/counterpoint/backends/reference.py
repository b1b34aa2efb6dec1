"""Paged attention in eager torch: the reference for the kernels, and the fallback on any device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from counterpoint.models.architectures import get_decoder_layers, get_final_logit_softcap
from counterpoint.models.batch import ForwardBatch
from counterpoint.models.causal_lm import CausalLM
from counterpoint.models.config import ModelConfig


def create_reference_model(hf_model: Any) -> CausalLM:
    config = ModelConfig.from_config(hf_model.config.get_text_config())
    layer_devices = tuple(next(layer.parameters()).device for layer in get_decoder_layers(hf_model))
    return CausalLM(
        decoder=hf_model.get_decoder(),
        lm_head=ReferenceLMHead(hf_model.get_output_embeddings()),
        logit_softcap=get_final_logit_softcap(hf_model),
        config=config,
        device=hf_model.device,
        weight_bytes=sum(weight.nbytes for weight in hf_model.parameters()),
        kv_bytes_per_token=config.kv_elements_per_token * hf_model.dtype.itemsize,
        create_kv_cache=partial(ReferenceKVCache, config, hf_model.dtype, layer_devices),
        layer_devices=layer_devices,
    )


@dataclass(frozen=True)
class ReferenceLMHead:
    linear: nn.Linear

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        weight = self.linear.weight
        if weight.is_cuda and weight.itemsize == 2 and self.linear.bias is None:
            # Contrastive scores are differences of logits, so they must not be rounded to 16 bits.
            return torch.mm(hidden_states.to(weight.device), weight.T, out_dtype=torch.float32)
        logits: Tensor = self.linear(hidden_states)
        return logits.float()

    def compute_candidate_logits(self, hidden_states: Tensor, token_ids: Tensor) -> Tensor:
        logits = self.compute_logits(hidden_states)
        return logits.gather(1, token_ids.to(logits.device))


class ReferenceKVCache:
    """A paged KV cache. Each layer's keys and values are on that layer's device."""

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, layer_devices: Sequence[torch.device],
        num_blocks: int, block_size: int,
    ) -> None:  # fmt: skip
        layer_shape = (2, num_blocks * block_size, config.num_kv_heads, config.head_dim)
        self.pools = {
            device: torch.empty((num_layers, *layer_shape), dtype=dtype, device=device)
            for device, num_layers in Counter(layer_devices).items()
        }
        unassigned_layers = {device: iter(pool) for device, pool in self.pools.items()}
        self.layers = [next(unassigned_layers[device]) for device in layer_devices]
        self._block_size = block_size

    def build_attention_metadata(self, batch: ForwardBatch) -> "_AttentionMetadata":
        sequences: dict[torch.device, list[_SequenceMetadata]] = {
            device: [] for device in self.pools
        }
        # Use Python integers, because torch.compile would trace NumPy integers as tensors.
        row_ranges = pairwise(batch.query_start_loc.tolist())
        for block_table, (start, end) in zip(batch.block_tables, row_ranges, strict=True):
            kv_indices = np.arange(batch.kv_indices[end - 1] + 1)
            block_indices, offsets = np.divmod(kv_indices, self._block_size)
            slots = block_table[block_indices] * self._block_size + offsets
            distances = batch.positions[start:end, None] - kv_indices
            for row in np.flatnonzero(batch.depths[start:end]):
                # Mask the whole draft tree, then unmask this node's path.
                depth = batch.depths[start + row]
                distances[row, batch.positions[start + row] - depth + 1 :] = -1
                distances[row, batch.tree_paths[start + row, :depth]] = np.arange(depth)[::-1]
            for device, device_sequences in sequences.items():
                tensors = (torch.from_numpy(array).to(device) for array in (slots, distances))
                device_sequences.append(_SequenceMetadata(slice(start, end), *tensors))
        return _AttentionMetadata(self.layers, sequences)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for device, pool in self.pools.items():
            slots = torch.tensor([sources, targets]).to(device, non_blocking=True)
            source_slots, target_slots = slots
            pool.index_copy_(2, target_slots, pool.index_select(2, source_slots))


@dataclass(frozen=True)
class _SequenceMetadata:
    rows: slice  # of the batch
    slots: Tensor  # [KV length]; it ends with the slots of `rows`
    distances: Tensor  # [rows, KV length]: query position - key position, or negative if masked


@dataclass(frozen=True)
class _AttentionMetadata:
    kv_caches: list[Tensor]  # by layer: [2 (key, value), slots, KV heads, head dim]
    sequences: dict[torch.device, list[_SequenceMetadata]]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor,
        scale: float, sliding_window: int | None, softcap: float | None,
    ) -> Tensor:  # fmt: skip
        """Map [1, heads, rows, head dim] to [1, rows, heads, head dim], and store the new KV."""
        kv_cache = self.kv_caches[layer]
        new_kv = torch.cat([key, value]).transpose(1, 2)
        # [KV heads, group size, rows, head dim]
        grouped_queries = torch.unflatten(query[0], 0, (key.shape[1], -1))
        outputs = []
        for sequence in self.sequences[kv_cache.device]:
            slot_mapping = sequence.slots[-len(sequence.distances) :]
            kv_cache[:, slot_mapping] = new_kv[:, sequence.rows]
            keys, values = kv_cache[:, sequence.slots]
            queries = grouped_queries[:, :, sequence.rows]
            scores = torch.einsum("hgqd,khd->hgqk", queries, keys).float() * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            is_masked = sequence.distances < 0
            if sliding_window:
                is_masked |= sequence.distances >= sliding_window
            probs = scores.masked_fill(is_masked, -torch.inf).softmax(-1).to(values.dtype)
            outputs.append(torch.einsum("hgqk,khd->qhgd", probs, values))
        return torch.cat(outputs).flatten(1, 2)[None]
