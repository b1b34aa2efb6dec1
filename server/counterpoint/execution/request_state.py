"""A model runner's state for one request."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.grammar import Grammar
from counterpoint.sampling.config import GREEDY_TEMPERATURE_EPS
from counterpoint.sampling.metadata import SamplingContext
from counterpoint.scheduling.output import DecodeRequest, NewRequestData, SampledTokens

logger = logging.getLogger(__name__)

_MAX_TERM_WEIGHT = 1e300  # keeps `term.weight / term.temperature` finite in float64


@dataclass(eq=False, slots=True)
class SequenceState:
    """The runner's copy of a sequence. The scheduler sends the last two fields in every step."""

    model: str
    token_ids: list[int]
    num_computed_tokens: int = 0
    block_table: Sequence[int] = ()


class RequestState:
    """The runner's copy of a request: its sequences, output, grammar and score weights."""

    def __init__(
        self, data: NewRequestData, eos_token_ids: frozenset[int], grammar: Grammar | None = None
    ) -> None:
        self.request = request = data.request
        self.grammar = grammar
        terms = request.terms if request.max_tokens else ()
        self.expert_seq = SequenceState(EXPERT, list(request.prompt))
        self.term_seqs = [SequenceState(term.model, list(term.prompt)) for term in terms]
        self.seqs = [self.expert_seq, *self.term_seqs]
        # The amateur's sequence. If it is not a term, it runs only to draft.
        self.draft_seq = next((seq for seq in self.term_seqs if seq.model == AMATEUR), None)
        if data.has_draft_only_seq:
            self.draft_seq = SequenceState(AMATEUR, list(request.prompt))
            self.seqs.append(self.draft_seq)
        self.has_draft_only_seq = data.has_draft_only_seq
        self.num_draft_slots = 0

        self.output_token_ids: list[int] = []
        self.num_remaining_tokens = request.max_tokens
        self.stop_token_ids = request.get_stop_token_ids(eos_token_ids)
        self.all_stop_token_ids = request.stop_token_ids | eos_token_ids  # even with ignore_eos
        self.reports_scores = request.logprobs is not None or request.explain > 0
        self.needs_host_scores = request.needs_host_scores
        # (term index, model name) pairs.
        self.term_keys = tuple(enumerate(term.model for term in terms))

        # Dividing the weights and the temperature by one scale keeps scores finite, and changes
        # no probability.
        sampling = request.sampling
        weights = [sampling.base_weight]
        for term in terms:
            weight = term.weight / term.temperature
            weights.append(min(max(weight, -_MAX_TERM_WEIGHT), _MAX_TERM_WEIGHT))
        self.score_scale = max(map(abs, weights))
        self.base_weight, *self.term_weights = (weight / self.score_scale for weight in weights)
        is_greedy = (
            not sampling.temperature_schedule
            and sampling.temperature < GREEDY_TEMPERATURE_EPS * self.score_scale
        )
        # With greedy sampling and no terms, only the top-1 token can be selected.
        self.alpha = 1.0 if is_greedy and not terms else sampling.alpha
        self._next_context: SamplingContext | None = None

    @property
    def draft_seq_is_only_term(self) -> bool:
        return self.term_seqs == [self.draft_seq]

    def update_sequences(self, decode: DecodeRequest) -> None:
        self.num_draft_slots = decode.num_draft_slots
        seq_updates = zip(self.seqs, decode.num_computed_tokens, decode.block_tables, strict=True)
        for seq, num_computed_tokens, block_table in seq_updates:
            seq.num_computed_tokens, seq.block_table = num_computed_tokens, block_table

    def create_beam(self, token_ids: Sequence[int]) -> Self:
        """Return a copy whose output is `token_ids`. In a beam search, `self` has no output."""
        beam = copy.copy(self)
        beam.seqs = [replace(seq, token_ids=[*seq.token_ids, *token_ids]) for seq in self.seqs]
        beam.expert_seq, *beam.term_seqs = beam.seqs
        beam.draft_seq = None
        beam.output_token_ids = list(token_ids)
        return beam

    def get_next_context(self) -> SamplingContext:
        if self._next_context is None:
            self._next_context = self.create_context(())
        return self._next_context

    def create_context(self, draft_token_ids: Sequence[int]) -> SamplingContext:
        request = self.request
        position = len(self.output_token_ids) + len(draft_token_ids)
        return SamplingContext(
            config=request.sampling,
            prompt_token_ids=request.prompt,
            output_token_ids=self.output_token_ids,
            draft_token_ids=draft_token_ids,
            temperature=request.sampling.get_temperature(position),
            suppressed_token_ids=self.all_stop_token_ids if position < request.min_tokens else (),
            grammar_bitmask=self.grammar.compute_bitmask(draft_token_ids) if self.grammar else None,
        )

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        """Only the last of `token_ids` may be a stop token."""
        self.output_token_ids += token_ids
        self.num_remaining_tokens -= len(token_ids)
        for seq in self.seqs:
            seq.token_ids += token_ids
        if token_ids[-1] in self.stop_token_ids:
            self.num_remaining_tokens = 0
        if self.grammar and self.num_remaining_tokens:
            self.grammar.consume_tokens(token_ids)
        # Without these features, `_next_context` stays valid: it aliases `output_token_ids`.
        if self.grammar or self.request.min_tokens or self.request.sampling.temperature_schedule:
            self._next_context = None

    def finish_with_failure(self) -> SampledTokens:
        """End the request, because the sampler found no token."""
        self.num_remaining_tokens = 0
        if self.grammar and self.grammar.has_failed:
            return SampledTokens(failure="grammar")
        logger.error(
            "Sampling failed for request_id=%d at output position %d: the scores contain NaN or "
            "are all -inf.",
            self.request.id,
            len(self.output_token_ids),
        )
        return SampledTokens(failure="error")
