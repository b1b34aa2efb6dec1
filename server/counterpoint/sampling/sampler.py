"""From scores to a token: temperature, top-k, top-p and min-p, then Gumbel-max sampling.

The Gumbel noise is a hash of the seed, the choice index, the output position and the token id. It
is therefore independent of the batch, and a draft model can sample with the same noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from counterpoint.sampling.config import GREEDY_TEMPERATURE_EPS
from counterpoint.sampling.metadata import SamplingContext, to_device_column

FAILED_TOKEN_ID = -1  # returned for a row whose scores contain NaN or are all -inf
MAX_TEMPERATURE = 1e30

type Contexts = Sequence[SamplingContext]


def sample_tokens(
    scores: Tensor, token_ids: Tensor, contexts: Contexts, temperatures: Sequence[float]
) -> Tensor:
    """Return one of `token_ids` [rows, candidates] for each row."""
    if max(temperatures) >= GREEDY_TEMPERATURE_EPS:
        scores = apply_top_k_top_p_min_p(apply_temperature(scores, temperatures), contexts)
        scores = add_gumbel_noise(scores, token_ids, contexts, temperatures)
    best_scores, indices = scores.max(dim=-1, keepdim=True)
    return token_ids.gather(1, indices).masked_fill(~best_scores.isfinite(), FAILED_TOKEN_ID)[:, 0]


def compute_sampling_probs(
    scores: Tensor, sampled_ids: Tensor, contexts: Contexts, temperatures: Sequence[float]
) -> Tensor:
    """Return each token's sampling probability. Greedy rows are one-hot at `sampled_ids`."""
    probs = apply_top_k_top_p_min_p(apply_temperature(scores, temperatures), contexts).softmax(-1)
    greedy_probs = torch.zeros_like(scores).scatter_(1, sampled_ids, 1.0)
    is_random = [temperature >= GREEDY_TEMPERATURE_EPS for temperature in temperatures]
    return torch.where(to_device_column(is_random, scores, np.bool_), probs, greedy_probs)


def apply_temperature(scores: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Return unnormalized log-probabilities whose maximum is 0 in each row."""
    divisors = [1 if t < GREEDY_TEMPERATURE_EPS else min(t, MAX_TEMPERATURE) for t in temperatures]
    return (scores - scores.amax(dim=-1, keepdim=True)) / to_device_column(divisors, scores)


def apply_top_k_top_p_min_p(scores: Tensor, contexts: Contexts) -> Tensor:
    """Mask the result of `apply_temperature`. Ties with the last kept token are kept too."""
    configs, num_candidates = [context.config for context in contexts], scores.shape[1]
    threshold = to_device_column([config.min_p for config in configs], scores).log()
    top_ks = [
        config.top_k if 0 < config.top_k < num_candidates else num_candidates for config in configs
    ]
    # A disabled top-p becomes 2, because with 1, rounding in `cumulative` could drop a token.
    top_ps = [config.top_p if config.top_p < 1 else 2 for config in configs]
    if min(top_ks) < num_candidates or min(top_ps) < 1:
        sorted_scores = _sort_descending(scores)
        kth_score = sorted_scores.gather(1, to_device_column(top_ks, scores, np.int64) - 1)
        cumulative = sorted_scores.exp().masked_fill(sorted_scores < kth_score, 0).cumsum(dim=-1)
        target = to_device_column(top_ps, scores) * cumulative[:, -1:]
        last_kept = torch.searchsorted(cumulative, target).clamp(max=num_candidates - 1)
        threshold = threshold.maximum(kth_score).maximum(sorted_scores.gather(1, last_kept))
    return scores.masked_fill(scores < threshold, -torch.inf)


def add_gumbel_noise(
    scores: Tensor, token_ids: Tensor, contexts: Contexts, temperatures: Sequence[float]
) -> Tensor:
    """Add each candidate's noise to tempered scores, except in greedy rows."""
    positions = to_device_column([c.output_position for c in contexts], scores, np.int64)
    rng_keys = to_device_column([c.config.rng_key for c in contexts], scores, np.int64)
    # The multiplier is SplitMix64's state increment.
    counters = (token_ids + (positions << 32)) * _to_signed(0x9E3779B97F4A7C15)
    bits = _mix_bits(counters + rng_keys)
    # `uniform` is in (0, 1). The largest noise comes from values near 0, where floats are dense.
    uniform = (((bits >> 16) & (2**48 - 1)).float() + 0.5) * (2.0**-48 * (1 - 2.0**-23))
    noise = -(-(-uniform).log1p()).log()
    is_random = [temperature >= GREEDY_TEMPERATURE_EPS for temperature in temperatures]
    return scores + noise * to_device_column(is_random, scores)


def _sort_descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's vectorized sort is many times faster than torch's on a CPU
        return -torch.from_numpy(np.sort(-scores.numpy()))
    return scores.sort(descending=True).values


def _mix_bits(x: Tensor) -> Tensor:
    """Apply SplitMix64's finalizer, except for its last xorshift, which changes only low bits."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * _to_signed(multiplier)
    return x


def _to_signed(bits: int) -> int:
    """Reinterpret a uint64 whose top bit is set as an int64."""
    return bits - 2**64
