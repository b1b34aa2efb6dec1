"""Each sampling operation matches its formula, or the equivalent in transformers."""

import math
from collections import Counter

import pytest
import torch
import transformers
from scipy.stats import chisquare

from counterpoint.sampling.config import SamplerConfig
from counterpoint.sampling.contrast import compute_contrastive_scores
from counterpoint.sampling.logprobs import gather_logprobs, to_logprob_lists
from counterpoint.sampling.metadata import SamplingContext
from counterpoint.sampling.penalties import apply_penalties
from counterpoint.sampling.plausibility import MAX_CANDIDATES, find_plausible_tokens
from counterpoint.sampling.sampler import (
    FAILED_TOKEN_ID,
    apply_temperature,
    apply_top_k_top_p_min_p,
    sample_tokens,
)


def create_context(prompt=(), output=(), **settings):
    sampling = SamplerConfig(**settings)
    return SamplingContext(sampling, prompt, output, temperature=sampling.temperature)


def create_random_logits(*shape, seed=0):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def to_logprobs(*probabilities):
    return torch.tensor([probabilities]).log()


def to_column(value):
    return torch.tensor([[float(value)]])


def sample_from_row(scores, contexts, token_ids=None):
    """Return one token id for each context, all sampled from the same row of scores."""
    token_ids = torch.arange(scores.shape[1]) if token_ids is None else token_ids
    batch_shape = len(contexts), -1
    temperatures = [context.temperature for context in contexts]
    return sample_tokens(
        scores.expand(batch_shape), token_ids.expand(batch_shape), contexts, temperatures
    ).tolist()


def test_contrastive_scores_are_log_probability_ratios_of_plausible_tokens():
    expert, amateur = to_logprobs(0.6, 0.3, 0.07, 0.03), to_logprobs(0.8, 0.1, 0.099, 0.001)
    scores = compute_contrastive_scores(
        expert, to_column(0.1), to_column(1), [(to_column(-1), amateur)]
    )
    torch.testing.assert_close(scores, to_logprobs(0.6 / 0.8, 0.3 / 0.1, 0.07 / 0.099, 0))


def test_unnormalized_logits_give_the_same_distribution_as_logprobs():
    expert, amateur, third_model = (
        create_random_logits(1, 50, seed=seed) + 7 * seed for seed in range(3)
    )
    scores = compute_contrastive_scores(
        expert,
        to_column(0.05),
        to_column(1.5),
        [(to_column(-0.5), amateur), (to_column(2), third_model)],
    )
    p, q, r = (logits.double().softmax(-1) for logits in (expert, amateur, third_model))
    expected = p**1.5 / q**0.5 * r**2 * (p >= 0.05 * p.max())
    torch.testing.assert_close(scores.softmax(-1), (expected / expected.sum()).float())


@pytest.mark.parametrize(("alpha", "expected_ids"), [(0, [0, 1, 2]), (1, [0, 2])])
def test_alpha_0_keeps_every_finite_logit_and_alpha_1_only_the_maxima(alpha, expected_ids):
    scores = compute_contrastive_scores(
        to_logprobs(0.5, 1e-30, 0.5, 0), to_column(alpha), to_column(1), []
    )
    assert scores[0].isfinite().nonzero()[:, 0].tolist() == expected_ids


def test_find_plausible_tokens_returns_none_above_max_candidates():
    logits, alphas = create_random_logits(4, MAX_CANDIDATES + 1), [0.1, 1, 0, 0.01]
    expected = [
        [token_id for token_id, p in enumerate(row) if p >= alpha * max_prob]
        for row, alpha in zip(logits.softmax(-1).tolist(), alphas, strict=True)
        for max_prob in [max(row)]
    ]
    assert find_plausible_tokens(logits, alphas) == [expected[0], expected[1], None, expected[3]]


def test_repetition_penalty_matches_transformers():
    logits, history = create_random_logits(1, 20), [*range(8), 3, 3]
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = processor(torch.tensor([history]), logits.clone())
    apply_penalties(logits, [create_context(history[:5], history[5:], repetition_penalty=1.7)])
    torch.testing.assert_close(logits, expected)


def test_presence_and_frequency_penalties_count_only_the_output_of_the_same_row():
    logits = torch.zeros(2, 4)
    settings = {"presence_penalty": 1, "frequency_penalty": 0.25, "logit_bias": ((2, 10), (3, -2))}
    apply_penalties(
        logits, [create_context([0], [1, 1]), create_context([0], [1, 2, 1, 1], **settings)]
    )
    assert logits.tolist() == [[0, 0, 0, 0], [0, -1.75, 8.75, -2]]


def test_logit_bias_does_not_override_token_suppression():
    logits = torch.zeros(1, 2)
    apply_penalties(
        logits,
        [SamplingContext(SamplerConfig(logit_bias=((1, 100),)), (), (), suppressed_token_ids={1})],
    )
    assert logits.tolist() == [[0, -math.inf]]


def test_top_k_top_p_and_min_p_match_transformers_for_each_row():
    grid = [(k, p, m) for k in (0, 1, 9, 500) for p in (1, 0.9, 0.3) for m in (0, 0.05, 0.6)]
    scores = create_random_logits(len(grid), 200)
    contexts = [create_context(top_k=k, top_p=p, min_p=m) for k, p, m in grid]
    truncated_scores = apply_top_k_top_p_min_p(
        apply_temperature(scores, [1.5] * len(grid)), contexts
    )
    for row, expected, (top_k, top_p, min_p) in zip(
        truncated_scores, scores[:, None], grid, strict=True
    ):
        for warper in (
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(top_k or 200),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ):
            expected = warper(None, expected)
        assert torch.equal(row.isfinite(), expected[0].isfinite())
        torch.testing.assert_close(row.softmax(-1), expected[0].softmax(-1))


@pytest.mark.parametrize("varied_input", ["seed", "choice_index", "position"])
def test_successive_samples_are_independent_and_match_their_probabilities(varied_input):
    probs = 0.5, 0.3, 0.15, 0.05
    contexts = [
        create_context(output=range(i), temperature=1)
        if varied_input == "position"
        else create_context(temperature=1, **{varied_input: i})
        for i in range(16000)
    ]
    token_ids = sample_from_row(to_logprobs(*probs), contexts)
    pair_counts = Counter(zip(token_ids[::2], token_ids[1::2], strict=True))
    observed = [pair_counts[a, b] for a in range(4) for b in range(4)]
    assert chisquare(observed, [8000 * p * q for p in probs for q in probs]).pvalue > 1e-3


def test_low_probability_tokens_are_sampled_at_the_expected_rate():
    scores = to_logprobs(0.7, *[0.3 / 4000] * 4000)
    token_ids = sample_from_row(
        scores, [create_context(temperature=1, seed=seed) for seed in range(1500)]
    )
    bucket_counts = Counter(math.ceil(token_id / 1000) for token_id in token_ids)
    expected = [1500 * 0.7, *[1500 * 0.3 / 4] * 4]
    assert chisquare([bucket_counts[bucket] for bucket in range(5)], expected).pvalue > 1e-3


def test_sampling_from_candidates_matches_sampling_from_the_full_vocabulary():
    candidate_ids, scores = torch.tensor([4, 17, 18, 90]), create_random_logits(1, 4) / 4
    full_scores = torch.full((1, 100), -math.inf).index_copy(1, candidate_ids, scores)
    contexts = [create_context(temperature=0.8, top_p=0.9, seed=seed) for seed in range(200)]
    assert sample_from_row(scores, contexts, candidate_ids) == sample_from_row(
        full_scores, contexts
    )


def test_a_greedy_row_is_unaffected_by_sampled_rows_in_its_batch():
    contexts = [create_context(temperature=seed % 2, seed=seed) for seed in range(100)]
    token_ids = sample_from_row(to_logprobs(0.33, 0.34, 0.33), contexts)
    assert (set(token_ids[::2]), set(token_ids[1::2])) == ({1}, {0, 1, 2})


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
@pytest.mark.parametrize("row", [[0.0, math.nan], [-math.inf, -math.inf]])
def test_nan_or_all_negative_infinite_scores_give_failed_token_id(row, settings):
    assert sample_from_row(torch.tensor([row]), [create_context(**settings)]) == [FAILED_TOKEN_ID]


def test_temperature_schedule_applies_from_each_start_position():
    sampling = SamplerConfig(temperature=1, temperature_schedule=((2, 0.5), (3, 0)))
    assert [sampling.get_temperature(i) for i in range(5)] == [1, 1, 0.5, 0, 0]


def test_reported_logprobs_are_finite_and_exclude_padding_ids():
    gathered = gather_logprobs(
        to_logprobs(0.1, 0.3, 0, 0.6) + 5, torch.tensor([[2]]), 10, vocab_size=3
    )
    [([chosen], top)] = to_logprob_lists(*gathered)
    assert -math.inf < chosen < -1000
    assert [token_id for token_id, _ in top] == [1, 0, 2]
    assert [value for _, value in top] == pytest.approx([math.log(0.3), math.log(0.1), chosen])
