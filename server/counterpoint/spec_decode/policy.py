"""Selects the draft size and depth with the highest expected throughput.

A step yields one token for each request, plus one for each accepted draft token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from counterpoint.spec_decode.candidate_tree import (
    MAX_DRAFT_DEPTH,
    MIN_PATH_PROB,
    CandidateNode,
    CandidateTree,
)
from counterpoint.spec_decode.latency import FloatArray, LatencyModel

MAX_DRAFT_TOKENS_PER_STEP = 47  # over all requests
MIN_SPEEDUP = 1.03  # required over a simpler strategy; the margin allows for estimation error


@dataclass(frozen=True, slots=True)
class ThroughputEstimate:
    num_draft_tokens: int
    num_output_tokens: float  # the expected value
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.num_output_tokens / self.seconds

    def is_faster_than(self, other: "ThroughputEstimate") -> bool:
        return self.tokens_per_second > MIN_SPEEDUP * other.tokens_per_second


def select_draft_size(
    path_probs: FloatArray, batch_size: int, draft_seconds: float, verifier_latency: LatencyModel
) -> ThroughputEstimate:
    """Choose how many top candidates to verify, after `draft_seconds` of drafting."""
    top_probs = -np.sort(-path_probs)[:MAX_DRAFT_TOKENS_PER_STEP]
    num_output_tokens = batch_size + np.concatenate([[0.0], top_probs.cumsum()])
    num_rows = batch_size + np.arange(len(num_output_tokens), dtype=np.float64)
    seconds = draft_seconds + verifier_latency.predict_seconds_array(num_rows)
    throughputs = num_output_tokens / seconds
    throughputs[0] *= MIN_SPEEDUP  # index 0 verifies no draft tokens
    size = int(throughputs.argmax())
    return ThroughputEstimate(size, float(num_output_tokens[size]), float(seconds[size]))


def select_top_candidates(
    trees: Sequence[CandidateTree], draft_seconds: float, verifier_latency: LatencyModel
) -> tuple[list[CandidateNode], ThroughputEstimate]:
    """Return the candidates to verify. The sort is stable, so parents precede their children."""
    nodes = sorted((node for tree in trees for node in tree), key=lambda node: -node.path_prob)
    path_probs = np.array([node.path_prob for node in nodes])
    estimate = select_draft_size(path_probs, len(trees), draft_seconds, verifier_latency)
    return nodes[: estimate.num_draft_tokens], estimate


def estimate_tree_throughput(
    rank_probs: FloatArray,
    batch_size: int,
    amateur_latency: LatencyModel,
    verifier_latency: LatencyModel,
    min_draft_seconds: float,
) -> ThroughputEstimate:
    """Estimate the throughput of the amateur's draft tree at its optimal depth.

    `rank_probs` are the acceptance rates of every node's children, by rank.
    """
    path_probs, leaf_probs, draft_seconds = np.empty(0), np.ones(batch_size), 0.0
    best = select_draft_size(path_probs, batch_size, min_draft_seconds, verifier_latency)
    while len(leaf_probs):
        draft_seconds += amateur_latency.predict_seconds(len(leaf_probs))
        level_probs = np.outer(leaf_probs, rank_probs).ravel()
        path_probs = np.concatenate([path_probs, level_probs])
        deeper_estimate = select_draft_size(path_probs, batch_size, draft_seconds, verifier_latency)
        if not deeper_estimate.is_faster_than(best):
            break
        best = deeper_estimate
        min_prob = max(MIN_PATH_PROB, np.sort(path_probs)[-deeper_estimate.num_draft_tokens])
        leaf_probs = level_probs[level_probs >= min_prob]
    return best


def estimate_chain_throughput(
    acceptance_rate: float,
    batch_size: int,
    draft_throughput: ThroughputEstimate,
    verifier_latency: LatencyModel,
) -> ThroughputEstimate:
    """Estimate the throughput with one linear draft per request, drafted at `draft_throughput`."""
    max_length = min(MAX_DRAFT_DEPTH, max(1, MAX_DRAFT_TOKENS_PER_STEP // batch_size))
    lengths = np.arange(1, max_length + 1, dtype=np.float64)
    num_output_tokens = batch_size * (1 + (acceptance_rate**lengths).cumsum())
    seconds = batch_size * lengths / draft_throughput.tokens_per_second
    seconds += verifier_latency.predict_seconds_array(batch_size * (lengths + 1))
    best_index = int((num_output_tokens / seconds).argmax())
    return ThroughputEstimate(
        batch_size * (best_index + 1),
        float(num_output_tokens[best_index]),
        float(seconds[best_index]),
    )


def get_min_path_prob(
    target_throughput: float,
    num_rows: int,
    draft_throughput: ThroughputEstimate,
    verifier_latency: LatencyModel,
) -> float:
    """Return the minimum path probability of a draft's leaf that is worth extending.

    At that probability, the expected accepted tokens of one more drafting round, divided by the
    time to draft and verify them, equal `target_throughput`. `draft_throughput` describes one
    round, and `num_rows` is the verifier's row count without it.
    """
    num_new_tokens = draft_throughput.num_output_tokens
    added_seconds = verifier_latency.predict_seconds(num_rows + num_new_tokens)
    added_seconds -= verifier_latency.predict_seconds(num_rows)
    return target_throughput * (draft_throughput.seconds + added_seconds) / num_new_tokens
