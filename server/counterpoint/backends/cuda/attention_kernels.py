"""Triton kernels for paged attention.

Queries are [rows, heads, HEAD_DIM], and each KV cache is [slots, KV heads, HEAD_DIM]. `metadata` is
the array from `layout.pack_metadata`, which starts with one record of NUM_FIELDS integers for each
row. To avoid recompilation, the kernels must not specialize on an argument that varies by batch.
"""

import triton
import triton.language as tl

from counterpoint.backends.cuda import layout

NUM_FIELDS = tl.constexpr(layout.NUM_FIELDS)
POSITION = tl.constexpr(layout.POSITION)
KV_INDEX = tl.constexpr(layout.KV_INDEX)
TABLE_OFFSET = tl.constexpr(layout.TABLE_OFFSET)
DEPTH = tl.constexpr(layout.DEPTH)
PATH_OFFSET = tl.constexpr(layout.PATH_OFFSET)
TILE_START = tl.constexpr(layout.TILE_START)
TILE_ROWS = tl.constexpr(layout.TILE_ROWS)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yields no NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def store_kv_cache(
    metadata, qkv, query, key_cache, value_cache, cos, sin, head_norm_weights, eps,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, HAS_HEAD_NORMS: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Apply QK norm and RoPE to `qkv`. Write queries to `query`, and keys and values to the caches.

    The grid is (rows, blocks of heads). `head_norm_weights` is [2 (query, key), HEAD_DIM].
    """
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    first_value_head: tl.constexpr = NUM_HEADS + NUM_KV_HEADS
    num_qkv_heads: tl.constexpr = first_value_head + NUM_KV_HEADS
    mask = (heads < num_qkv_heads) & (dims < HEAD_DIM)
    is_query, is_value = heads < NUM_HEADS, heads >= first_value_head
    is_key = (heads >= NUM_HEADS) & (heads < first_value_head)

    source = qkv + (row * num_qkv_heads + heads) * HEAD_DIM
    input_heads = tl.load(source + dims, mask, 0.0)
    x = input_heads.to(tl.float32)
    if HAS_HEAD_NORMS:
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
        norm_weights = head_norm_weights + tl.where(is_query, 0, HEAD_DIM)
        x *= rstd * tl.load(norm_weights + dims, mask, 0.0)
    if ROTARY_DIM > 0:
        half: tl.constexpr = ROTARY_DIM // 2
        is_rotated = dims < ROTARY_DIM
        paired_dims = (dims + half) % ROTARY_DIM
        paired = tl.load(source + paired_dims, mask, 0.0).to(tl.float32)
        if HAS_HEAD_NORMS:
            paired *= rstd * tl.load(norm_weights + paired_dims, mask, 0.0)
        cosines = tl.load(cos + row * ROTARY_DIM + dims, is_rotated, 1.0).to(tl.float32)
        sines = tl.load(sin + row * ROTARY_DIM + dims, is_rotated, 0.0).to(tl.float32)
        x = x * cosines + tl.where(dims < half, -paired, paired) * sines
    rotated = x.to(input_heads.dtype)

    tl.store(query + (row * NUM_HEADS + heads) * HEAD_DIM + dims, rotated, mask & is_query)
    kv_index = tl.load(metadata + row * NUM_FIELDS + KV_INDEX)
    if kv_index >= 0:  # padding rows have -1
        block_table = metadata + tl.load(metadata + row * NUM_FIELDS + TABLE_OFFSET)
        slot = tl.load(block_table + kv_index // PAGE_SIZE) * PAGE_SIZE + kv_index % PAGE_SIZE
        offsets = (slot * NUM_KV_HEADS + heads) * HEAD_DIM + dims
        tl.store(key_cache + offsets - NUM_HEADS * HEAD_DIM, rotated, mask & is_key)
        tl.store(value_cache + offsets - first_value_head * HEAD_DIM, input_heads, mask & is_value)


@triton.jit(do_not_specialize=["first_tile"])
def paged_attention(
    metadata, query, key_cache, value_cache, output, lse, scale, first_tile,
    NUM_KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    IS_PREFILL: tl.constexpr, IS_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """FlashAttention over a paged cache. The grid is (KV heads * tiles, splits of the context).

    A program has one query for each row of its tile and each of its KV head's GROUP_SIZE heads.
    `output` is [rows, heads, splits, HEAD_DIM]. With IS_SPLIT, `lse` [rows, heads, splits] receives
    the base-2 log-sum-exp of each split.
    """
    tile = metadata + (first_tile + tl.program_id(0) // NUM_KV_HEADS) * NUM_FIELDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first_row, num_rows = tl.load(tile + TILE_START), tl.load(tile + TILE_ROWS)
    if num_rows == 0:
        return
    queries, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    is_query, is_dim = queries // GROUP_SIZE < num_rows, dims[None, :] < HEAD_DIM
    rows = first_row + tl.minimum(queries // GROUP_SIZE, num_rows - 1)
    heads = (rows * NUM_KV_HEADS + kv_head) * GROUP_SIZE + queries % GROUP_SIZE
    q = tl.load(query + heads[:, None] * HEAD_DIM + dims[None, :], is_dim, 0.0)

    records = metadata + rows * NUM_FIELDS
    block_table = metadata + tl.load(metadata + first_row * NUM_FIELDS + TABLE_OFFSET)
    positions = tl.load(records + POSITION).to(tl.int32)
    kv_end = tl.max(tl.load(records + KV_INDEX).to(tl.int32), 0) + 1
    kv_start = 0
    if WINDOW:
        kv_start = tl.maximum(tl.min(positions, 0) - WINDOW + 1, 0)

    # The keys are read in two phases, so that the long first one has the cheaper loop body.
    # Prefill needs no causal mask before `boundary`, and decode needs no tree mask.
    if IS_PREFILL:
        prefix_lengths = positions + 1
        boundary = tl.maximum(tl.min(prefix_lengths, 0) // BLOCK_N * BLOCK_N, kv_start)
    else:
        depths = tl.load(records + DEPTH).to(tl.int32)
        paths = metadata + tl.load(records + PATH_OFFSET)
        prefix_lengths, max_depth = positions - depths + 1, tl.max(depths, 0)
        boundary = tl.where(max_depth > 0, tl.maximum(tl.min(prefix_lengths, 0), kv_start), kv_end)

    row_max = tl.full([BLOCK_M], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for PHASE in tl.static_range(2):
        low, high = (boundary, kv_end) if PHASE else (kv_start, boundary)
        for start in range(low + split * BLOCK_N, high, num_splits * BLOCK_N):
            indices = start + tl.arange(0, BLOCK_N)
            if PHASE == 1 or not IS_PREFILL or WINDOW > 0:
                pages = tl.load(block_table + indices // PAGE_SIZE, indices < high, 0)
                kv_mask = (indices[:, None] < high) & is_dim
            else:
                pages = tl.load(block_table + indices // PAGE_SIZE)
                kv_mask = is_dim
            slots = pages * PAGE_SIZE + indices % PAGE_SIZE
            offsets = (slots[:, None] * NUM_KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
            k = tl.load(key_cache + offsets, kv_mask, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SOFTCAP > 0:  # tanh(u) equals 2 * sigmoid(2u) - 1
                scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP / scale)

            if PHASE == 1 or not IS_PREFILL or WINDOW > 0:
                # The distance from each query back to each key; negative if the key is not visible.
                in_prefix = indices[None, :] < tl.minimum(prefix_lengths, high)[:, None]
                distances = tl.where(in_prefix, positions[:, None] - indices[None, :], -1)
                if PHASE == 1 and not IS_PREFILL:
                    for level in range(max_depth):
                        ancestors = tl.load(paths + level, level < depths, -1)
                        is_ancestor = ancestors[:, None] == indices[None, :]
                        distances = tl.where(is_ancestor, (depths - 1 - level)[:, None], distances)
                is_visible = distances >= 0
                if WINDOW:
                    is_visible = is_visible & (distances < WINDOW)
                scores = tl.where(is_visible, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
            correction = tl.exp2(row_max - new_max)
            row_sum = row_sum * correction + tl.sum(weights, 1)
            v = tl.load(value_cache + offsets, kv_mask, 0.0)
            accumulator *= correction[:, None]
            accumulator = tl.dot(weights.to(v.dtype), v, accumulator, input_precision="ieee")
            row_max = new_max

    row_sum = tl.where(row_sum > 0, row_sum, 1.0)
    split_indices = heads * num_splits + split
    result = (accumulator / row_sum[:, None]).to(output.dtype.element_ty)
    tl.store(
        output + split_indices[:, None] * HEAD_DIM + dims[None, :],
        result,
        is_query[:, None] & is_dim,
    )
    if IS_SPLIT:
        tl.store(lse + split_indices, row_max + tl.log2(row_sum), is_query)


@triton.jit(do_not_specialize=["num_splits"])
def merge_attention_splits(
    partial_outputs, lse, output, num_splits,
    HEAD_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Average the splits of one row and head, weighted by their softmax sums."""
    head, splits, dims = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    split_indices = head * num_splits + splits
    split_lse = tl.load(lse + split_indices, splits < num_splits, float("-inf"))
    mask = (splits[:, None] < num_splits) & (dims[None, :] < HEAD_DIM)
    values = tl.load(partial_outputs + split_indices[:, None] * HEAD_DIM + dims[None, :], mask, 0.0)
    weights = tl.exp2(split_lse - tl.max(split_lse, 0))
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * HEAD_DIM + dims, result.to(output.dtype.element_ty), dims < HEAD_DIM)
