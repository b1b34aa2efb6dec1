"""The KV cache in the memory layout that the attention kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numba
import numpy as np
from numba import prange

from counterpoint.backends.cpu.memory import Arena
from counterpoint.backends.cpu.simd import Array
from counterpoint.backends.cpu.target import LANES, TILE_ROWS, kernel, parallel_kernel
from counterpoint.models.batch import ForwardBatch
from counterpoint.models.config import ModelConfig

_MAX_CHUNK_ROWS = 4 * TILE_ROWS  # one attention task takes at most this many rows of a sequence


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """The arguments of `paged_attention` that all layers share for one batch."""

    key_cache: Array
    value_cache: Array
    row_metadata: Array
    block_tables: Array
    chunk_starts: Array
    has_cross_chunk_dependency: bool
    workspace: Array
    logits_indices: Array  # the last layer computes its output for only these rows


class CpuKVCache:
    def __init__(
        self, config: ModelConfig, dtype: np.dtype, num_blocks: int, block_size: int
    ) -> None:
        # The block is the outermost dimension in memory, so unused blocks take no physical pages.
        # Vector loads may read past the end of a block. LANES extra blocks keep them in bounds.
        head_dim = config.head_dim
        shape = (num_blocks + LANES, config.num_layers, config.num_kv_heads, head_dim * block_size)
        keys = Arena().allocate_zeros(shape, dtype).swapaxes(0, 1)
        values = Arena().allocate_zeros(shape, dtype).swapaxes(0, 1)
        self.keys = keys.reshape(*keys.shape[:3], head_dim, block_size)
        self.values = values.reshape(*values.shape[:3], block_size, head_dim)
        self._block_size = block_size
        self._workspace = np.empty((0, TILE_ROWS, 0), np.float32)

    def build_attention_metadata(self, batch: ForwardBatch) -> AttentionMetadata:
        self._reserve_workspace(int(batch.kv_indices.max()) + 1 + 2 * LANES)
        row_metadata = np.column_stack(
            (batch.seq_indices, batch.kv_indices, batch.positions, batch.depths, batch.tree_paths)
        )
        query_start_loc = batch.query_start_loc.tolist()
        chunk_starts = [
            row
            for start, end in pairwise(query_start_loc)
            for row in range(start, end, _MAX_CHUNK_ROWS)
        ]
        block_tables = batch.block_tables
        written_blocks = block_tables[batch.seq_indices, batch.kv_indices // self._block_size]
        writes_shared_block = int(np.bincount(block_tables.ravel())[written_blocks].max()) > 1
        splits_sequence = len(chunk_starts) > len(block_tables)
        return AttentionMetadata(
            key_cache=self.keys,
            value_cache=self.values,
            row_metadata=row_metadata,
            block_tables=block_tables,
            chunk_starts=np.array([*chunk_starts, query_start_loc[-1]]),
            has_cross_chunk_dependency=writes_shared_block or splits_sequence,
            workspace=self._workspace,
            logits_indices=batch.logits_indices,
        )

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        _copy_slots(self.keys, self.values, np.array(sources), np.array(targets))

    def _reserve_workspace(self, min_row_length: int) -> None:
        num_threads = numba.get_num_threads()
        if len(self._workspace) != num_threads or self._workspace.shape[2] < min_row_length:
            # Grow in steps of 512 values. One more cache line (16 values) per step keeps the rows
            # from mapping to the same CPU cache sets.
            row_length = (min_row_length // 512 + 1) * (512 + 16)
            shape = (num_threads, TILE_ROWS, row_length)
            self._workspace = Arena().allocate_zeros(shape, np.float32)


@parallel_kernel
def _copy_slots(keys: Array, values: Array, sources: Array, targets: Array) -> None:
    for layer in prange(len(keys)):
        _copy_layer_slots(keys, values, layer, sources, targets)


@kernel
def _copy_layer_slots(
    keys: Array, values: Array, layer: int, sources: Array, targets: Array
) -> None:
    _, _, num_kv_heads, head_dim, block_size = keys.shape
    for head in range(num_kv_heads):
        for index in range(len(sources)):
            src_block, src_offset = divmod(sources[index], block_size)
            dst_block, dst_offset = divmod(targets[index], block_size)
            for i in range(head_dim):
                key = keys[layer, src_block, head, i, src_offset]
                keys[layer, dst_block, head, i, dst_offset] = key
                value = values[layer, src_block, head, src_offset, i]
                values[layer, dst_block, head, dst_offset, i] = value
