"""Aborts, failures, cache salts, and deferred amateur tokens."""

from dataclasses import replace

import pytest
import torch

from counterpoint.models.causal_lm import CausalLM
from tests.engine.engine_helpers import create_contrastive_request, create_engine, run_to_completion

VALID_REQUEST = create_contrastive_request(0, range(10, 30), 20, temperature=1)


@pytest.mark.parametrize("abort_step", [0, 4, 14], ids=["queued", "in prefill", "in decode"])
def test_an_abort_does_not_affect_other_requests(abort_step):
    engine, _ = create_engine(max_num_batched_tokens=48)
    expected = run_to_completion(create_engine()[0], [VALID_REQUEST])
    aborted_request = create_contrastive_request(1, range(3, 63), 50)
    valid_result, aborted_result = run_to_completion(
        engine,
        [VALID_REQUEST, aborted_request],
        lambda step: step == abort_step and engine.abort_request(1),
    )
    assert [valid_result] == expected
    assert aborted_result.finish_reason is None
    assert bool(aborted_result.token_ids) == (abort_step == 14)


def test_a_failed_forward_pass_fails_its_requests_and_the_engine_continues(monkeypatch):
    engine, _ = create_engine(max_num_seqs=1)
    expected = run_to_completion(create_engine()[0], [VALID_REQUEST])
    forward = CausalLM.forward
    failures = [RuntimeError("out of memory")]

    def forward_with_failure(*arguments):
        if failures:
            raise failures.pop()
        return forward(*arguments)

    monkeypatch.setattr(CausalLM, "forward", forward_with_failure)
    failed_result, next_result = run_to_completion(
        engine, [replace(VALID_REQUEST, id=1), VALID_REQUEST]
    )
    assert failed_result.finish_reason == "error"
    assert [next_result] == expected
    assert next_result.num_cached_tokens == 0  # the failed pass cached no block


def test_a_nan_fails_only_its_own_request():
    engine, _ = create_engine()
    expected = run_to_completion(engine, [VALID_REQUEST])
    nan_request = create_contrastive_request(1, [4], 5, logit_bias=((3, torch.nan),))
    valid_result, failed_result = run_to_completion(engine, [VALID_REQUEST, nan_request])
    assert [valid_result] == expected
    assert (failed_result.token_ids, failed_result.finish_reason) == ([], "error")


def test_prefixes_are_shared_only_under_the_same_salt():
    engine, _ = create_engine()
    cached_token_counts = [
        run_to_completion(engine, [replace(VALID_REQUEST, cache_salt=salt)])[0].num_cached_tokens
        for salt in "abab"
    ]
    assert cached_token_counts == [0, 0, 16, 16]


def test_the_amateur_is_deferred_while_only_one_token_is_plausible(monkeypatch):
    engine, _ = create_engine("llama", "gpt2")
    forward = CausalLM.forward
    amateur_row_counts = []

    def forward_with_row_count(model, inputs, kv_cache):
        if model.config.num_kv_heads == 4:  # the amateur
            amateur_row_counts.append(sum(len(seq_input.token_ids) for seq_input in inputs))
        return forward(model, inputs, kv_cache)

    monkeypatch.setattr(CausalLM, "forward", forward_with_row_count)
    run_to_completion(engine, [create_contrastive_request(0, [5, 6], 40, alpha=1)])
    # The amateur runs only when its deferred tokens reach the CPU runner's limit of 16.
    assert amateur_row_counts == [16, 16]
