"""Selects, in each step, the draft strategy with the highest expected throughput.

Candidate trees come from n-gram lookup and from the amateur. A round proposes one tree for each
request and verifies it. There are two strategies:

- The expert verifies each round.
- An int8 copy of the expert, which runs on the expert's KV cache, verifies several rounds. The
  expert then verifies the resulting long draft in one pass.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import fmean
from weakref import WeakKeyDictionary

import numpy as np

from counterpoint.engine.protocol import EXPERT
from counterpoint.execution.draft_tree import ROOT, DraftTree, Proposal
from counterpoint.execution.forward_context import ForwardContext
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.execution.request_state import RequestState
from counterpoint.models.causal_lm import CausalLM
from counterpoint.sampling.sampler import FAILED_TOKEN_ID
from counterpoint.spec_decode import policy
from counterpoint.spec_decode.acceptance import AcceptanceRateEstimator
from counterpoint.spec_decode.candidate_tree import (
    DRAFT_TOP_K,
    CandidateTree,
    create_proposals,
    estimate_rank_probs,
)
from counterpoint.spec_decode.draft_model import DraftModelProposer, can_draft
from counterpoint.spec_decode.latency import PROFILED_TOKEN_COUNTS, LatencyModel
from counterpoint.spec_decode.ngram import NgramProposer
from counterpoint.spec_decode.policy import ThroughputEstimate
from counterpoint.spec_decode.quantized import QuantizedDraft, estimate_acceptance_rate
from counterpoint.spec_decode.verifier import TreeVerifier, VerificationResult, concat_results

# In a larger batch, latency is proportional to the token count, so drafting gives no speedup.
MAX_BATCH_SIZE = PROFILED_TOKEN_COUNTS[-1] - 1
# The fraction of decode time that may be spent on a draft model with no estimated speedup.
_EXPLORATION_FRACTION = 0.004
# The cost of contrastive scoring without drafting, as a fraction of a full amateur pass. Scoring
# skips the amateur for some tokens, and computes logits only for the plausible ones.
_CONTRAST_COST_FRACTION = 0.5
_MAX_ROUNDS_PER_STEP = 4  # for a batch of one; a new request waits for all of them

type Trees = Sequence[CandidateTree]


@dataclass(frozen=True)
class Verifier:
    """A model that verifies draft trees, with its latency model."""

    latency: LatencyModel
    quantized_draft_model: CausalLM | None = None  # None selects the expert


class SpeculativeDecoder:
    """Runs the drafting and verification of a synchronous decode step."""

    def __init__(
        self,
        expert_latency: LatencyModel,
        amateur_latency: LatencyModel | None,
        quantized_verifier: Verifier | None,
    ) -> None:
        self._expert_verifier = Verifier(expert_latency)
        self._amateur_latency = amateur_latency
        self._quantized_verifier = quantized_verifier
        self._estimator = AcceptanceRateEstimator()
        self._proposer = DraftModelProposer(self._estimator, amateur_latency)
        self._ngram_proposers: WeakKeyDictionary[RequestState, NgramProposer] = WeakKeyDictionary()
        self._exploration_budgets: dict[LatencyModel, float] = {}  # in seconds

    def decode_tokens(
        self, context: ForwardContext, draft_trees: Sequence[DraftTree]
    ) -> list[VerificationResult]:
        """Return at least one token for each request."""
        trees = [self._create_candidate_tree(draft_tree, ROOT) for draft_tree in draft_trees]
        if quantized := self._quantized_verifier:
            draft_throughput = self._estimate_throughput(context, trees, quantized)
            if target := self._get_target_throughput(context, trees, quantized, draft_throughput):
                drafts = self._propose_quantized_drafts(
                    context, trees, quantized, draft_throughput, target
                )
                return self._verify_drafts(context, *drafts, self._expert_verifier)[1]
        if self._should_precompute_candidates(context, trees, self._expert_verifier):
            return [self._run_rounds(context, trees[0])]
        return self._run_round(context, trees, self._expert_verifier)[1]

    def _create_candidate_tree(self, draft_tree: DraftTree, root_node: int) -> CandidateTree:
        tree = CandidateTree(draft_tree, root_node, self._estimator)
        tree.add_ngram_candidates(self._ngram_proposers.setdefault(tree.state, NgramProposer()))
        return tree

    def _run_rounds(self, context: ForwardContext, tree: CandidateTree) -> VerificationResult:
        """Run several rounds for one request, and concatenate their results.

        Each round reuses amateur hidden states that the previous one precomputed. They are freed at
        the end of the step, so the rounds must share a step.
        """
        results: list[VerificationResult] = []
        while True:
            [result] = self._run_round(context, [tree], self._expert_verifier)[1]
            if result.token_ids[-1] == FAILED_TOKEN_ID:
                # If earlier rounds have tokens, return those. The next step reports the failure.
                return reduce(concat_results, results or [result])
            results.append(result)
            leaf = None
            if len(results) < _MAX_ROUNDS_PER_STEP:
                leaf = tree.draft_tree.add_node(result.node, result.token_ids[-1])
            if leaf is None:
                return reduce(concat_results, results)
            tree = self._create_candidate_tree(tree.draft_tree, leaf)

    def _run_round(
        self, context: ForwardContext, trees: Trees, verifier: Verifier
    ) -> tuple[LogitsBatch, list[VerificationResult]]:
        """Expand `trees` with the amateur, and verify them."""
        explore = self._amateur_latency is not None and self._should_explore(
            self._amateur_latency, len(trees)
        )
        min_seconds = self._get_min_draft_seconds(context, trees, verifier)
        proposals = self._proposer.propose_trees(
            context, trees, verifier.latency, min_seconds, explore
        )
        return self._verify_drafts(context, trees, proposals, verifier)

    def _verify_drafts(
        self,
        context: ForwardContext,
        trees: Trees,
        proposals: Sequence[Proposal],
        verifier: Verifier,
    ) -> tuple[LogitsBatch, list[VerificationResult]]:
        start_time = time.perf_counter()
        batch = LogitsBatch(context, proposals, verifier.quantized_draft_model)
        batch.run_expert()
        end_time = time.perf_counter()
        max_term_rows = 0
        if self._amateur_latency and self._should_precompute_candidates(context, trees, verifier):
            max_term_rows = self._amateur_latency.max_low_latency_tokens
        results = TreeVerifier(batch, proposals).verify_trees(max_term_rows)
        # With deferred terms, sampling runs the amateur, so sampling time is excluded from the
        # verifier's latency. Otherwise it is included, because sampling is what synchronizes with
        # the asynchronous forward passes.
        if context.always_run_terms:
            end_time = time.perf_counter()
        verifier.latency.record_pass(len(batch.nodes), end_time - start_time)
        for tree, result in zip(trees, results, strict=True):
            tree.record_acceptance(result.token_ids)
        return batch, results

    def _should_precompute_candidates(
        self, context: ForwardContext, trees: Trees, verifier: Verifier
    ) -> bool:
        """Return whether the amateur's scoring pass also runs the next token's candidates."""
        if verifier.quantized_draft_model:
            return True
        is_single_request = len(trees) == 1 and trees[0].state.draft_seq_is_only_term
        return is_single_request and not context.always_run_terms

    def _get_min_draft_seconds(
        self, context: ForwardContext, trees: Trees, verifier: Verifier
    ) -> float:
        """Return the amateur's time that contrastive scoring takes even if nothing is drafted."""
        if not (
            self._amateur_latency and self._should_precompute_candidates(context, trees, verifier)
        ):
            return 0.0
        contrastive_fraction = fmean(tree.state.draft_seq_is_only_term for tree in trees)
        return (
            _CONTRAST_COST_FRACTION
            * contrastive_fraction
            * self._amateur_latency.predict_seconds(len(trees))
        )

    def _get_target_throughput(
        self,
        context: ForwardContext,
        trees: Trees,
        verifier: Verifier,
        draft_throughput: ThroughputEstimate,
    ) -> float:
        """Return the throughput that drafting with the int8 model must sustain.

        It is 0 if that model is not to be used, and infinite for a single round of exploration.
        """
        rate = fmean(estimate_acceptance_rate(self._estimator, tree) for tree in trees)
        chain_estimate = policy.estimate_chain_throughput(
            rate, len(trees), draft_throughput, self._expert_verifier.latency
        )
        depth = max(tree.root.remaining_depth for tree in trees)
        if depth > 1 and chain_estimate.is_faster_than(
            self._estimate_throughput(context, trees, self._expert_verifier)
        ):
            return chain_estimate.tokens_per_second
        explore = depth > 0 and self._should_explore(verifier.latency, 2 * len(trees))
        return math.inf if explore else 0.0

    def _estimate_throughput(
        self, context: ForwardContext, trees: Trees, verifier: Verifier
    ) -> ThroughputEstimate:
        """Return the higher of two estimates: with n-gram candidates, and with amateur trees."""
        min_seconds = self._get_min_draft_seconds(context, trees, verifier)
        _, ngram_estimate = policy.select_top_candidates(trees, min_seconds, verifier.latency)
        if not self._amateur_latency:
            return ngram_estimate
        rank_probs = np.zeros(DRAFT_TOP_K)
        for tree in trees:
            if can_draft(tree.state):
                rank_probs += estimate_rank_probs(self._estimator, tree.request_class)
        amateur_estimate = policy.estimate_tree_throughput(
            rank_probs / len(trees),
            len(trees),
            self._amateur_latency,
            verifier.latency,
            min_seconds,
        )
        return (
            amateur_estimate if amateur_estimate.is_faster_than(ngram_estimate) else ngram_estimate
        )

    def _propose_quantized_drafts(
        self,
        context: ForwardContext,
        trees: Trees,
        verifier: Verifier,
        draft_throughput: ThroughputEstimate,
        target_throughput: float,
    ) -> tuple[list[CandidateTree], list[Proposal]]:
        """Extend each draft with the int8 model while its path probability is high enough."""
        drafts = {t.draft_tree: QuantizedDraft(t.draft_tree, self._estimator) for t in trees}
        draft_seconds, num_rows = 0.0, len(trees)
        expert_latency = self._expert_verifier.latency
        while trees:
            batch, results = self._run_round(context, trees, verifier)
            for tree, result in zip(trees, results, strict=True):
                drafts[tree.draft_tree].append_result(batch, result)
                num_rows += len(result.token_ids)
            draft_seconds += draft_throughput.seconds
            min_prob = policy.get_min_path_prob(
                target_throughput, num_rows, draft_throughput, expert_latency
            )
            leaves = [drafts[tree.draft_tree].leaf for tree in trees]
            trees = [
                self._create_candidate_tree(leaf.tree.draft_tree, leaf.draft_node)
                for leaf in leaves
                if leaf.draft_node is not None
                and leaf.remaining_depth > 0
                and leaf.path_prob > min_prob
            ]
        for draft_tree in drafts:  # the expert recomputes the KV that the int8 model has written
            draft_tree.hidden_state_indices = {
                seq: indices
                for seq, indices in draft_tree.hidden_state_indices.items()
                if seq.model != EXPERT
            }
        candidate_trees = [draft.tree for draft in drafts.values()]
        candidates, _ = policy.select_top_candidates(candidate_trees, draft_seconds, expert_latency)
        return candidate_trees, create_proposals(candidate_trees, candidates)

    def _should_explore(self, latency: LatencyModel, num_tokens: int) -> bool:
        """Return True when the exploration budget covers one pass over `num_tokens`.

        Without exploration, a low acceptance estimate would never be updated.
        """
        budget = self._exploration_budgets.get(latency, 0.0)
        budget += _EXPLORATION_FRACTION * self._expert_verifier.latency.predict_seconds(num_tokens)
        is_due = budget >= latency.predict_seconds(num_tokens)
        self._exploration_budgets[latency] = 0.0 if is_due else budget
        return is_due
