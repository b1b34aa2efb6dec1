"""Triton kernels for `TokenHistory`, whose methods document their arguments."""

import triton
import triton.language as tl

from counterpoint.backends.cuda import layout
from counterpoint.spec_decode.draft_length import MAX_DRAFT_TOKENS

NUM_FIELDS = tl.constexpr(layout.NUM_FIELDS)
TOKEN = tl.constexpr(layout.TOKEN)
POSITION = tl.constexpr(layout.POSITION)
KV_INDEX = tl.constexpr(layout.KV_INDEX)
MAX_ROWS_PER_REQUEST = tl.constexpr(MAX_DRAFT_TOKENS + 1)


@triton.jit
def load_lengths(lengths, slot):
    """Return num_tokens, num_prompt_tokens and max_num_tokens."""
    row = lengths + 3 * slot
    return tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit(do_not_specialize=["num_rows", "history_stride"])
def update_input_ids_and_positions(
    metadata, history_lookups, num_rows, token_ids, history_stride, lengths, BLOCK: tl.constexpr
):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, record = row < num_rows, metadata + row * NUM_FIELDS  # `layout` defines a row's record
    slot = tl.load(history_lookups + 3 * row, mask, 0)
    host_num_tokens = tl.load(history_lookups + 3 * row + 1, mask, 0)
    offset = tl.load(history_lookups + 3 * row + 2, mask, 0)
    num_tokens, num_prompt_tokens, max_num_tokens = load_lengths(lengths, slot)

    # A prompt token keeps the id that the host wrote: the history holds the expert's prompt, and a
    # term may have a different one.
    index = num_tokens - 1 + offset
    is_output = mask & (index >= num_prompt_tokens)
    tl.store(
        record + TOKEN, tl.load(token_ids + slot * history_stride + index, is_output, 0), is_output
    )
    # A row whose next token would exceed max_tokens has no KV slot, and becomes padding.
    is_needed = index + 1 < max_num_tokens
    position = tl.load(record + POSITION, mask, 0) + num_tokens - host_num_tokens
    tl.store(record + POSITION, tl.where(is_needed, position, 0), mask)
    tl.store(record + KV_INDEX, tl.where(is_needed, position, -1), mask)


@triton.jit(
    do_not_specialize=["history_stride"],
    do_not_specialize_on_alignment=["sampled_token_ids", "num_sampled_tokens"],
)
def accept_tokens(
    request_table, sampled_token_ids, num_sampled_tokens, token_ids, history_stride, lengths
):
    request = request_table + 3 * tl.program_id(0)
    slot, first_row, num_draft_tokens = tl.load(request), tl.load(request + 1), tl.load(request + 2)
    num_tokens, _, max_num_tokens = load_lengths(lengths, slot)
    draft_ids = token_ids + slot * history_stride + num_tokens
    sampled_ids = sampled_token_ids + first_row

    offsets = tl.arange(0, MAX_ROWS_PER_REQUEST)
    is_draft = offsets < num_draft_tokens
    draft_tokens = tl.load(draft_ids + offsets, is_draft, 0)
    matches = draft_tokens == tl.load(sampled_ids + offsets, is_draft, 0)
    num_accepted = tl.min(tl.where(is_draft & matches, MAX_ROWS_PER_REQUEST, offsets), 0)
    num_appended = tl.minimum(num_accepted + 1, max_num_tokens - num_tokens)
    # FAILED_TOKEN_ID is negative, and has no embedding.
    last_token_id = tl.maximum(tl.load(sampled_ids + num_accepted), 0)
    tl.debug_barrier()  # every thread has read the values that are overwritten next
    tl.store(draft_ids + num_accepted, last_token_id)
    tl.store(lengths + 3 * slot, num_tokens + num_appended)
    tl.store(num_sampled_tokens + tl.program_id(0), num_appended.to(tl.int32))


@triton.jit(do_not_specialize=["num_draft_tokens", "history_stride"])
def propose_ngram_drafts(
    slots, num_draft_tokens, token_ids, history_stride, lengths,
    MAX_MATCH_LENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    num_tokens, _, _ = load_lengths(lengths, slot)
    history = token_ids + slot * history_stride

    # Each index `end` gets the key `match_length * num_tokens + end`, where `match_length` tokens
    # before `end` equal the history's suffix. The largest key is the longest, then latest, match.
    best_keys = tl.zeros([BLOCK], tl.int64)
    for start in range(0, num_tokens, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        is_match, keys = ends < num_tokens, ends.to(tl.int64)
        for distance in tl.static_range(1, MAX_MATCH_LENGTH + 1):
            is_match = is_match & (ends >= distance)
            suffix_token = tl.load(history + tl.maximum(num_tokens - distance, 0))
            is_match = is_match & (tl.load(history + ends - distance, is_match, 0) == suffix_token)
            keys += tl.where(is_match, num_tokens, 0)
        best_keys = tl.maximum(best_keys, tl.where(ends < num_tokens, keys, 0))
    end = tl.max(best_keys, 0) % num_tokens

    # A continuation that reaches the end of the history is assumed to repeat.
    offsets = tl.arange(0, MAX_ROWS_PER_REQUEST)
    draft_ids = tl.load(history + end + offsets % (num_tokens - end))
    tl.store(history + num_tokens + offsets, draft_ids, offsets < num_draft_tokens)
