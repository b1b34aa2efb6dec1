"""Contrastive decoding: among the expert's plausible tokens, prefer the amateur's unlikely ones.

    plausible:  p_expert >= alpha * max p_expert
    score    =  base_weight * log p_expert + sum(weight * log p_term)

A term is one summand `weight * log p_term`. The amateur is a term with a negative weight.

Log-probabilities differ from logits by a constant in each row, which does not affect sampling.
Scores are therefore computed from logits, and a term needs only its logits for plausible tokens.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from counterpoint.sampling.metadata import to_device_column


def compute_plausibility_threshold(expert_logits: Tensor, alpha: Tensor) -> Tensor:
    """Return each row's lowest plausible logit. `alpha` is [rows, 1]."""
    return expert_logits.amax(dim=-1, keepdim=True) + alpha.log()


def compute_contrastive_scores(
    expert_logits: Tensor,
    alpha: Tensor,
    base_weight: Tensor,
    terms: Iterable[tuple[Tensor, Tensor]],
) -> Tensor:
    """Return scores that are -inf for implausible tokens. A term is (weight [rows, 1], logits)."""
    scores = base_weight * expert_logits
    for weight, term_logits in terms:
        scores = scores + weight * term_logits
    threshold = compute_plausibility_threshold(expert_logits, alpha)
    return scores.masked_fill((expert_logits < threshold) | expert_logits.isneginf(), -torch.inf)


def compute_contrast_stats(expert_logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's plausible count, and whether the expert's top-1 token is outscored."""
    best_token_logits = expert_logits.gather(1, scores.argmax(dim=-1, keepdim=True))[:, 0]
    return (scores > -torch.inf).sum(dim=-1), best_token_logits < expert_logits.amax(dim=-1)


def compute_tempered_logprobs(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Return `log_softmax(logits / temperature)`, clamped to finite values."""
    divisors = to_device_column((min(max(t, 1e-30), 1e30) for t in temperatures), logits)
    shifted = (logits - logits.amax(dim=-1, keepdim=True)) / divisors
    return shifted.log_softmax(dim=-1).clamp(min=-1e30)
