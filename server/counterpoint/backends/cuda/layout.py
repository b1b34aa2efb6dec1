"""Packs a batch's attention metadata into one integer array, for a single host-to-device copy.

The array starts with one fixed-size record for each row, so a CUDA graph can address every record.
Block tables and tree paths come after the records, which hold their offsets.

A tile is a range of one sequence's rows whose attention one kernel program computes. Record i also
holds the start and row count of tile i. Decode tiles are small and come first; prefill tiles are
large.
"""

from typing import NamedTuple

import numpy as np

from counterpoint.models.batch import ForwardBatch, IntArray

TOKEN, POSITION, KV_INDEX, TABLE_OFFSET, DEPTH, PATH_OFFSET, TILE_START, TILE_ROWS = range(8)
NUM_FIELDS = 8

MAX_DECODE_QUERY_LENGTH = 32  # a sequence with more rows in a batch may use prefill tiles


class TileSizes(NamedTuple):
    """The maximum number of rows in a tile of each kind."""

    decode: int
    prefill: int


class PackedMetadata(NamedTuple):
    array: IntArray
    num_decode_tiles: int
    num_prefill_tiles: int


def create_padding_records(num_rows: int) -> IntArray:
    """Return records of rows that store no KV and belong to no tile."""
    records = np.zeros((num_rows, NUM_FIELDS), np.int64)
    records[:, KV_INDEX] = -1
    return records


def pack_metadata(
    batch: ForwardBatch, num_padded_rows: int, tile_sizes: TileSizes, use_prefill_tiles: bool
) -> PackedMetadata:
    num_rows = len(batch.token_ids)
    rows = np.arange(num_rows)
    padded = create_padding_records(num_padded_rows)
    records = padded[:num_rows]
    records[:, TOKEN] = batch.token_ids
    records[:, POSITION] = batch.positions
    records[:, KV_INDEX] = batch.kv_indices
    records[:, DEPTH] = batch.depths
    records[:, TABLE_OFFSET] = padded.size + batch.seq_indices * batch.block_tables.shape[1]
    records[:, PATH_OFFSET] = (
        padded.size + batch.block_tables.size + rows * batch.tree_paths.shape[1]
    )

    query_starts = batch.query_start_loc[:-1][batch.seq_indices]
    query_ends = batch.query_start_loc[1:][batch.seq_indices]
    is_prefill = np.zeros(num_rows, np.bool_)
    if use_prefill_tiles:
        # Only decode tiles support draft trees. A sequence has one if its last row's depth is > 0.
        is_long = query_ends - query_starts > MAX_DECODE_QUERY_LENGTH
        is_prefill = is_long & (batch.depths[query_ends - 1] == 0)
    max_tile_rows = np.where(is_prefill, tile_sizes.prefill, tile_sizes.decode)
    starts_tile = (rows - query_starts) % max_tile_rows == 0
    decode_starts = rows[starts_tile & ~is_prefill]
    # Later tiles read more keys. Launching them first balances the load across multiprocessors.
    prefill_starts = rows[starts_tile & is_prefill][::-1]
    tile_starts = np.concatenate([decode_starts, prefill_starts])
    tiles = records[: len(tile_starts)]
    tiles[:, TILE_START] = tile_starts
    tiles[:, TILE_ROWS] = np.minimum(max_tile_rows, query_ends - rows)[tile_starts]

    array = np.concatenate([padded.ravel(), batch.block_tables.ravel(), batch.tree_paths.ravel()])
    return PackedMetadata(array, len(decode_starts), len(prefill_starts))
