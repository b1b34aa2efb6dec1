"""The GPU runner matches the oracle, with overlapping steps, speculation and preemption."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from counterpoint.engine.protocol import AMATEUR, EngineCoreRequest
from tests import oracle
from tests.devices import IS_INTERPRETED, requires_gpu
from tests.engine.engine_helpers import (
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)
from tests.engine.serialization_helpers import (
    SMALL_KV_CACHE,
    create_mixed_requests,
    run_with_pickling,
)
from tests.runner.gpu_engine_helpers import create_gpu_engine
from tests.tiny import EOS_TOKEN_ID, MAX_MODEL_LEN, VOCAB_SIZE

NUM_REQUESTS = 6 if IS_INTERPRETED else 48
# An amateur with the expert's weights has many of its drafts accepted.
IDENTICAL_MODEL_PAIR = {"expert": "llama", "amateur": "llama", "seeds": (0, 0)}


def create_requests(seed, sampled=True):
    requests = create_random_requests(random.Random(seed), NUM_REQUESTS, sampled)
    return [replace(request, score_prompt=False) for request in requests]


def run_reference(requests, **model_settings):
    return run_to_completion(create_engine(kernels=False, **model_settings)[0], requests)


def assert_same_results(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.token_ids, result.finish_reason) == (
            expected.token_ids,
            expected.finish_reason,
        )
        for entry, expected_entry in zip(result.logprobs, expected.logprobs, strict=True):
            assert entry.chosen == pytest.approx(expected_entry.chosen, abs=1e-3)
            assert dict(entry.top) == pytest.approx(dict(expected_entry.top), abs=1e-3)


def record_step_stats(engine):
    """Return a list to which every later step of `engine` appends its `IterationStats`."""
    step_stats = []
    run_step = engine.step

    def run_step_and_record():
        outputs = run_step()
        step_stats.append(outputs.stats)
        return outputs

    engine.step = run_step_and_record
    return step_stats


def test_greedy_requests_equal_the_oracle_with_cold_and_warm_caches():
    requests = create_requests(0, sampled=False)
    engine, models = create_gpu_engine(max_num_batched_tokens=37, block_size=5)
    expected = [
        oracle.generate_greedy(models, request, VOCAB_SIZE, {EOS_TOKEN_ID}) for request in requests
    ]
    cold_results = run_to_completion(engine, requests)
    warm_results = run_to_completion(engine, requests)
    assert (
        [result.token_ids for result in cold_results]
        == [result.token_ids for result in warm_results]
        == expected
    )
    assert any(result.num_cached_tokens for result in warm_results)


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (1, {"async_scheduling": False}),
        (2, {"block_size": 2, "kv_cache_tokens": 90}),
        (3, {"speculate": True, "block_size": 4}),
        (
            4,
            {
                "speculate": True,
                "block_size": 2,
                "kv_cache_tokens": 90,
                "max_num_batched_tokens": 9,
            },
        ),
        (5, {"speculate": True, "async_scheduling": False, "max_num_seqs": 2}),
    ],
)
def test_sampled_requests_equal_the_reference_engine(seed, settings):
    requests = create_requests(seed)
    engine, _ = create_gpu_engine(**IDENTICAL_MODEL_PAIR, **settings)
    step_stats = record_step_stats(engine)
    assert_same_results(
        run_to_completion(engine, requests), run_reference(requests, **IDENTICAL_MODEL_PAIR)
    )
    assert bool(engine.scheduler.planner.num_preemptions) == ("kv_cache_tokens" in settings)
    assert any(stats.num_accepted_tokens for stats in step_stats) == ("speculate" in settings)


@pytest.mark.parametrize("amateur_weight", [0, 0.3])
def test_drafts_are_accepted_up_to_the_end_of_the_context(amateur_weight):
    settings = {"expert": "gpt2", "amateur": "gpt2", "seeds": (0, 0)}
    engine, models = create_gpu_engine(**settings, speculate=True, kv_cache_tokens=MAX_MODEL_LEN)
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=MAX_MODEL_LEN - 21)
    request = create_contrastive_request(0, prompt, 21, amateur_weight)
    request = replace(request, terms=request.terms if amateur_weight else ())
    [result] = run_to_completion(engine, [request])
    assert result.token_ids == oracle.generate_greedy(models, request, VOCAB_SIZE)
    # Each step returns one output, so the 21 tokens took at most 6 steps.
    assert result.num_outputs <= 6
    # The KV blocks that the first request cached are correct, including the draft model's.
    cache_hit_request = create_contrastive_request(1, [*prompt, *result.token_ids[:-3]], 3, 0.3)
    [result] = run_to_completion(engine, [cache_hit_request])
    assert result.token_ids == oracle.generate_greedy(models, cache_hit_request, VOCAB_SIZE)
    assert result.num_cached_tokens == MAX_MODEL_LEN - 16


def test_a_stop_token_among_accepted_drafts_ends_the_output():
    engine, models = create_gpu_engine(**IDENTICAL_MODEL_PAIR, speculate=True)
    request = create_contrastive_request(0, [5, 9, 11], 12, 0.1)
    token_ids = oracle.generate_greedy(models, request, VOCAB_SIZE)
    [result] = run_to_completion(
        engine, [replace(request, stop_token_ids=frozenset([token_ids[4]]))]
    )
    assert result.token_ids == token_ids[: token_ids.index(token_ids[4]) + 1]
    assert result.finish_reason == "stop"


def test_aborting_requests_while_their_step_is_in_flight_affects_no_other_request():
    requests = [
        create_contrastive_request(i, [5 + i, 9, 11], 8, temperature=1, seed=i) for i in range(5)
    ]
    engine, _ = create_gpu_engine(max_num_seqs=2)
    results = run_to_completion(
        engine, requests, lambda step: step in (2, 3) and engine.abort_request(step - 2)
    )
    assert_same_results(results[2:], run_reference(requests[2:]))
    assert [result.finish_reason for result in results[:2]] == [None, None]


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_a_mixed_workload_with_pickled_messages_equals_the_reference_engine(async_scheduling):
    requests, matchers = create_mixed_requests(0 if IS_INTERPRETED else 24)
    engine, _ = create_gpu_engine(
        **IDENTICAL_MODEL_PAIR, **SMALL_KV_CACHE, speculate=True, async_scheduling=async_scheduling
    )
    results = run_with_pickling(engine, requests, matchers)
    reference_engine, _ = create_engine(kernels=False, **IDENTICAL_MODEL_PAIR)
    assert_same_results(results, run_to_completion(reference_engine, requests, matchers=matchers))
    # Request 2 scores a 35-token prompt, and request 4 explains its 3 output tokens.
    assert (len(results[2].prompt_logprobs), len(results[4].explanations)) == (34, 3)


def test_running_out_of_memory_fails_only_the_requests_of_that_step(monkeypatch):
    engine, models = create_gpu_engine(max_num_seqs=2)
    requests = [create_contrastive_request(i, [5 + i, 9], 5) for i in range(3)]

    def inject_fault(step):
        monkeypatch.undo()
        if step == 2:
            failing_forward = mock.Mock(side_effect=torch.OutOfMemoryError)
            monkeypatch.setattr(
                engine.runner.models.states[AMATEUR].kv_cache, "run_forward", failing_forward
            )

    results = run_to_completion(engine, requests, inject_fault)
    assert [result.finish_reason for result in results] == ["error", "error", "length"]
    assert results[2].token_ids == oracle.generate_greedy(models, requests[2], VOCAB_SIZE)


@requires_gpu
def test_a_step_synchronizes_only_to_wait_for_the_previous_output():
    engine, _ = create_gpu_engine(**IDENTICAL_MODEL_PAIR, speculate=True)
    requests = [*create_requests(7), EngineCoreRequest(NUM_REQUESTS, tuple(range(3, 100)), 20)]
    torch.cuda.set_sync_debug_mode("error")  # waiting for a CUDA event does not raise
    try:
        results = run_to_completion(engine, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {result.finish_reason for result in results} == {"length", "stop"}
