"""Builds the executor's input from a scheduled step, while the previous step is in flight."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.request_state import RequestState, SequenceState
from counterpoint.models.batch import SequenceInput
from counterpoint.runner.gpu.input_batch import (
    NOT_A_TERM,
    DecodeInput,
    InputBatch,
    RequestSlotParams,
)
from counterpoint.scheduling.output import DecodeRequest, PrefillChunk
from counterpoint.spec_decode.acceptance import get_request_class
from counterpoint.spec_decode.draft_length import DraftLengthPolicy

type Decodes = Mapping[RequestState, DecodeRequest]


@dataclass(slots=True)
class LaunchedStep:
    """A step's executor input, and the states of the requests that sample in it."""

    batch: InputBatch = field(default_factory=InputBatch)
    states: Decodes = field(default_factory=dict)  # in the order of `batch.slots`
    # The requests whose draft-only sequence also runs in this step.
    draft_only_states: set[RequestState] = field(default_factory=set)


class BatchBuilder:
    """Builds each step's `InputBatch`, and assigns the request slots.

    A request slot indexes the executor's per-request state. A request keeps its slot while it is in
    consecutive steps.
    """

    def __init__(
        self, num_request_slots: int, token_budget: int, policy: DraftLengthPolicy | None
    ) -> None:
        self._free_slots = list(range(num_request_slots))
        self._slots: dict[RequestState, int] = {}
        self._request_classes: dict[RequestState, Hashable] = {}
        self._token_budget = token_budget
        self._policy = policy

    def build_step(
        self, decodes: Decodes, prefills: Sequence[PrefillChunk], in_flight: LaunchedStep
    ) -> LaunchedStep:
        step = LaunchedStep(states=decodes)
        batch = step.batch
        self._assign_slots(step, in_flight)
        for chunk in prefills:
            seq_input = SequenceInput(chunk.token_ids, chunk.start, chunk.block_table)
            batch.prefills.setdefault(chunk.model, []).append(seq_input)
        draft_lengths = self._select_draft_lengths(decodes)

        expert_inputs: list[DecodeInput] = []
        other_inputs: defaultdict[str, list[DecodeInput]] = defaultdict(list)
        for index, (state, decode) in enumerate(decodes.items()):
            batch.slots.append(self._slots[state])
            batch.num_tokens.append(len(state.expert_seq.token_ids))
            for seq, block_table in zip(state.seqs, decode.block_tables, strict=True):
                seq.block_table = block_table
            expert_inputs.append(_create_decode_input(index, state.expert_seq))
            for term_index, seq in enumerate(state.term_seqs):
                weight = state.term_weights[term_index]
                other_inputs[seq.model].append(_create_decode_input(index, seq, term_index, weight))

            draft_length = draft_lengths.get(state, 0)
            if state.has_draft_only_seq:
                seq = state.seqs[-1]
                if state not in in_flight.states:
                    seq.num_computed_tokens = decode.num_computed_tokens[-1]
                if draft_length and self._catch_up_draft_seq(state, step, in_flight):
                    draft_length = 0
                if state in step.draft_only_states:
                    other_inputs[AMATEUR].append(_create_decode_input(index, seq))
            batch.num_draft_tokens.append(draft_length)
            if draft_length:
                draft_seq = state.draft_seq or state.expert_seq
                batch.draft_inputs.append(_create_decode_input(index, draft_seq))
        if decodes:
            batch.decodes = {**other_inputs, EXPERT: expert_inputs + other_inputs[EXPERT]}
        return step

    def record_acceptance(self, state: RequestState, num_verified: int, num_accepted: int) -> None:
        assert self._policy
        self._policy.record_acceptance(self._request_classes[state], num_verified, num_accepted)

    def _assign_slots(self, step: LaunchedStep, in_flight: LaunchedStep) -> None:
        for state in self._slots.keys() - step.states.keys() - in_flight.states.keys():
            self._free_slots.append(self._slots.pop(state))
            del self._request_classes[state]
        for state in step.states.keys() - self._slots.keys():
            slot = self._slots[state] = self._free_slots.pop()
            self._request_classes[state] = get_request_class(state)
            step.batch.new_requests.append(_create_slot_params(slot, state))

    def _select_draft_lengths(self, decodes: Decodes) -> dict[RequestState, int]:
        """Return the draft length of each request that is selected for drafting.

        A request with a grammar never drafts, because the host would need the draft tokens to
        compute its bitmasks.
        """
        classes = {
            state: self._request_classes[state]
            for state, decode in decodes.items()
            if decode.num_draft_slots and not state.grammar
        }
        if not (classes and self._policy):
            return {}
        length, selected_classes = self._policy.select_draft_length(
            len(decodes), Counter(classes.values())
        )
        return {
            state: length
            for state, request_class in classes.items()
            if request_class in selected_classes and decodes[state].num_draft_slots >= length
        }

    def _catch_up_draft_seq(
        self, state: RequestState, step: LaunchedStep, in_flight: LaunchedStep
    ) -> bool:
        """Add a prefill chunk for the tokens that a draft-only sequence has skipped, if any.

        Return whether it has skipped any. If so, it cannot draft before the next step.
        """
        seq = state.seqs[-1]
        skips_token_in_flight = (
            state in in_flight.states and state not in in_flight.draft_only_states
        )
        start, target = seq.num_computed_tokens, len(seq.token_ids) - 1 + skips_token_in_flight
        num_prefill_tokens = sum(len(c.token_ids) for c in step.batch.prefills.get(AMATEUR, ()))
        end = min(target, start + self._token_budget - num_prefill_tokens)
        if end > start:
            chunk = SequenceInput(seq.token_ids[start:end], start, seq.block_table)
            step.batch.prefills.setdefault(AMATEUR, []).append(chunk)
            seq.num_computed_tokens = end
        if end == target:
            step.draft_only_states.add(state)
        return start < target


def _create_decode_input(
    request_index: int, seq: SequenceState, term_index: int = NOT_A_TERM, weight: float = 0.0
) -> DecodeInput:
    ids = seq.token_ids
    return DecodeInput(request_index, term_index, weight, ids[-1], len(ids) - 1, seq.block_table)


def _create_slot_params(slot: int, state: RequestState) -> RequestSlotParams:
    request = state.request
    return RequestSlotParams(
        slot=slot,
        token_ids=state.expert_seq.token_ids,
        num_prompt_tokens=len(request.prompt),
        max_num_tokens=len(request.prompt) + request.max_tokens,
        sampling=request.sampling,
        score_scale=state.score_scale,
        base_weight=state.base_weight,
        alpha=state.alpha,
        min_tokens=request.min_tokens,
        all_stop_token_ids=state.all_stop_token_ids,
        num_logprobs=request.logprobs,
    )
