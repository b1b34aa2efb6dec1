"""A mixed workload, and a wrapper that pickles every message to and from a model runner."""

import pickle
import random
from dataclasses import replace

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from counterpoint.engine.protocol import BeamSearchParams
from tests.engine.engine_helpers import (
    create_contrastive_request,
    create_random_requests,
    run_to_completion,
)
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE

SMALL_KV_CACHE = {"block_size": 3, "kv_cache_tokens": 120}


class PicklingRunner:
    """A model runner wrapper that copies every input and output by pickling it."""

    def __init__(self, runner):
        self._runner = runner
        self.scheduler_outputs, self.runner_outputs = [], []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def execute_model(self, scheduled):
        self.scheduler_outputs.append(pickle.loads(pickle.dumps(scheduled)))
        self._runner.execute_model(self.scheduler_outputs[-1])

    def sample_tokens(self):
        wait_for_output = self._runner.sample_tokens()

        def wait_for_copy():
            self.runner_outputs.append(pickle.loads(pickle.dumps(wait_for_output())))
            return self.runner_outputs[-1]

        return wait_for_copy


class ByteTokenizer:
    bos_token_id, eos_token_id, special_token_ids = None, EOS_TOKEN_ID, (EOS_TOKEN_ID,)
    tokens = tuple(bytes([token_id]) for token_id in range(VOCAB_SIZE))

    def __call__(self, text):
        return list(text)


def create_mixed_requests(num_random_requests):
    """Return requests with beams, grammars, logprobs and explanations, and their matchers."""
    tokenizer = LLTokenizer(TokenizerWrapper(ByteTokenizer()))
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_regex("[A-Z]{3}-[0-9]{2,4}"))
    eos_fields = {"ignore_eos": False}
    beam_fields = {"beams": BeamSearchParams(0, 3), "logprobs": 1}
    requests = [
        create_contrastive_request(0, range(5, 25), 8, 0.5, request_fields=beam_fields),
        create_contrastive_request(1, [5, 6], 12, 0.5, request_fields=eos_fields, temperature=1),
        create_contrastive_request(
            2, range(5, 40), 4, 0.5, request_fields={"score_prompt": True, "logprobs": 1}
        ),
        create_contrastive_request(3, [8], 12, 0.5, request_fields=eos_fields),
        create_contrastive_request(4, [9, 10], 3, 0.5, request_fields={"explain": 2}),
        create_contrastive_request(5, range(30, 80), 20, 0.1),
    ]
    for request in create_random_requests(random.Random(0), num_random_requests, sampled=True):
        requests.append(replace(request, id=len(requests)))
    return requests, {1: matcher, 3: matcher}


def run_with_pickling(engine, requests, matchers):
    """Return the results of the requests from `create_mixed_requests`, using a `PicklingRunner`.

    Assert that the run included preemptions, beams, accepted drafts, KV copies and grammars.
    """
    engine.runner = runner = PicklingRunner(engine.runner)
    results = run_to_completion(engine, requests, matchers=matchers)
    assert engine.scheduler.planner.num_preemptions
    assert any(output.beam_continuations for output in runner.runner_outputs)
    assert any(output.stats.num_accepted_tokens for output in runner.runner_outputs)
    assert any(scheduled.kv_copies for scheduled in runner.scheduler_outputs)
    assert bytes(results[1].token_ids)[3:4] == bytes(results[3].token_ids)[3:4] == b"-"
    return results
