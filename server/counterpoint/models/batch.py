"""The tokens of many sequences, packed into the input of one forward pass.

A token's *KV index* locates its key and value within its sequence's block table. It usually equals
the token's position. The nodes of a draft tree take the KV indices after the sequence, in any order
that puts parents first, and each node attends to the sequence and to its own ancestors.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type IntArray = NDArray[np.int64]


class SequenceInput(NamedTuple):
    """The new tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the KV index of the first token
    block_table: Sequence[int]
    num_logits: int = 0  # the forward pass returns the hidden states of this many final tokens
    # The final `len(tree_paths)` tokens are nodes of a draft tree that follows `prefix_length`
    # tokens. A node's path is the KV indices of its ancestors in the tree, then its own.
    tree_paths: Sequence[Sequence[int]] = ()
    prefix_length: int = 0


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The packed input of one forward pass, with one row for each token."""

    token_ids: IntArray  # [rows]
    positions: IntArray  # [rows]
    kv_indices: IntArray  # [rows]
    seq_indices: IntArray  # [rows]: the index of the row's `SequenceInput`
    depths: IntArray  # [rows]: the length of the row's tree path, or 0 outside a tree
    tree_paths: IntArray  # [rows, max depth]
    block_tables: IntArray  # [sequences, max blocks]
    query_start_loc: IntArray  # [sequences + 1]: each sequence's first row, then the row count
    logits_indices: IntArray  # the rows whose hidden states the forward pass returns

    @staticmethod
    def pack(inputs: Sequence[SequenceInput]) -> "ForwardBatch":
        token_ids, starts, block_tables, num_logits, tree_paths, prefix_lengths = zip(
            *inputs, strict=True
        )
        query_lengths = _to_int_array(map(len, token_ids))
        query_start_loc = np.concatenate([[0], query_lengths.cumsum()])
        seq_indices = np.arange(len(inputs)).repeat(query_lengths)
        rows = np.arange(query_start_loc[-1])
        kv_indices = rows + (_to_int_array(starts) - query_start_loc[:-1])[seq_indices]
        distance_to_end = query_start_loc[1:][seq_indices] - rows  # 1 in a sequence's last row

        positions = kv_indices.copy()
        depths = np.zeros_like(rows)
        row_paths = np.zeros((len(rows), 1), np.int64)
        if any(tree_paths):
            is_node = distance_to_end <= _to_int_array(map(len, tree_paths))[seq_indices]
            depths[is_node], node_paths = _pad_lists(list(chain.from_iterable(tree_paths)))
            positions[is_node] = (_to_int_array(prefix_lengths)[seq_indices] + depths - 1)[is_node]
            row_paths = np.zeros((len(rows), node_paths.shape[1]), np.int64)
            row_paths[is_node] = node_paths
        needs_logits = distance_to_end <= _to_int_array(num_logits)[seq_indices]
        return ForwardBatch(
            token_ids=_to_int_array(chain.from_iterable(token_ids)),
            positions=positions,
            kv_indices=kv_indices,
            seq_indices=seq_indices,
            depths=depths,
            tree_paths=row_paths,
            block_tables=_pad_lists(block_tables)[1],
            query_start_loc=query_start_loc,
            logits_indices=np.flatnonzero(needs_logits),
        )


def _to_int_array(values: Iterable[int]) -> IntArray:
    return np.fromiter(values, np.int64)


def _pad_lists(lists: Sequence[Sequence[int]]) -> tuple[IntArray, IntArray]:
    """Return the lengths of `lists`, and a matrix that has them as zero-padded rows."""
    flattened = array("q")
    for values in lists:
        flattened.extend(values)  # a memcpy if `values` is an `array` too
    lengths = _to_int_array(map(len, lists))
    padded = np.zeros((len(lists), lengths.max()), np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = flattened
    return lengths, padded
