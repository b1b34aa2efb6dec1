"""The per-token details that a client can request: logprobs and `TokenExplanation`s."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from counterpoint.engine.protocol import AMATEUR, Candidate, Logprobs, TokenExplanation
from counterpoint.execution.full_scores import compute_full_scores
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.sampling.metadata import select_rows, to_device_column
from counterpoint.sampling.sampler import compute_sampling_probs


def compute_token_logprobs(batch: LogitsBatch, token_ids: Mapping[int, int]) -> dict[int, Logprobs]:
    """`token_ids` and the result are keyed by row. Rows that request no logprobs are omitted."""
    rows_by_num_top: defaultdict[int, list[int]] = defaultdict(list)
    for row in token_ids:
        if (num_top := batch.states[row].request.logprobs) is not None:
            rows_by_num_top[num_top].append(row)
    logprobs_by_row = {}
    for num_top, rows in rows_by_num_top.items():
        entries = batch.context.compute_logprobs(
            select_rows(batch.raw_logits, rows), [[token_ids[row]] for row in rows], num_top
        )
        logprobs_by_row.update({row: entry for row, [entry] in zip(rows, entries, strict=True)})
    return logprobs_by_row


def explain_tokens(batch: LogitsBatch, token_ids: Mapping[int, int]) -> dict[int, TokenExplanation]:
    """`token_ids` and the result are keyed by row. Rows that request no explanation are omitted."""
    rows = [row for row in token_ids if batch.states[row].request.explain]
    if not rows:
        return {}
    full_scores = compute_full_scores(batch, rows)
    requests = [batch.states[row].request for row in rows]
    contexts = [batch.contexts[row] for row in rows]
    temperatures = [
        context.temperature / scale
        for context, scale in zip(contexts, full_scores.scales, strict=True)
    ]
    sampled_ids = to_device_column((token_ids[row] for row in rows), full_scores.scores, np.int64)
    num_candidates = min(max(request.explain for request in requests), full_scores.scores.shape[1])
    candidate_ids = torch.cat([sampled_ids, full_scores.scores.topk(num_candidates).indices], dim=1)
    probs = compute_sampling_probs(full_scores.scores, sampled_ids, contexts, temperatures)
    candidate_fields = (
        full_scores.expert_logprobs,
        full_scores.first_term_logprobs,
        full_scores.scores,
        probs,
    )
    candidate_values = torch.stack(
        [field.gather(1, candidate_ids) for field in candidate_fields], dim=-1
    ).tolist()
    plausible_counts = full_scores.scores.isfinite().sum(dim=-1).tolist()

    explanations = {}
    for index, row_candidate_ids in enumerate(candidate_ids.tolist()):
        request, num_plausible = requests[index], plausible_counts[index]
        has_amateur = bool(request.terms) and request.terms[0].model == AMATEUR
        # The sampled token comes first, and the dictionary drops its second occurrence.
        values_by_token = dict(zip(row_candidate_ids, candidate_values[index], strict=True))
        candidates = [
            Candidate(
                token_id,
                expert_logprob,
                term_logprob if has_amateur else None,
                score * full_scores.scales[index],
                prob,
            )
            for token_id, (expert_logprob, term_logprob, score, prob) in values_by_token.items()
        ]
        candidates = candidates[: min(request.explain, num_plausible)]
        candidates.sort(key=lambda candidate: -candidate.score)
        explanations[rows[index]] = TokenExplanation(num_plausible, tuple(candidates))
    return explanations
