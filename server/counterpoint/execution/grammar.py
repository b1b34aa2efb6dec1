"""Tracks an output's state in its grammar, and computes token bitmasks."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from counterpoint.concurrency import ShutdownSafeExecutor

_NUM_THREADS = 8  # llguidance releases the GIL while it computes a bitmask
_executor = ShutdownSafeExecutor(_NUM_THREADS, "grammar-bitmask")


class Grammar:
    """The llguidance matcher of one output."""

    def __init__(self, initial_matcher: LLMatcher) -> None:
        self._matcher = initial_matcher.deep_copy()

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    def accepts_tokens(self, draft_token_ids: Sequence[int]) -> bool:
        return self._matcher.validate_tokens(list(draft_token_ids)) == len(draft_token_ids)

    def compute_bitmask(self, draft_token_ids: Sequence[int] = ()) -> bytes:
        """Return one bit for each token, set if the grammar allows it after `draft_token_ids`.

        The grammar must accept `draft_token_ids`.
        """
        matcher = self._matcher
        if draft_token_ids:
            # Advance a copy, because a matcher can return a stale bitmask after `rollback`.
            matcher = matcher.deep_copy()
            matcher.consume_tokens(list(draft_token_ids))
        bitmask = matcher.compute_bitmask()
        # A matcher that has exceeded one of its limits allows EOS, as if the text were complete.
        # Return an all-zero bitmask instead.
        return bytes(len(bitmask)) if matcher.is_error() else bitmask

    def consume_tokens(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            self._matcher.consume_tokens(list(token_ids))


def compute_bitmasks(grammars: Sequence[Grammar]) -> NDArray[np.int32]:
    """Return the bitmask of each grammar as one row. They are computed in parallel."""
    slice_size = -(-len(grammars) // _NUM_THREADS)
    slices = [grammars[start : start + slice_size] for start in range(0, len(grammars), slice_size)]
    bitmasks = bytearray().join(_executor.map(_join_bitmasks, slices))
    return np.frombuffer(bitmasks, np.int32).reshape(len(grammars), -1)


def _join_bitmasks(grammars: Sequence[Grammar]) -> bytes:
    return b"".join(grammar.compute_bitmask() for grammar in grammars)
