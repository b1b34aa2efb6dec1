"""A block pool's allocation order, reference counts and prefix cache eviction."""

from counterpoint.scheduling.block_pool import BlockPool, CachedBlock


def cache_blocks(pool, *block_hashes):
    """Cache and free one block for each hash. The parent's hash is `block_hash[:-1]`."""
    blocks = [pool.allocate_block() for _ in block_hashes]
    for block, block_hash in zip(blocks, block_hashes, strict=True):
        pool.cache_block(block, CachedBlock(block_hash, block_hash[:-1], [block_hash[-1]] * 16))
    pool.free_blocks(blocks)
    return blocks


def test_unused_blocks_are_allocated_first_then_the_oldest_prefix_from_its_last_block():
    pool = BlockPool(5, 16)
    old_blocks, new_blocks = cache_blocks(pool, b"a", b"ab"), cache_blocks(pool, b"c", b"cd")
    [unused_block] = set(range(5)).difference(old_blocks, new_blocks)
    assert [pool.allocate_block() for _ in range(5)] == [
        unused_block,
        *old_blocks[::-1],
        *new_blocks[::-1],
    ]
    assert pool.acquire_cached_prefix([b"a"]) == pool.acquire_cached_prefix([b"c"]) == []


def test_a_cache_hit_makes_a_prefix_the_last_to_be_evicted():
    pool = BlockPool(2, 16)
    older_blocks, newer_blocks = cache_blocks(pool, b"a"), cache_blocks(pool, b"b")
    pool.free_blocks(pool.acquire_cached_prefix([b"a"]))
    assert [pool.allocate_block(), pool.allocate_block()] == newer_blocks + older_blocks


def test_a_shared_block_is_free_only_when_its_reference_count_is_zero():
    pool = BlockPool(2, 16)
    blocks = cache_blocks(pool, b"a")
    assert pool.acquire_cached_prefix([b"a"]) == pool.acquire_cached_prefix([b"a"]) == blocks
    pool.free_blocks(blocks)
    assert (pool.num_free_blocks, pool.usage) == (1, 0.5)
    pool.free_blocks(blocks)
    assert (pool.num_free_blocks, pool.usage) == (2, 0)


def test_a_prefix_match_ends_at_the_first_miss():
    pool = BlockPool(2, 16)
    blocks = cache_blocks(pool, b"a", b"abc")
    assert pool.acquire_cached_prefix([b"a", b"ab", b"abc"]) == blocks[:1]


def test_reallocating_a_duplicate_block_leaves_the_original_cached():
    pool = BlockPool(2, 16)
    original, duplicate = cache_blocks(pool, b"a"), cache_blocks(pool, b"a")
    assert [pool.allocate_block()] == duplicate
    assert pool.acquire_cached_prefix([b"a"]) == original
