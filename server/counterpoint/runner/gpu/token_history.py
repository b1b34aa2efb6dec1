"""The token history of each request, kept on the device so that a step never waits for the host."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from counterpoint.backends.cuda.transfer import copy_to_device
from counterpoint.models.batch import IntArray
from counterpoint.runner.gpu import history_kernels as kernels
from counterpoint.runner.gpu.input_batch import RequestSlotParams
from counterpoint.spec_decode.draft_length import MAX_DRAFT_TOKENS
from counterpoint.spec_decode.ngram import MAX_MATCH_LENGTH

_ROWS_PER_PROGRAM = 128
_NGRAM_SEARCH_BLOCK = 1024


class TokenHistory:
    """The token ids and token counts of each request, in device tensors indexed by request slot."""

    def __init__(self, num_request_slots: int, max_model_len: int, device: torch.device) -> None:
        self.device = device
        # The expert's prompt, then the output, then this step's draft tokens.
        max_history_length = max_model_len + MAX_DRAFT_TOKENS + 1
        self.token_ids = torch.zeros(
            (num_request_slots, max_history_length), dtype=torch.int32, device=device
        )
        # The columns are num_tokens, num_prompt_tokens and max_num_tokens.
        self.lengths = torch.zeros((num_request_slots, 3), dtype=torch.int64, device=device)

    def add_requests(self, requests: Sequence[RequestSlotParams]) -> None:
        table = np.array(
            [(r.slot, len(r.token_ids), r.num_prompt_tokens, r.max_num_tokens) for r in requests]
        )
        device_table = copy_to_device(table, self.device)
        self.lengths.index_copy_(0, device_table[:, 0], device_table[:, 1:])

        slots, num_tokens = table[:, 0], table[:, 1]
        token_ids = np.fromiter(chain.from_iterable(r.token_ids for r in requests), np.int32)
        index_offsets = slots * self.token_ids.shape[1] - (num_tokens.cumsum() - num_tokens)
        indices = np.arange(len(token_ids)) + index_offsets.repeat(num_tokens)
        self.token_ids.view(-1).index_copy_(
            0, copy_to_device(indices, self.device), copy_to_device(token_ids, self.device)
        )

    def update_input_ids_and_positions(self, history_lookups: IntArray, metadata: Tensor) -> None:
        """Overwrite the input ids and positions of a batch's leading rows from the token history.

        The host built `metadata` (see `backends.cuda.layout`) without the previous step's tokens.
        `history_lookups` has one entry for each row to update: (slot, the host's `num_tokens`, the
        row's offset from the request's last token).
        """
        kernels.update_input_ids_and_positions[(cdiv(len(history_lookups), _ROWS_PER_PROGRAM),)](
            metadata, copy_to_device(history_lookups, self.device), len(history_lookups),
            self.token_ids, self.token_ids.shape[1], self.lengths, _ROWS_PER_PROGRAM,
        )  # fmt: skip

    def propose_ngram_drafts(self, slots: IntArray, num_draft_tokens: int) -> None:
        """Draft the tokens that followed the longest earlier match of each history's suffix."""
        kernels.propose_ngram_drafts[(len(slots),)](
            copy_to_device(slots, self.device), num_draft_tokens,
            self.token_ids, self.token_ids.shape[1], self.lengths,
            MAX_MATCH_LENGTH, _NGRAM_SEARCH_BLOCK,
        )  # fmt: skip

    def accept_tokens(
        self, request_table: IntArray, sampled_token_ids: Tensor, num_sampled_tokens: Tensor
    ) -> None:
        """Append each request's sampled tokens, up to the first one that differs from its draft.

        `request_table` has one entry for each request: (slot, first row, draft token count).
        `num_sampled_tokens` receives the number of tokens appended to each request.
        """
        kernels.accept_tokens[(len(request_table),)](
            copy_to_device(request_table, self.device), sampled_token_ids, num_sampled_tokens,
            self.token_ids, self.token_ids.shape[1], self.lengths,
        )  # fmt: skip
