"""A model runner with no model, which checks every KV slot that a step reads.

A slot stores what a real key and value depend on: the cache salt, and the token prefix that ends at
its position. The runner exchanges only pickled messages, as if it were in another process.
"""

import functools
import pickle
import random
from collections import Counter
from dataclasses import dataclass, replace

from counterpoint.engine.protocol import AMATEUR, EXPERT, EngineCoreRequest, Logprobs
from counterpoint.scheduling.output import BeamContinuation, ModelRunnerOutput, SampledTokens

VOCAB_SIZE = 8
EOS_TOKEN_ID = 7
_INVALID_KV = None, ()  # the slot content that a rejected draft token leaves


class InjectedError(Exception):
    pass


@functools.cache
def compute_scores(prefix):
    """Return a negative score for each token id that can follow the tuple `prefix`."""
    rng = random.Random(hash(prefix))
    return [-rng.random() for _ in range(VOCAB_SIZE)]


def select_next_token(prefix):
    scores = compute_scores(prefix)
    return scores.index(max(scores))


def _copy_by_pickling(message):
    return pickle.loads(pickle.dumps(message))


@dataclass
class _SequenceState:
    model: str
    token_ids: tuple[int, ...]
    max_deferred_tokens: int | None
    num_computed_tokens: int = 0
    block_table: tuple[int, ...] = ()


@dataclass
class _RequestState:
    request: EngineCoreRequest
    seqs: list[_SequenceState]
    num_remaining_tokens: int
    num_steps_in_flight: int = 0


class FakeRunner:
    """A model runner whose tokens are a deterministic function of their prefix.

    `failure_rate` is the probability that a call raises, and that sampling fails for a row.
    """

    def __init__(self, capabilities, block_size, rng, failure_rate=0.0):
        self.capabilities = capabilities
        self.states = {}  # by request id
        self.failed_request_ids = set()  # only these requests may finish with an error
        self.event_counts = Counter()
        self._block_size = block_size
        self._rng = rng
        self._failure_rate = failure_rate
        self._kv_cache = {}  # by (model, slot)
        # These belong to the most recent call of `execute_model`.
        self._request_ids = set()
        self._output = ModelRunnerOutput()

    def execute_model(self, scheduled):
        scheduled = _copy_by_pickling(scheduled)
        for request_id in scheduled.finished_request_ids:
            self.states.pop(request_id, None)
        for request, has_draft_only_seq in scheduled.new_requests:
            assert request.id not in self.states
            self.states[request.id] = self._create_state(request, has_draft_only_seq)
        self._request_ids = {
            *(data.request.id for data in scheduled.new_requests),
            *(item.request_id for item in scheduled.prefills + scheduled.decodes),
            *scheduled.prompt_only_request_ids,
        }
        self._copy_slots(scheduled.kv_copies)
        self._output = ModelRunnerOutput()
        self._raise_at_random(self._request_ids)
        for chunk in scheduled.prefills:
            self._run_prefill(chunk)
        for decode in scheduled.decodes:
            if decode.beam_token_ids is None:
                self._run_decode(decode)
            else:
                self._run_beam(decode)
        for request_id in self._output.beam_continuations:
            if self._should_fail({request_id}):
                self._output.beam_continuations[request_id] = []

    def sample_tokens(self):
        self._raise_at_random(self._request_ids)
        output, request_ids = self._output, self._request_ids
        states = [self.states[request_id] for request_id in output.sampled]
        for state in states:
            state.num_steps_in_flight += 1

        def wait_for_output():
            for state in states:
                state.num_steps_in_flight -= 1
            self._raise_at_random(request_ids)
            return _copy_by_pickling(output)

        return wait_for_output

    def check_device(self):
        """The device survives every injected failure."""

    def _create_state(self, request, has_draft_only_seq):
        seqs = [_SequenceState(EXPERT, request.prompt, 1)]
        if request.max_tokens:
            max_deferred_tokens = self.capabilities.max_deferred_tokens
            for term in request.terms:
                seqs.append(_SequenceState(term.model, term.prompt, max_deferred_tokens))
        if has_draft_only_seq:
            seqs.append(_SequenceState(AMATEUR, request.prompt, None))
        return _RequestState(request, seqs, request.max_tokens)

    def _should_fail(self, request_ids):
        if self._rng.random() >= self._failure_rate:
            return False
        self.failed_request_ids |= request_ids
        return True

    def _raise_at_random(self, request_ids):
        if self._should_fail(request_ids):
            raise InjectedError

    def _copy_slots(self, kv_copies):
        """As on a device, every source is read before any target is written."""
        self._kv_cache |= {
            (model, target): self._kv_cache[model, source]
            for model, slot_pairs in kv_copies.items()
            for source, target in slot_pairs
        }
        self.event_counts["kv_copy"] += len(kv_copies)

    def _get_cache_key(self, seq, kv_index):
        """`seq` is a `_SequenceState` or a `PrefillChunk`."""
        block_index, offset = divmod(kv_index, self._block_size)
        return seq.model, seq.block_table[block_index] * self._block_size + offset

    def _run_forward(self, seq, salt, token_ids, start):
        """Check the KV of `token_ids[:start]`, and store the KV of the other tokens."""
        for kv_index in range(len(token_ids)):
            key = self._get_cache_key(seq, kv_index)
            expected_kv = salt, token_ids[: kv_index + 1]
            if kv_index < start:
                assert self._kv_cache.get(key) == expected_kv
            else:
                self._kv_cache[key] = expected_kv

    def _run_prefill(self, chunk):
        """Read the chunk's prefix from the KV cache, since `chunk` does not identify its sequence.

        A later decode checks the stored tokens against the sequence.
        """
        prefix = ()
        if chunk.start:
            _, prefix = self._kv_cache[self._get_cache_key(chunk, chunk.start - 1)]
            self.event_counts["prefill_continuation"] += 1
        assert len(prefix) == chunk.start
        token_ids = (*prefix, *chunk.token_ids)
        salt = self.states[chunk.request_id].request.cache_salt
        self._run_forward(chunk, salt, token_ids, chunk.start)
        first_prefix_length = len(token_ids) + 1 - len(chunk.logprob_token_ids)
        assert first_prefix_length > chunk.start
        for prefix_length, token_id in enumerate(chunk.logprob_token_ids, first_prefix_length):
            logprobs = Logprobs(compute_scores(token_ids[:prefix_length])[token_id], ())
            self._output.prompt_logprobs.setdefault(chunk.request_id, []).append(logprobs)

    def _update_seqs(self, seqs, decode, is_in_flight):
        seq_updates = zip(seqs, decode.num_computed_tokens, decode.block_tables, strict=True)
        for seq, num_computed_tokens, block_table in seq_updates:
            seq.block_table = block_table
            if not is_in_flight:  # otherwise the scheduler's count excludes the previous step
                seq.num_computed_tokens = num_computed_tokens
            if seq.max_deferred_tokens:
                assert 0 < len(seq.token_ids) - seq.num_computed_tokens <= seq.max_deferred_tokens

    def _run_decode(self, decode):
        state = self.states[decode.request_id]
        if not state.num_remaining_tokens:
            assert state.num_steps_in_flight  # the scheduler has not yet seen the last token
            return
        self.event_counts["overlapping_decode"] += state.num_steps_in_flight
        self._update_seqs(state.seqs, decode, state.num_steps_in_flight > 0)
        if self._should_fail({decode.request_id}):
            state.num_remaining_tokens = 0
            self._output.sampled[decode.request_id] = SampledTokens(failure="error")
            return

        num_draft_slots = decode.num_draft_slots
        if not self.capabilities.has_tree_drafts:
            num_draft_slots = min(num_draft_slots, state.num_remaining_tokens - 1)
        token_ids = self._generate_tokens(state, 1 + self._rng.randint(0, num_draft_slots))
        self.event_counts["accepted_draft"] += len(token_ids) - 1
        for seq in state.seqs:
            draft_start = len(seq.token_ids)
            seq.token_ids += token_ids
            if seq.max_deferred_tokens != 1 and self._rng.random() < 0.7:
                self.event_counts["deferred_sequence"] += 1
                continue
            for kv_index in range(draft_start, draft_start + num_draft_slots):
                self._kv_cache[self._get_cache_key(seq, kv_index)] = _INVALID_KV
            salt = state.request.cache_salt
            self._run_forward(seq, salt, seq.token_ids[:-1], seq.num_computed_tokens)
            seq.num_computed_tokens = len(seq.token_ids) - 1
        num_computed_tokens = [seq.num_computed_tokens for seq in state.seqs]
        self._output.sampled[decode.request_id] = SampledTokens(token_ids, num_computed_tokens)

    def _generate_tokens(self, state, max_tokens):
        stop_token_ids = state.request.get_stop_token_ids(frozenset([EOS_TOKEN_ID]))
        token_ids = ()
        while len(token_ids) < max_tokens and state.num_remaining_tokens:
            token_ids += (select_next_token(state.seqs[0].token_ids + token_ids),)
            state.num_remaining_tokens -= 1
            if token_ids[-1] in stop_token_ids:
                state.num_remaining_tokens = 0
        return token_ids

    def _run_beam(self, decode):
        state = self.states[decode.request_id]
        output_ids = tuple(decode.beam_token_ids)
        seqs = [replace(seq, token_ids=seq.token_ids + output_ids) for seq in state.seqs]
        self._update_seqs(seqs, decode, is_in_flight=False)
        for seq in seqs:
            self._run_forward(seq, state.request.cache_salt, seq.token_ids, seq.num_computed_tokens)
        scores = compute_scores(seqs[0].token_ids)
        continuations = [
            BeamContinuation(score, token_id, None) for token_id, score in enumerate(scores)
        ]
        self._output.beam_continuations.setdefault(decode.request_id, []).append(continuations)
        self.event_counts["beam_decode"] += 1
