"""The draft length adapts to the acceptance rate, with the latencies of an 8B and a 1B model."""

import random

import pytest

from counterpoint.spec_decode.draft_length import DraftLengthPolicy, StepLatencies

STEP_SECONDS, DRAFT_SECONDS = 0.005, 0.0009
LATENCIES = StepLatencies([1, 32, 256], [STEP_SECONDS, STEP_SECONDS, 0.009], [DRAFT_SECONDS] * 2)


def simulate_speedup(policy, acceptance_rate, num_steps=2000):
    rng, num_tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(num_steps):
        length, _ = policy.select_draft_length(1, {"request_class": 1})
        num_accepted = next((i for i in range(length) if rng.random() >= acceptance_rate), length)
        policy.record_acceptance("request_class", length, num_accepted)
        num_tokens += num_accepted + 1
        seconds += STEP_SECONDS + length * DRAFT_SECONDS
    return num_tokens * STEP_SECONDS / seconds


def test_drafts_that_are_never_accepted_reduce_throughput_by_under_one_percent():
    assert 0.99 < simulate_speedup(DraftLengthPolicy(LATENCIES), 0) < 1


@pytest.mark.parametrize("rate", [0.4, 0.7, 0.9])
def test_speedup_recovers_from_zero_acceptance_to_near_that_of_the_best_fixed_length(rate):
    policy = DraftLengthPolicy(LATENCIES)
    simulate_speedup(policy, 0)
    best_speedup = max(
        (1 - rate ** (length + 1)) / (1 - rate) / (1 + length * DRAFT_SECONDS / STEP_SECONDS)
        for length in range(8)
    )
    assert simulate_speedup(policy, rate) > 0.95 * best_speedup


def test_only_request_classes_with_a_high_acceptance_rate_are_drafted():
    policy = DraftLengthPolicy(LATENCIES)
    for _ in range(50):
        policy.record_acceptance("predictable", 4, 4)
        policy.record_acceptance("unpredictable", 4, 0)
    length, request_classes = policy.select_draft_length(
        32, {"predictable": 16, "unpredictable": 16}
    )
    assert length > 1
    assert request_classes == ["predictable"]
