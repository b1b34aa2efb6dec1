"""One model's KV blocks: their reference counts, and the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple


class CachedBlock(NamedTuple):
    """The contents of a full block."""

    block_hash: bytes  # of every token up to the end of this block
    parent_hash: bytes
    token_ids: Sequence[int]


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._ref_counts = [0] * num_blocks
        # A stack, so that blocks whose memory has never been touched are allocated last.
        self._free_blocks = list(reversed(range(num_blocks)))
        # Cached blocks with no reference, least recently used first.
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._block_by_parent_hash: dict[bytes, int] = {}  # only the most recent child
        self._cached_blocks: dict[int, CachedBlock] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_blocks) + len(self._evictable_blocks)

    @property
    def usage(self) -> float:
        return 1 - self.num_free_blocks / self.num_blocks

    def allocate_block(self) -> int:
        block = self._free_blocks.pop() if self._free_blocks else self._evict_block()
        self._ref_counts[block] = 1
        return block

    def acquire_cached_prefix(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix, and add a reference to each."""
        blocks = []
        for block_hash in block_hashes:
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            self._evictable_blocks.pop(block, None)
            self._ref_counts[block] += 1
            blocks.append(block)
        return blocks

    def match_partial_block(self, parent_hash: bytes, token_ids: Sequence[int]) -> range:
        """Return the KV slots of a cached block's common prefix with `token_ids`.

        Only the most recently cached block that follows `parent_hash` is compared.
        """
        if (block := self._block_by_parent_hash.get(parent_hash)) is None:
            return range(0)
        length = get_common_prefix_length(token_ids, self._cached_blocks[block].token_ids)
        start = block * self.block_size
        return range(start, start + length)

    def share_blocks(self, blocks: Iterable[int]) -> None:
        """Add a reference to blocks that already have one."""
        for block in blocks:
            self._ref_counts[block] += 1

    def free_blocks(self, blocks: Sequence[int]) -> None:
        """Remove a reference from each block."""
        for block in reversed(blocks):  # so that a block is evicted before its parent
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._cached_blocks:
                self._evictable_blocks[block] = None
            else:
                self._free_blocks.append(block)

    def cache_block(self, block: int, contents: CachedBlock) -> None:
        """Add a full block to the prefix cache. It must not be written again."""
        if self._block_by_hash.setdefault(contents.block_hash, block) == block:
            self._cached_blocks[block] = contents
            self._block_by_parent_hash[contents.parent_hash] = block

    def _evict_block(self) -> int:
        block, _ = self._evictable_blocks.popitem(last=False)
        contents = self._cached_blocks.pop(block)
        del self._block_by_hash[contents.block_hash]
        if self._block_by_parent_hash.get(contents.parent_hash) == block:
            del self._block_by_parent_hash[contents.parent_hash]
        return block


def get_common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
