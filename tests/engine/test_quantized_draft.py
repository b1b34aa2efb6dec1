"""The int8 draft model's confidence estimate, and precomputation of the amateur's candidates."""

import math
from unittest import mock

import pytest
import torch

from counterpoint.engine.protocol import AMATEUR
from counterpoint.execution.draft_tree import ROOT, DraftTree
from counterpoint.execution.forward_context import ForwardContext
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.execution.request_state import RequestState
from counterpoint.spec_decode.confidence import NUM_PERTURBATIONS, sample_perturbed_logits
from tests.engine.engine_helpers import (
    FixedLatencyModel,
    count_forward_passes,
    create_contrastive_request,
    create_engine,
    run_to_completion,
)

THRESHOLD_LOGIT = math.log(0.1)  # the plausibility threshold when the top-1 logit is 0


@torch.inference_mode()
def count_perturbed_samples(expert_logits, amateur_logits):
    """Return the sample count of each id under logit noise. Both lists are indexed by token id."""
    engine, _ = create_engine()
    engine.add_requests([create_contrastive_request(0, [5], 9)])
    scheduled = engine.scheduler.schedule()
    state = RequestState(scheduled.new_requests[0], engine.limits.eos_token_ids)
    state.update_sequences(scheduled.decodes[0])
    context = ForwardContext(engine.runner.models, always_run_terms=False)
    batch = LogitsBatch(context, [(DraftTree(state), (ROOT,))])
    batch.run_expert()
    batch.run_terms([0], {})
    batch.logits[0] = -99
    batch.logits[0, : len(expert_logits)] = torch.tensor(expert_logits)
    term_logits = torch.tensor(amateur_logits)
    context.compute_logits = lambda name, indices, token_ids, model: term_logits[token_ids]
    return sample_perturbed_logits(batch, [0])[0]


@pytest.mark.parametrize(
    ("expert_logits", "amateur_logits", "expected_ids"),
    [
        ([0, -5.0], [0, -9.0], {0}),
        ([0, -1.0], [0, -2.0], {1}),
        ([0, -1.0], [0, -1.01], {0, 1}),
        ([0, THRESHOLD_LOGIT + 0.01], [0, -9.0], {0, 1}),
        ([0, THRESHOLD_LOGIT - 0.01], [0, -9.0], {0, 1}),
    ],
    ids=["one plausible", "large margin", "near tie", "above threshold", "below threshold"],
)
def test_perturbed_samples_differ_only_near_a_tie_or_the_threshold(
    expert_logits, amateur_logits, expected_ids
):
    sample_counts = count_perturbed_samples(expert_logits, amateur_logits)
    assert (sample_counts.keys(), sample_counts.total()) == (expected_ids, NUM_PERTURBATIONS)


@pytest.mark.parametrize("draft_strategy", ["amateur_tree", "int8_chain_with_shallow_tree"])
def test_speculation_does_not_change_the_tokens_before_a_failure(draft_strategy):
    def compute_nan_amateur_logits(
        context, name, *args, compute_logits=ForwardContext.compute_logits, **kwargs
    ):
        return compute_logits(context, name, *args, **kwargs) * (math.nan if name == AMATEUR else 1)

    # A request fails at the first position with several plausible tokens, which needs the amateur.
    requests = [create_contrastive_request(0, [5 + i, 6], 12, alpha=0.95) for i in range(50)]
    engines = create_engine(draft_strategy=draft_strategy)[0], create_engine()[0]
    with mock.patch.object(ForwardContext, "compute_logits", compute_nan_amateur_logits):
        speculative_results, expected = (
            [run_to_completion(engine, [request])[0] for request in requests] for engine in engines
        )
    assert speculative_results == expected
    assert any(result.finish_reason == "error" and len(result.token_ids) > 3 for result in expected)


@pytest.mark.parametrize("draft_strategy", ["shallow_amateur_tree", "int8_chain_with_shallow_tree"])
def test_precomputing_candidates_saves_amateur_passes_and_changes_no_token(draft_strategy):
    def generate_tokens(max_low_latency_tokens):
        request = create_contrastive_request(0, [5, 6], 80, 0.5, frequency_penalty=0.5)
        with mock.patch.object(FixedLatencyModel, "max_low_latency_tokens", max_low_latency_tokens):
            result, num_passes = count_forward_passes(
                AMATEUR, create_engine(draft_strategy=draft_strategy)[0], request
            )
        return result.token_ids, num_passes

    expected_ids, baseline_passes = generate_tokens(0)
    token_ids, num_passes = generate_tokens(40)
    assert token_ids == expected_ids
    assert num_passes < 0.9 * baseline_passes
