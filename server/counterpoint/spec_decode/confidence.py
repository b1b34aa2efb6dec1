"""Estimates how likely the expert is to sample the same token as its int8 copy.

Quantization adds a small error to each logit. A token that is still sampled under random errors of
that size is almost always the expert's too. Otherwise the expert usually samples the runner-up.
"""

from collections import Counter

import torch

from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.sampling.metadata import select_rows
from counterpoint.sampling.plausibility import (
    MAX_CANDIDATES,
    find_plausible_tokens,
    gather_candidates,
)

NUM_PERTURBATIONS = 32
# The size of the quantization error. It can be approximate, because `AcceptanceRateEstimator`
# learns the actual acceptance rate for each range of sample counts.
_LOGIT_NOISE_STD = 0.04
_ALPHA_RELAXATION = 0.8  # scales alpha to keep the tokens that noise could make plausible
_LOGIT_NOISE = _LOGIT_NOISE_STD * torch.randn(
    NUM_PERTURBATIONS, 1, MAX_CANDIDATES, generator=torch.Generator().manual_seed(0)
)


def sample_perturbed_logits(batch: LogitsBatch, rows: list[int]) -> dict[int, Counter[int]]:
    """Return, by row, how often each token is sampled in NUM_PERTURBATIONS trials.

    Rows with too many candidates, or that would need a term's forward pass, are omitted.
    """
    alphas = [_ALPHA_RELAXATION * batch.states[row].alpha for row in rows]
    all_candidates = find_plausible_tokens(select_rows(batch.logits, rows), alphas)
    sample_counts_by_row, ambiguous_rows, candidate_ids = {}, [], []
    for row, ids in zip(rows, all_candidates, strict=True):
        if ids and len(ids) == 1:
            sample_counts_by_row[row] = Counter({ids[0]: NUM_PERTURBATIONS})
        elif ids and batch.has_run_terms(row):
            ambiguous_rows.append(row)
            candidate_ids.append(ids)
    if not ambiguous_rows:
        return sample_counts_by_row

    token_ids, logits = gather_candidates(batch.logits, ambiguous_rows, candidate_ids)
    perturbed_logits = logits + _LOGIT_NOISE[..., : token_ids.shape[1]]
    scores = batch.compute_scores(ambiguous_rows, token_ids, perturbed_logits)
    sampled_ids = batch.sample_tokens(
        ambiguous_rows * NUM_PERTURBATIONS,
        token_ids.repeat(NUM_PERTURBATIONS, 1),
        scores.flatten(end_dim=1),
    )
    samples_by_row = sampled_ids.view(NUM_PERTURBATIONS, -1).T.tolist()
    return sample_counts_by_row | dict(
        zip(ambiguous_rows, map(Counter, samples_by_row), strict=True)
    )
