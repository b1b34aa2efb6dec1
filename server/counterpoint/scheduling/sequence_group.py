"""The unit of scheduling: all the sequences that share one output."""

from collections import Counter
from collections.abc import Iterable

from counterpoint.engine.protocol import EngineCoreOutput, EngineCoreRequest, FinishReason, Logprobs
from counterpoint.scheduling.output import DecodeRequest, SampledTokens
from counterpoint.scheduling.sequence import Sequence


class SequenceGroup:
    def __init__(
        self,
        request: EngineCoreRequest,
        seqs: Iterable[Sequence],
        stop_token_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.request = request
        self.requests = {request.id: request}  # unfinished; only a beam search has several
        self.seqs = list(seqs)
        self.expert_seq = self.seqs[0]
        self.stop_token_ids = stop_token_ids
        self.beam_width = 1  # how many sequences the group counts as against `max_num_seqs`
        self.num_remaining_tokens = request.max_tokens
        self.num_pending_tokens = 0  # the most output tokens that the steps in flight can add
        self.num_cached_tokens: int | None = None  # the expert's cache hits at the first admission
        self.is_decoding = False  # set by the planner once the prefill is complete
        self.prompt_logprobs: list[Logprobs] = []
        # Sampling does not need a draft-only sequence, so it counts
        # as neither a decode row nor prefill tokens.
        num_seqs_by_model = Counter(seq.model for seq in self.seqs if not seq.is_draft_only)
        self._max_seqs_per_model = max(num_seqs_by_model.values())

    @property
    def num_decode_rows(self) -> int:
        """The most rows that one model runs to decode a token for every beam."""
        return self.beam_width * self._max_seqs_per_model

    @property
    def num_unscored_tokens(self) -> int:
        """The number of prompt tokens whose requested logprobs are still missing."""
        num_requested = len(self.request.prompt) - 1 if self.request.score_prompt else 0
        return num_requested - len(self.prompt_logprobs)

    def count_prefill_tokens(self) -> int:
        """Return the most tokens that one model must run before this group's decode rows."""
        token_counts: Counter[str] = Counter()
        for seq in self.seqs:
            if not seq.is_draft_only:
                token_counts[seq.model] += max(0, seq.num_uncomputed_tokens - 1)
        return max(token_counts.values())

    def find_prefilling_seq(self) -> Sequence | None:
        """Return a sequence that is still in prefill, if there is one.

        A decoding term's sequence can also exceed `max_deferred_tokens`, so a term counts as in
        prefill only above twice that many uncomputed tokens.
        """
        if self.expert_seq.needs_prefill:
            return self.expert_seq
        for seq in self.seqs:
            if seq.max_deferred_tokens and seq.num_uncomputed_tokens > 2 * seq.max_deferred_tokens:
                return seq
        return None

    def get_max_cached_tokens(self, seq: Sequence) -> int:
        """Return how many tokens may come from the prefix cache, which has no logits."""
        if seq is self.expert_seq and self.num_unscored_tokens:
            return len(self.prompt_logprobs)
        return len(seq.token_ids) - 1

    def allocate_slots(self, num_lookahead_slots: int = 0) -> bool:
        """Allocate blocks for every sequence's tokens and lookahead slots, or for none of them."""
        block_owners: list[Sequence] = []  # one entry for each missing block
        for seq in self.seqs:
            block_size = seq.pool.block_size
            num_slots = len(seq.token_ids) + num_lookahead_slots
            if (num_missing_slots := num_slots - len(seq.block_table) * block_size) > 0:
                block_owners += [seq] * -(-num_missing_slots // block_size)
        if block_owners:
            pools = [seq.pool for seq in block_owners]
            if any(pools.count(pool) > pool.num_free_blocks for pool in set(pools)):
                return False
            for seq in block_owners:
                seq.block_table.append(seq.pool.allocate_block())
        return True

    def free_blocks(self) -> None:
        for seq in self.seqs:
            seq.free_blocks()

    def create_decode_requests(self, num_draft_slots: int) -> list[DecodeRequest]:
        num_computed_tokens = [seq.num_computed_tokens for seq in self.seqs]
        return [
            DecodeRequest(
                self.request.id,
                num_computed_tokens,
                [seq.block_table for seq in self.seqs],
                num_draft_slots,
            )
        ]

    def append_tokens(self, sampled: SampledTokens) -> EngineCoreOutput:
        token_ids, num_computed_tokens, logprobs, explanations, _ = sampled
        is_first_output = self.num_remaining_tokens == self.request.max_tokens
        self.num_remaining_tokens -= len(token_ids)
        for seq, num_computed in zip(self.seqs, num_computed_tokens, strict=False):
            seq.token_ids += token_ids
            if seq.block_table:  # it is empty if the group was preempted during the step
                seq.num_computed_tokens = num_computed
                seq.cache_full_blocks()
                if not self.num_pending_tokens:
                    seq.free_lookahead_blocks()

        finish_reason: FinishReason | None = None
        if token_ids and token_ids[-1] in self.stop_token_ids:
            finish_reason = "stop"
        elif not self.num_remaining_tokens:
            finish_reason = "length"
        return EngineCoreOutput(
            self.request.id,
            token_ids,
            logprobs,
            tuple(self.prompt_logprobs) if is_first_output else (),
            self.num_cached_tokens or 0,
            finish_reason,
            explanations,
        )
