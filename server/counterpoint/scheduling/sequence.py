"""One model's tokens and KV blocks for one output."""

import copy
import hashlib
from array import array
from collections.abc import Iterable
from typing import Self

from counterpoint.scheduling.block_pool import BlockPool, CachedBlock
from counterpoint.scheduling.output import KVCopies


class Sequence:
    """One model's token ids and block table. The first `num_computed_tokens` have their KV.

    Prefix caching, chunked prefill, deferred terms, speculation, preemption and beam search all
    record their effect on the KV cache in `num_computed_tokens`.
    """

    def __init__(
        self,
        model: str,
        pool: BlockPool,
        prompt: Iterable[int],
        cache_salt: str,
        max_deferred_tokens: int | None = 1,
    ) -> None:
        self.model = model
        self.pool = pool
        self.token_ids = list(prompt)
        self.num_computed_tokens = 0  # tokens whose KV is in `block_table`
        self.block_table = array("q")
        # The limit on `num_uncomputed_tokens` when a token is sampled. A draft-only sequence has
        # None, which is no limit.
        self.max_deferred_tokens = max_deferred_tokens
        # The hash of the salt, followed by one hash for each full block.
        self._hashes = [hashlib.sha256(cache_salt.encode()).digest()]
        self._num_cached_blocks = 0

    @property
    def is_draft_only(self) -> bool:
        """Whether the sequence only proposes draft tokens, so that sampling does not need it."""
        return self.max_deferred_tokens is None

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def needs_prefill(self) -> bool:
        limit = self.max_deferred_tokens
        return limit is not None and len(self.token_ids) - self.num_computed_tokens > limit

    def get_block_hashes(self, num_tokens: int) -> list[bytes]:
        """Return the hashes of the full blocks in the first `num_tokens` tokens."""
        return [self._get_block_hash(index) for index in range(num_tokens // self.pool.block_size)]

    def get_slot(self, kv_index: int) -> int:
        block_index, offset = divmod(kv_index, self.pool.block_size)
        return self.block_table[block_index] * self.pool.block_size + offset

    def match_prefix(self, max_tokens: int) -> None:
        """Start from the cached blocks that match the first `max_tokens` tokens."""
        blocks = self.pool.acquire_cached_prefix(self.get_block_hashes(max_tokens))
        self.block_table = array("q", blocks)
        self._num_cached_blocks = len(blocks)
        self.num_computed_tokens = len(blocks) * self.pool.block_size

    def copy_partial_block(self, max_tokens: int, copies: KVCopies) -> None:
        """Append to `copies` the KV slots of a partially matching cached block.

        This advances `num_computed_tokens` to at most `max_tokens`. Call it after `match_prefix`
        and block allocation.
        """
        index = self._num_cached_blocks
        token_ids = self._get_block_tokens(index)[: max(0, max_tokens - self.num_computed_tokens)]
        for source in self.pool.match_partial_block(self._hashes[index], token_ids):
            target = self.get_slot(self.num_computed_tokens)
            copies.setdefault(self.model, []).append((source, target))
            self.num_computed_tokens += 1

    def fork(self, copies: KVCopies) -> Self:
        """Return a child that shares the full blocks.

        It gets a copy of the partial block if a block is free, and recomputes it otherwise.
        """
        num_full_blocks = self.num_computed_tokens // self.pool.block_size
        child = copy.copy(self)
        child.token_ids = self.token_ids.copy()
        child._hashes = self._hashes.copy()
        child.block_table = self.block_table[:num_full_blocks]
        child.num_computed_tokens = num_full_blocks * self.pool.block_size
        self.pool.share_blocks(child.block_table)
        unshared = range(child.num_computed_tokens, self.num_computed_tokens)
        if unshared and self.pool.num_free_blocks:
            child.block_table.append(self.pool.allocate_block())
            pairs = [(self.get_slot(index), child.get_slot(index)) for index in unshared]
            copies.setdefault(self.model, []).extend(pairs)
            child.num_computed_tokens = self.num_computed_tokens
        return child

    def cache_full_blocks(self) -> None:
        """Add the blocks whose tokens are all computed to the prefix cache."""
        while self.num_computed_tokens // self.pool.block_size > self._num_cached_blocks:
            index = self._num_cached_blocks
            block_hash = self._get_block_hash(index)
            contents = CachedBlock(block_hash, self._hashes[index], self._get_block_tokens(index))
            self.pool.cache_block(self.block_table[index], contents)
            self._num_cached_blocks += 1

    def free_lookahead_blocks(self) -> None:
        """Free the blocks beyond `len(token_ids)`, such as those of rejected draft tokens."""
        num_needed_blocks = -(-len(self.token_ids) // self.pool.block_size)
        if len(self.block_table) > num_needed_blocks:
            self.pool.free_blocks(self.block_table[num_needed_blocks:])
            del self.block_table[num_needed_blocks:]

    def free_blocks(self) -> None:
        self.pool.free_blocks(self.block_table)
        self.block_table = array("q")
        self.num_computed_tokens = 0

    def _get_block_hash(self, index: int) -> bytes:
        """Return the hash of block `index`. That of block `index - 1` must already be computed."""
        if index + 1 == len(self._hashes):
            data = self._hashes[-1] + self._get_block_tokens(index)
            self._hashes.append(hashlib.sha256(data).digest())
        return self._hashes[index + 1]

    def _get_block_tokens(self, index: int) -> array[int]:
        block_size = self.pool.block_size
        return array("q", self.token_ids[index * block_size : (index + 1) * block_size])
