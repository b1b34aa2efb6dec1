"""Scores with their normalization constants, which only beams and explanations need."""

from dataclasses import dataclass

from torch import Tensor

from counterpoint.engine.protocol import EngineCoreRequest
from counterpoint.execution.logits_batch import LogitsBatch, scatter_rows
from counterpoint.sampling.contrast import compute_contrastive_scores, compute_tempered_logprobs
from counterpoint.sampling.metadata import select_rows, to_device_column


@dataclass(frozen=True, slots=True)
class FullScores:
    """Contrastive scores and their components. Each tensor is [rows, vocab size]."""

    scores: Tensor  # divided by the row's scale, which keeps them finite; -inf if implausible
    scales: list[float]  # by row: the largest absolute weight in its score
    expert_logprobs: Tensor  # after biases and penalties
    first_term_logprobs: Tensor  # zeros in rows that have no term


def compute_full_scores(batch: LogitsBatch, rows: list[int]) -> FullScores:
    requests = [batch.states[row].request for row in rows]
    logits, raw_logits = select_rows(batch.logits, rows), select_rows(batch.raw_logits, rows)
    num_rows, vocab_size = logits.shape
    scales = [_get_max_weight(request) for request in requests]

    batch.run_terms(rows, {})
    weighted_terms = []
    first_term_logprobs = logits.new_zeros((1, 1)).expand(num_rows, vocab_size)
    for term_index, indices, term_logits in batch.compute_term_logits(rows):
        terms = [requests[index].terms[term_index] for index in indices]
        logprobs = compute_tempered_logprobs(term_logits, [term.temperature for term in terms])
        logprobs = scatter_rows(logprobs[:, :vocab_size], indices, num_rows)
        weights = [term.weight / scales[i] for term, i in zip(terms, indices, strict=True)]
        weight_column = scatter_rows(to_device_column(weights, logits), indices, num_rows)
        weighted_terms.append((weight_column, logprobs))
        if term_index == 0:
            first_term_logprobs = first_term_logprobs + logprobs

    # Plausibility is tested on logits, as in sampling, so that rounding cannot change the set.
    max_logprobs = raw_logits.log_softmax(-1).amax(dim=-1, keepdim=True)
    log_normalizer = raw_logits.amax(dim=-1, keepdim=True) - max_logprobs
    alphas = to_device_column((request.sampling.alpha for request in requests), logits)
    base_weights = to_device_column(
        (r.sampling.base_weight / scale for r, scale in zip(requests, scales, strict=True)), logits
    )
    scores = compute_contrastive_scores(logits, alphas, base_weights, weighted_terms)
    return FullScores(
        scores - base_weights * log_normalizer, scales, logits - log_normalizer, first_term_logprobs
    )


def _get_max_weight(request: EngineCoreRequest) -> float:
    return max([request.sampling.base_weight, *(abs(term.weight) for term in request.terms)])
