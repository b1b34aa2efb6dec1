"""Explanations and step statistics match the oracle, and `explain` changes no output."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from counterpoint.engine.protocol import AMATEUR, EXPERT
from tests import oracle
from tests.engine.engine_helpers import (
    count_forward_passes,
    create_contrastive_request,
    create_engine,
    create_random_requests,
    run_to_completion,
)
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE


def create_explained_requests(count):
    requests = create_random_requests(random.Random(1), count, sampled=True)
    return [replace(request, explain=(1, 4, 20)[request.id % 3]) for request in requests]


def assert_explanation_matches_oracle(models, request, output_ids, sampled_id, explanation):
    sampling, candidates = request.sampling, explanation.candidates
    scores = oracle.compute_scores(models, request, output_ids, VOCAB_SIZE, {EOS_TOKEN_ID})
    expert_only_request = replace(request, terms=(), sampling=replace(sampling, base_weight=1))
    expert_logprobs = oracle.compute_scores(
        models, expert_only_request, output_ids, VOCAB_SIZE, {EOS_TOKEN_ID}
    )
    probs = {sampled_id: 1.0}
    if temperature := sampling.get_temperature(len(output_ids)):
        truncation_params = sampling.top_k, sampling.top_p, sampling.min_p
        probs = oracle.compute_sampling_probs(scores, temperature, *truncation_params)

    plausible_ids = [
        token_id
        for token_id in scores.argsort(descending=True).tolist()
        if scores[token_id] > -math.inf
    ]
    other_ids = [token_id for token_id in plausible_ids if token_id != sampled_id]
    expected_ids = [sampled_id, *other_ids][: request.explain]
    assert explanation.plausible == len(plausible_ids)
    assert [candidate.token for candidate in candidates] == sorted(
        expected_ids, key=plausible_ids.index
    )

    amateur_logprobs = [None] * VOCAB_SIZE
    for term in request.terms[:1]:
        logits = oracle.compute_next_logits(models[AMATEUR], [*term.prompt, *output_ids])
        amateur_logprobs = (logits / term.temperature).log_softmax(0).tolist()
    for candidate in candidates:
        token_id = candidate.token
        expected = (
            float(expert_logprobs[token_id]),
            amateur_logprobs[token_id],
            float(scores[token_id]),
            probs.get(token_id, 0.0),
        )
        actual = candidate.expert, candidate.amateur, candidate.score, candidate.probability
        assert actual == pytest.approx(expected, abs=5e-4)


def test_explanations_match_the_oracle():
    engine, models = create_engine()
    requests = create_explained_requests(18)
    for request, result in zip(requests, run_to_completion(engine, requests), strict=True):
        positions = enumerate(zip(result.token_ids, result.explanations, strict=True))
        for position, (sampled_id, explanation) in positions:
            assert_explanation_matches_oracle(
                models, request, result.token_ids[:position], sampled_id, explanation
            )


@pytest.mark.parametrize("draft_strategy", [None, "amateur_tree", "int8_chain"])
def test_explain_changes_no_token_and_batching_changes_no_explanation(draft_strategy):
    requests = create_explained_requests(12)
    reference_engine, _ = create_engine()
    unbatched_results = [run_to_completion(reference_engine, [request])[0] for request in requests]
    engine, _ = create_engine(draft_strategy=draft_strategy, block_size=3, kv_cache_tokens=150)
    assert run_to_completion(engine, requests) == unbatched_results
    unexplained_results = run_to_completion(
        engine, [replace(request, explain=0) for request in requests]
    )
    assert unexplained_results == [replace(result, explanations=[]) for result in unbatched_results]


def collect_step_stats(engine, requests):
    engine.add_requests(requests)
    step_stats = []
    while engine.has_work:
        step_stats.append(engine.step().stats)
    return step_stats


@pytest.mark.parametrize("draft_strategy", [None, "amateur_tree", "int8_chain"])
def test_step_stats_count_each_token_once(draft_strategy):
    engine, models = create_engine(draft_strategy=draft_strategy)
    request = create_contrastive_request(0, [5, 6], 30, alpha=0.5)
    output_ids = oracle.generate_greedy(models, request, VOCAB_SIZE)
    plausible_set_sizes = Counter()
    num_overrides = 0  # sampled tokens that differ from the expert's top-1 token
    for position, sampled_id in enumerate(output_ids):
        scores = oracle.compute_scores(models, request, output_ids[:position], VOCAB_SIZE)
        plausible_set_sizes[int(scores.isfinite().sum())] += 1
        logits = oracle.compute_next_logits(
            models[EXPERT], [*request.prompt, *output_ids[:position]]
        )
        num_overrides += sampled_id != int(logits[:VOCAB_SIZE].argmax())

    step_stats = collect_step_stats(engine, [request])
    assert (
        sum((stats.plausible_set_sizes for stats in step_stats), Counter()) == plausible_set_sizes
    )
    assert sum(stats.num_overrides for stats in step_stats) == num_overrides > 0
    _, num_passes = count_forward_passes(
        EXPERT, create_engine(draft_strategy=draft_strategy)[0], request
    )
    assert num_passes + sum(stats.num_accepted_tokens for stats in step_stats) == len(output_ids)
    assert all(stats.num_accepted_tokens <= stats.num_draft_tokens for stats in step_stats)
    if not draft_strategy:
        assert sum(stats.num_amateur_skips for stats in step_stats) == plausible_set_sizes[1] > 0


def test_step_stats_count_each_request_once_despite_preemptions():
    engine, _ = create_engine(block_size=4, kv_cache_tokens=48)
    step_stats = collect_step_stats(
        engine, [create_contrastive_request(i, [*range(8), 10 + i], 30) for i in range(3)]
    )
    admitted_ids = [request_id for stats in step_stats for request_id in stats.admitted_request_ids]
    assert admitted_ids == [0, 1, 2]
    num_preemptions = sum(stats.num_preemptions for stats in step_stats)
    assert num_preemptions == engine.scheduler.planner.num_preemptions > 0
    # There are 3 prompts of 9 tokens. The last 2 reuse the 8-token prefix of the first.
    assert sum(stats.num_cache_queries for stats in step_stats) == 3 * 9
    assert sum(stats.num_cache_hits for stats in step_stats) == 2 * 8
