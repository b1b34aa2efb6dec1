"""Paged attention over blocks of keys and values.

`key_cache` is [layer, block, KV head, head dim, offset] and `value_cache` is [layer, block,
KV head, offset, head dim], so that both matrix products use the register-tile microkernel. A row's
reductions always run over its visible tokens in order of position, whatever their KV indices, and
masked tokens add exactly zero. The result is therefore batch-invariant, in draft trees too.

A row is one token of the batch, and a chunk is consecutive rows of one sequence. A task computes
one chunk's attention for one KV head: `task = kv_head * num_chunks + chunk`.
"""

import math

import numpy as np
from numba import prange

from counterpoint.backends.cpu.activations import tanh
from counterpoint.backends.cpu.norms import apply_norm
from counterpoint.backends.cpu.simd import (
    Address,
    Array,
    add_offset,
    allocate_scratch,
    exp,
    fma,
    get_address,
    load,
    reduce_max,
    reduce_sum,
    select_if_less,
    splat,
    store,
    store_scalar,
)
from counterpoint.backends.cpu.target import LANES, PANEL_WIDTH, TILE_ROWS, kernel, parallel_kernel
from counterpoint.backends.cpu.tile import (
    CACHE_LINE_BYTES,
    multiply_narrow_tile,
    multiply_wide_tile,
)

# The columns of `row_metadata`. The row's tree path fills the columns from TREE_PATH on.
SEQ_INDEX, KV_INDEX, POSITION, DEPTH, TREE_PATH = range(5)
_PREFETCH_DISTANCE_BLOCKS = 8


@parallel_kernel
def paged_attention(
    qkv: Array,  # [rows, (heads + 2 * KV heads) * head dim]; overwritten
    key_cache: Array,
    value_cache: Array,
    layer: int,
    row_metadata: Array,
    block_tables: Array,
    chunk_starts: Array,  # [chunks + 1]: each chunk's first row, then the row count
    has_cross_chunk_dependency: bool,  # whether a chunk may read KV that another chunk stores
    cos: Array,  # [rows, rotary dim]
    sin: Array,
    qk_norms: Array,  # [2 (query, key), 2 (weight, bias), head dim], or empty
    eps: float,
    scale: float,
    sliding_window: int,
    softcap: float,
    workspace: Array,  # [threads, TILE_ROWS, at least the maximum KV length + 2 * LANES]
    out: Array,  # [rows, heads * head dim]
) -> None:
    """Store each row's key and value in the cache, then write its attention output to `out`."""
    num_tasks = key_cache.shape[2] * (len(chunk_starts) - 1)
    num_threads = len(workspace)
    if has_cross_chunk_dependency:
        for task in prange(num_tasks):
            _rotate_and_store_kv(
                qkv, key_cache, value_cache, layer, row_metadata, block_tables, chunk_starts,
                cos, sin, qk_norms, eps, task,
            )  # fmt: skip
    for thread in prange(num_threads):
        for task in range(
            thread * num_tasks // num_threads, (thread + 1) * num_tasks // num_threads
        ):
            # Storing KV in this loop is faster: the previous task has prefetched the KV blocks.
            if not has_cross_chunk_dependency:
                _rotate_and_store_kv(
                    qkv, key_cache, value_cache, layer, row_metadata, block_tables, chunk_starts,
                    cos, sin, qk_norms, eps, task,
                )  # fmt: skip
            _compute_chunk_attention(
                qkv, key_cache, value_cache, layer, row_metadata, block_tables, chunk_starts,
                scale, sliding_window, softcap, workspace, thread, task, out,
            )  # fmt: skip


@kernel
def _rotate_and_store_kv(
    qkv: Array,
    key_cache: Array,
    value_cache: Array,
    layer: int,
    row_metadata: Array,
    block_tables: Array,
    chunk_starts: Array,
    cos: Array,
    sin: Array,
    qk_norms: Array,
    eps: float,
    task: int,
) -> None:
    """Apply QK norm and RoPE to a task's queries and keys, then store its keys and values."""
    _, _, num_kv_heads, head_dim, block_size = key_cache.shape
    num_heads = qkv.shape[1] // head_dim - 2 * num_kv_heads
    group_size = num_heads // num_kv_heads
    kv_head, chunk = divmod(np.int64(task), len(chunk_starts) - 1)
    for row in range(chunk_starts[chunk], chunk_starts[chunk + 1]):
        key = get_address(qkv, row, (num_heads + kv_head) * head_dim)
        for head in range(group_size + 1):  # the group's query heads, then its key head
            is_key = head == group_size
            x = key if is_key else get_address(qkv, row, (kv_head * group_size + head) * head_dim)
            if len(qk_norms):
                apply_norm(x, head_dim, get_address(qk_norms, int(is_key)), eps, False, x)
            _apply_rope(x, get_address(cos, row), get_address(sin, row), cos.shape[1] // 2)
        block_index, offset = divmod(row_metadata[row, KV_INDEX], block_size)
        block_id = block_tables[row_metadata[row, SEQ_INDEX], block_index]
        key_column = get_address(key_cache, layer, block_id, kv_head, 0, offset)
        value_row = get_address(value_cache, layer, block_id, kv_head, offset)
        for i in range(head_dim):
            store_scalar(key_column, i * block_size, key[i])
        for i in range(head_dim):  # in `qkv`, the value heads follow the key heads
            store_scalar(value_row, i, key[num_kv_heads * head_dim + i])


@kernel
def _apply_rope(x: Address, cos: Address, sin: Address, half_dim: int) -> None:
    for i in range(0, half_dim, LANES):
        count = half_dim - i
        x1, x2 = load(x, i, count), load(x, half_dim + i, count)
        cosine, sine = load(cos, i, count), load(sin, i, count)
        store(x, i, x1 * cosine - x2 * sine, count)
        store(x, half_dim + i, fma(x1, sine, x2 * cosine), count)


@kernel
def _compute_chunk_attention(
    qkv: Array,
    key_cache: Array,
    value_cache: Array,
    layer: int,
    row_metadata: Array,
    block_tables: Array,
    chunk_starts: Array,
    scale: float,
    sliding_window: int,
    softcap: float,
    workspace: Array,
    thread: int,
    task: int,
    out: Array,
) -> None:
    """Compute a task's output in tiles of TILE_ROWS queries. A query is a (row, head) pair."""
    _, _, num_kv_heads, head_dim, block_size = key_cache.shape
    group_size = out.shape[1] // (num_kv_heads * head_dim)
    kv_head, chunk = divmod(task, len(chunk_starts) - 1)
    next_kv_head, next_chunk = divmod(task + 1, len(chunk_starts) - 1)
    seq_index = row_metadata[chunk_starts[chunk], SEQ_INDEX]
    current_task = (seq_index, kv_head)
    next_task = (row_metadata[chunk_starts[next_chunk], SEQ_INDEX], next_kv_head)
    scores, scores_stride = get_address(workspace, thread), workspace.shape[2]
    padded_dim = head_dim + -head_dim % PANEL_WIDTH
    queries = allocate_scratch()
    accumulators = add_offset(queries, TILE_ROWS * padded_dim)
    row_sums = add_offset(queries, 2 * TILE_ROWS * padded_dim)
    key_prefetch_stride = block_size * key_cache.itemsize
    value_prefetch_stride = min(CACHE_LINE_BYTES, PANEL_WIDTH * value_cache.itemsize)

    for tile_start in range(
        chunk_starts[chunk] * group_size, chunk_starts[chunk + 1] * group_size, TILE_ROWS
    ):
        num_queries = min(TILE_ROWS, chunk_starts[chunk + 1] * group_size - tile_start)
        kv_end = row_metadata[(tile_start + num_queries - 1) // group_size, KV_INDEX] + 1
        kv_start = kv_end
        for q in range(num_queries):
            row, head = divmod(tile_start + q, group_size)
            position = row_metadata[row, POSITION]
            kv_start = min(kv_start, position + 1 - max(sliding_window, row_metadata[row, DEPTH]))
            query = get_address(qkv, row, (kv_head * group_size + head) * head_dim)
            for i in range(0, head_dim, LANES):
                store(queries, q * padded_dim + i, load(query, i, head_dim - i) * scale)
        first_block = max(kv_start, 0) // block_size
        last_block = (kv_end - 1) // block_size

        # The microkernel loads whole vectors, so it may read past `block_size` keys or `head_dim`
        # value elements. The results in those lanes are never used.
        for block_index in range(first_block, last_block + 1):
            block_id = block_tables[seq_index, block_index]
            block_start = block_index * block_size
            prefetch_ptr = _get_prefetch_address(
                key_cache, layer, block_tables, current_task, next_task, block_index, first_block,
                last_block,
            )  # fmt: skip
            for offset in range(0, min(block_size, kv_end - block_start), LANES):
                multiply_narrow_tile(
                    num_queries, head_dim, queries, padded_dim,
                    get_address(key_cache, layer, block_id, kv_head, 0, offset), block_size,
                    add_offset(scores, block_start + offset), scores_stride,
                    True, prefetch_ptr, key_prefetch_stride,
                )  # fmt: skip
        for q in range(num_queries):
            metadata = get_address(row_metadata, (tile_start + q) // group_size)
            query_scores = add_offset(scores, q * scores_stride)
            row_sums[q] = _compute_softmax_numerators(
                query_scores, metadata, first_block * block_size, kv_end, sliding_window, softcap
            )
        for block_index in range(first_block, last_block + 1):
            block_id = block_tables[seq_index, block_index]
            block_start = block_index * block_size
            prefetch_ptr = _get_prefetch_address(
                value_cache, layer, block_tables, current_task, next_task, block_index, first_block,
                last_block,
            )  # fmt: skip
            for i in range(0, head_dim, PANEL_WIDTH):
                multiply_wide_tile(
                    num_queries, min(block_size, kv_end - block_start),
                    add_offset(scores, block_start), scores_stride,
                    get_address(value_cache, layer, block_id, kv_head, 0, i), head_dim,
                    add_offset(accumulators, i), padded_dim, block_index == first_block,
                    add_offset(prefetch_ptr, i * block_size), value_prefetch_stride,
                )  # fmt: skip

        for q in range(num_queries):
            row, head = divmod(tile_start + q, group_size)
            output = get_address(out, row, (kv_head * group_size + head) * head_dim)
            for i in range(0, head_dim, LANES):
                store(output, i, load(accumulators, q * padded_dim + i) / row_sums[q], head_dim - i)


@kernel
def _get_prefetch_address(
    cache: Array,
    layer: int,
    block_tables: Array,
    current_task: tuple[int, int],
    next_task: tuple[int, int],
    block_index: int,
    first_block: int,
    last_block: int,
) -> Address:
    """Return the block to prefetch while `current_task` reads the block at `block_index`.

    Past `last_block`, that is a block of `next_task`. Both tasks are (sequence index, KV head).
    """
    num_blocks = last_block + 1 - first_block
    block_index += min(_PREFETCH_DISTANCE_BLOCKS, num_blocks)
    seq_index, kv_head = current_task if block_index <= last_block else next_task
    wrapped_index = block_index if block_index <= last_block else block_index - num_blocks
    return get_address(cache, layer, block_tables[seq_index, wrapped_index], kv_head)


@kernel
def _compute_softmax_numerators(
    scores: Address,
    metadata: Address,  # the query's row of `row_metadata`
    kv_start: int,
    kv_end: int,
    sliding_window: int,
    softcap: float,
) -> float:
    """Replace `scores[kv_start:kv_end]` with exp(score - max), or 0 if masked. Return their sum."""
    seq_length, depth = metadata[POSITION] + 1, metadata[DEPTH]
    window_start = max(0, seq_length - sliding_window)
    prefix_length = seq_length - depth
    for i in range(depth):  # gather the tree path's scores from KV indices to positions
        scores[prefix_length + i] = scores[metadata[TREE_PATH + i]]
    aligned_start = window_start - window_start % LANES
    if softcap:
        for i in range(aligned_start, seq_length, LANES):
            store(scores, i, tanh(load(scores, i) / softcap) * softcap)
    store(scores, aligned_start, splat(-math.inf), window_start - aligned_start)
    store(scores, seq_length, splat(-math.inf))

    lane_maxima = splat(-math.inf)
    for i in range(aligned_start, seq_length, LANES):
        lane_maxima = select_if_less(lane_maxima, load(scores, i), load(scores, i), lane_maxima)
    row_max = reduce_max(lane_maxima)
    lane_sums = splat(0.0)
    for i in range(aligned_start, seq_length, LANES):
        numerators = exp(load(scores, i) - row_max)
        store(scores, i, numerators)
        lane_sums = lane_sums + numerators

    for i in range(kv_start, aligned_start, LANES):
        store(scores, i, splat(0.0), aligned_start - i)
    for i in range(seq_length, kv_end, LANES):
        store(scores, i, splat(0.0))
    for i in range(depth - 1, -1, -1):  # scatter the tree path back to KV indices
        numerator = scores[prefix_length + i]
        scores[prefix_length + i] = 0
        scores[metadata[TREE_PATH + i]] = numerator
    row_sum: float = reduce_sum(lane_sums)
    return row_sum
