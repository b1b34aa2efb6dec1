"""The engine's output matches the oracle, for every architecture and schedule."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from counterpoint.engine.protocol import EXPERT, EngineCoreRequest
from tests import oracle
from tests.engine.engine_helpers import (
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)
from tests.tiny import EOS_TOKEN_ID, MAX_MODEL_LEN, VARIANTS, VOCAB_SIZE

VARIANT_NAMES = list(VARIANTS)


@pytest.mark.parametrize(
    ("expert", "amateur"),
    list(zip(VARIANT_NAMES, VARIANT_NAMES[5:] + VARIANT_NAMES[:5], strict=True)),
)
def test_every_architecture_matches_the_oracle_as_expert_and_as_amateur(expert, amateur):
    requests = create_random_requests(random.Random(expert), 10)
    _, models = create_engine(expert, amateur)
    expected = [
        oracle.generate_greedy(models, request, VOCAB_SIZE, {EOS_TOKEN_ID}) for request in requests
    ]
    for settings in (
        {},
        {"max_num_batched_tokens": 1, "block_size": 1},
        {"max_num_batched_tokens": 7, "block_size": 5, "draft_strategy": "amateur_tree"},
        {"max_num_batched_tokens": 33, "block_size": 32, "draft_strategy": "int8_chain"},
        {
            "max_num_batched_tokens": 13,
            "block_size": 4,
            "draft_strategy": "amateur_tree",
            "kernels": False,
        },
    ):
        engine, _ = create_engine(expert, amateur, **settings)
        cold_results = run_to_completion(engine, requests)
        warm_results = run_to_completion(engine, requests)
        assert (
            [result.token_ids for result in cold_results]
            == [result.token_ids for result in warm_results]
            == expected
        )
        assert any(result.num_cached_tokens for result in warm_results)

    for kernels in (True, False):
        engine, _ = create_engine(
            expert, amateur, block_size=2, kv_cache_tokens=100, kernels=kernels
        )
        assert [result.token_ids for result in run_to_completion(engine, requests)] == expected
        assert engine.scheduler.planner.num_preemptions


@pytest.mark.parametrize("draft_strategy", [None, "amateur_tree", "int8_chain"])
@pytest.mark.parametrize("variant", ["gpt2", "phi3"])
def test_a_sequence_can_reach_max_model_len(variant, draft_strategy):
    engine, models = create_engine(variant, "mistral", draft_strategy)
    # Phi-3's max_model_len is the position at which its long RoPE factors would apply.
    assert engine.limits.max_model_len == MAX_MODEL_LEN
    request = create_contrastive_request(
        0, random.Random(0).choices(range(VOCAB_SIZE), k=MAX_MODEL_LEN - 20), 20
    )
    [result] = run_to_completion(engine, [request])
    assert (result.token_ids, result.finish_reason) == (
        oracle.generate_greedy(models, request, VOCAB_SIZE),
        "length",
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.15},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "min_p": 0.3},
    ],
)
def test_sampled_frequencies_match_the_oracle_probabilities(settings):
    engine, models = create_engine(max_num_seqs=512, max_num_batched_tokens=2048)
    requests = [
        create_contrastive_request(
            i, [5, 9], 1, 0.5, alpha=0.08, seed=i // 2, choice_index=i % 2, **settings
        )
        for i in range(4000)
    ]
    token_counts = Counter(result.token_ids[0] for result in run_to_completion(engine, requests))
    probs = oracle.compute_sampling_probs(
        oracle.compute_scores(models, requests[0], [], VOCAB_SIZE), **settings
    )
    assert len(probs) > 2
    assert token_counts.keys() <= probs.keys()
    expected = [prob * len(requests) for prob in probs.values()]
    assert chisquare([token_counts[token_id] for token_id in probs], expected).pvalue > 1e-3


@pytest.mark.parametrize("max_num_batched_tokens", [5, 256])
def test_logprobs_are_the_experts_raw_values_even_with_a_cached_prompt(max_num_batched_tokens):
    engine, models = create_engine(max_num_batched_tokens=max_num_batched_tokens)
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=90)
    request_fields = {"logprobs": 2, "score_prompt": True}
    request = create_contrastive_request(
        0, prompt, 5, request_fields=request_fields, repetition_penalty=2, logit_bias=((7, 3),)
    )
    for max_tokens in (5, 5, 0):
        [result] = run_to_completion(engine, [replace(request, max_tokens=max_tokens)])
        token_ids = prompt + result.token_ids
        logprobs = models[EXPERT](torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
        entries = result.prompt_logprobs + result.logprobs
        assert len(result.token_ids) == max_tokens
        for entry, token_id, position_logprobs in zip(
            entries, token_ids[1:], logprobs, strict=True
        ):
            assert entry.chosen == pytest.approx(float(position_logprobs[token_id]), abs=1e-4)
            expected_top_ids = position_logprobs[:VOCAB_SIZE].topk(2).indices.tolist()
            assert [token_id for token_id, _ in entry.top] == expected_top_ids


def test_unused_token_ids_are_never_sampled():
    engine, _ = create_engine("llama", None, vocab_size=50, unused_ids=frozenset({10, 20}))
    sampling = create_contrastive_request(0, [3], 100, alpha=0, temperature=50).sampling
    requests = [
        EngineCoreRequest(i, (3,), 100, replace(sampling, seed=i), ignore_eos=True)
        for i in range(10)
    ]
    sampled_ids = {
        token_id for result in run_to_completion(engine, requests) for token_id in result.token_ids
    }
    assert sampled_ids == set(range(50)) - {10, 20}


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}, {"temperature": 2, "top_k": 1}],
)
def test_near_greedy_sampling_settings_select_the_top_scoring_token(settings):
    engine, models = create_engine()
    request = create_contrastive_request(0, [4, 5, 6], 10, **settings)
    assert run_to_completion(engine, [request])[0].token_ids == oracle.generate_greedy(
        models, request, VOCAB_SIZE
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"amateur_weight": 1e300},
        {"base_weight": 1e-300, "temperature": 1},
        {"base_weight": 1e300, "temperature": 1e300},
        {"repetition_penalty": 1e-300, "temperature": 1, "top_p": 0.5},
        {"repetition_penalty": 1e300, "alpha": 0},
        {"temperature": 1, "seed": -(2**70), "top_k": 2**70},
    ],
)
def test_extreme_settings_still_generate_tokens(settings):
    [result] = run_to_completion(
        create_engine()[0], [create_contrastive_request(0, [4, 5, 6], 10, **settings)]
    )
    assert (len(result.token_ids), result.finish_reason) == (10, "length")
