"""With the CPU kernels, a request's tokens and logprobs depend only on its own settings."""

import random

import pytest

from counterpoint.engine.protocol import EXPERT, EngineCoreRequest
from tests.engine.engine_helpers import (
    count_forward_passes,
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)


@pytest.mark.parametrize("weights", ["auto", "fp16", "int8"])
@pytest.mark.parametrize(
    ("expert", "amateur"), [("gpt2", "opt"), ("gemma2", "qwen3"), ("phi3", "neox")]
)
def test_batching_caching_speculation_and_preemption_give_bit_identical_results(
    expert, amateur, weights
):
    requests = create_random_requests(random.Random(expert + weights), 24, sampled=True)
    # No sequence fills a 128-token block, so nothing enters the prefix cache.
    engine, _ = create_engine(expert, amateur, weights=weights, block_size=128)
    unbatched_results = [run_to_completion(engine, [request])[0] for request in requests]
    assert any(result.logprobs for result in unbatched_results)

    for draft_strategy in (None, "amateur_tree", "int8_chain"):
        engine, _ = create_engine(expert, amateur, draft_strategy, weights=weights)
        assert run_to_completion(engine, requests) == unbatched_results
        cached_results = [run_to_completion(engine, [request])[0] for request in requests]
        assert cached_results == unbatched_results
        assert any(result.num_cached_tokens for result in cached_results)

        small_limits = {"kv_cache_tokens": 120, "block_size": 3, "max_num_batched_tokens": 50}
        engine, _ = create_engine(expert, amateur, draft_strategy, weights=weights, **small_limits)
        assert run_to_completion(engine, requests) == unbatched_results
        assert engine.scheduler.planner.num_preemptions


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    ("draft_strategy", "amateur_seed"), [("amateur_tree", 0), ("int8_chain", 1)]
)
def test_an_accurate_draft_model_saves_most_expert_passes(
    draft_strategy, amateur_seed, temperature
):
    # With amateur_seed=0, the amateur has the same weights as the expert.
    engine, _ = create_engine("llama", "llama", draft_strategy, seeds=(0, amateur_seed))
    request = create_contrastive_request(
        0, [5, 6, 7], 100, 0.1, temperature=temperature, frequency_penalty=0.01
    )
    assert count_forward_passes(EXPERT, engine, request)[1] < 40


def test_ngram_drafts_reduce_the_steps_of_a_repetitive_output():
    [result] = run_to_completion(
        create_engine("gpt2", None, "amateur_tree")[0],
        [EngineCoreRequest(0, (5, 6), 100, ignore_eos=True)],
    )
    assert len(set(result.token_ids)) < 20
    assert result.num_outputs < 50


@pytest.mark.parametrize("kernels", [True, False])
def test_a_chat_template_prefix_that_ends_mid_block_is_cached_and_changes_no_result(kernels):
    requests = [create_contrastive_request(i, [*range(3, 24), *[30 + i] * 12], 8) for i in range(4)]
    uncached_results = [
        run_to_completion(create_engine(kernels=kernels)[0], [request])[0] for request in requests
    ]
    engine, _ = create_engine(kernels=kernels, template_prefix_ids=tuple(range(3, 24)))
    results = [run_to_completion(engine, [request])[0] for request in requests]
    assert results == uncached_results
    assert [result.num_cached_tokens for result in results] == [0, 21, 21, 21]


def test_choices_differ_from_each_other_and_are_reproducible():
    engine, _ = create_engine()
    requests = [
        create_contrastive_request(i, range(3, 43), 12, temperature=1, seed=0, choice_index=i)
        for i in range(4)
    ]
    results = run_to_completion(engine, requests)
    assert len({tuple(result.token_ids) for result in results}) == 4
    # The choices share one prefill.
    assert [result.num_cached_tokens for result in results] == [0, 32, 32, 32]
    assert run_to_completion(engine, requests) == results
