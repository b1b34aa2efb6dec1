"""Beam search over the sum of token scores.

In each step, the plausible continuations of all beams are ranked together. Those among the best
`beam_width` that end the sequence become hypotheses. The best `beam_width` of the others, or as
many as there are, become the next beams. A hypothesis ranks by `score / length ** length_penalty`.

The search stops early once it has `beam_width` hypotheses and no beam can overtake the last of
them. That bound requires token scores of at most 0. A term with a negative weight can make them
positive, so the search then runs until no beam is left, at `max_tokens` at the latest.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from counterpoint.engine.protocol import EngineCoreOutput, EngineCoreRequest, FinishReason, Logprobs
from counterpoint.scheduling.output import BeamContinuation, DecodeRequest, KVCopies
from counterpoint.scheduling.sequence import Sequence
from counterpoint.scheduling.sequence_group import SequenceGroup


class _Beam(NamedTuple):
    seqs: list[Sequence]
    score: float = 0.0
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()


class _BeamCandidate(NamedTuple):
    """A beam extended by one token."""

    parent_index: int
    score: float
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]


class _BeamHypothesis(NamedTuple):
    normalized_score: tuple[float, float]
    candidate: _BeamCandidate
    finish_reason: FinishReason


class BeamSearchGroup(SequenceGroup):
    def __init__(
        self,
        request: EngineCoreRequest,
        create_seqs: Callable[[], list[Sequence]],
        stop_token_ids: frozenset[int],
    ) -> None:
        assert request.beams
        self._beams = [_Beam(create_seqs())]
        super().__init__(request, self._beams[0].seqs, stop_token_ids)
        self.beam_width = request.beams.width
        self._length_penalty = request.beams.length_penalty
        self._create_seqs = create_seqs
        self._hypotheses: list[_BeamHypothesis] = []
        sampling = request.sampling
        self._scores_only_decrease = (
            all(term.weight >= 0 for term in request.terms)
            and all(bias <= 0 for _, bias in sampling.logit_bias)
            and min(sampling.presence_penalty, sampling.frequency_penalty) >= 0
            and sampling.repetition_penalty >= 1
        )

    def free_blocks(self) -> None:
        """Free the blocks, and restart the search from the prompt.

        Resuming the current beams instead would recompute their shared prefix into separate blocks.
        """
        super().free_blocks()
        if self._beams[0].token_ids:
            self._hypotheses = []
            self._set_beams([_Beam(self._create_seqs())])

    def create_decode_requests(self, num_draft_slots: int) -> list[DecodeRequest]:
        return [
            DecodeRequest(
                self.request.id,
                [seq.num_computed_tokens for seq in beam.seqs],
                [seq.block_table for seq in beam.seqs],
                beam_token_ids=beam.token_ids,
            )
            for beam in self._beams
        ]

    def extend_beams(
        self, continuations: list[list[BeamContinuation]], copies: KVCopies
    ) -> list[EngineCoreOutput]:
        """Advance by one token. Only the step that ends the search returns outputs."""
        for seq in self.seqs:
            seq.num_computed_tokens = len(seq.token_ids)
            seq.cache_full_blocks()
        if not (candidates := self._rank_candidates(continuations)):
            return [EngineCoreOutput(id_, finish_reason="error") for id_ in self.requests]

        active_candidates = []
        for rank, candidate in enumerate(candidates):
            is_stopped = candidate.token_ids[-1] in self.stop_token_ids
            if not is_stopped and self.num_remaining_tokens > 1:
                active_candidates.append(candidate)
            elif rank < self.beam_width:
                self._add_hypothesis(candidate, "stop" if is_stopped else "length")
        del active_candidates[self.beam_width :]

        if not active_candidates or self._can_stop_early(active_candidates[0]):
            return self._create_outputs()
        self._set_beams(self._create_beams(active_candidates, copies))
        return []

    def _rank_candidates(self, continuations: list[list[BeamContinuation]]) -> list[_BeamCandidate]:
        candidates = []
        for index, beam_continuations in enumerate(continuations):
            beam = self._beams[index]
            for score, token_id, logprobs in beam_continuations:
                all_logprobs = (*beam.logprobs, logprobs) if logprobs else ()
                token_ids = (*beam.token_ids, token_id)
                candidates.append(
                    _BeamCandidate(index, beam.score + score, token_ids, all_logprobs)
                )
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def _add_hypothesis(self, candidate: _BeamCandidate, finish_reason: FinishReason) -> None:
        normalized_score = self._normalize_score(candidate.score, len(candidate.token_ids))
        self._hypotheses.append(_BeamHypothesis(normalized_score, candidate, finish_reason))
        self._hypotheses.sort(key=lambda hypothesis: hypothesis.normalized_score, reverse=True)
        del self._hypotheses[self.beam_width :]

    def _create_beams(self, candidates: list[_BeamCandidate], copies: KVCopies) -> list[_Beam]:
        """The first child of a beam reuses that beam's sequences. Later children fork them."""
        parent_indices = {candidate.parent_index for candidate in candidates}
        for index, beam in enumerate(self._beams):
            if index not in parent_indices:
                for seq in beam.seqs:
                    seq.free_blocks()
        beams = []
        for parent_index, score, token_ids, logprobs in candidates:
            seqs = self._beams[parent_index].seqs
            if parent_index in parent_indices:
                parent_indices.remove(parent_index)
            else:
                seqs = [seq.fork(copies) for seq in seqs]
            beams.append(_Beam(seqs, score, token_ids, logprobs))
        for beam in beams:
            for seq in beam.seqs:
                seq.token_ids.append(beam.token_ids[-1])
        return beams

    def _set_beams(self, beams: list[_Beam]) -> None:
        self._beams = beams
        self.seqs = [seq for beam in beams for seq in beam.seqs]
        self.expert_seq = self.seqs[0]
        self.num_remaining_tokens = self.request.max_tokens - len(beams[0].token_ids)

    def _normalize_score(self, score: float, length: int) -> tuple[float, float]:
        """Return a key that orders as `score / length ** length_penalty`, and cannot overflow."""
        if not score:
            return 0.0, 0.0
        sign = math.copysign(1, score)
        return sign, sign * (math.log(abs(score)) - self._length_penalty * math.log(length))

    def _can_stop_early(self, best_candidate: _BeamCandidate) -> bool:
        if not self._scores_only_decrease or len(self._hypotheses) < self.beam_width:
            return False
        lengths = len(best_candidate.token_ids), self.request.max_tokens
        upper_bound = max(self._normalize_score(best_candidate.score, length) for length in lengths)
        return upper_bound <= self._hypotheses[-1].normalized_score

    def _create_outputs(self) -> list[EngineCoreOutput]:
        outputs = []
        for request_id, request in self.requests.items():
            rank = min(request.sampling.choice_index, len(self._hypotheses) - 1)
            _, candidate, finish_reason = self._hypotheses[rank]
            outputs.append(
                EngineCoreOutput(
                    request_id,
                    candidate.token_ids,
                    candidate.logprobs,
                    tuple(self.prompt_logprobs),
                    self.num_cached_tokens or 0,
                    finish_reason,
                )
            )
        return outputs
