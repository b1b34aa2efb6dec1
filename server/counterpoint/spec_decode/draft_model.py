"""Expands candidate trees with the amateur, one level for each forward pass."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from counterpoint.engine.protocol import AMATEUR
from counterpoint.execution.draft_tree import Proposal
from counterpoint.execution.forward_context import ForwardContext, ForwardRequest
from counterpoint.execution.request_state import RequestState
from counterpoint.sampling.config import GREEDY_TEMPERATURE_EPS
from counterpoint.sampling.penalties import apply_grammar_bitmask
from counterpoint.sampling.sampler import add_gumbel_noise, apply_temperature
from counterpoint.spec_decode.acceptance import AcceptanceRateEstimator
from counterpoint.spec_decode.candidate_tree import (
    DRAFT_TOP_K,
    CandidateNode,
    CandidateTree,
    create_proposals,
    estimate_rank_probs,
)
from counterpoint.spec_decode.latency import LatencyModel
from counterpoint.spec_decode.policy import select_draft_size, select_top_candidates

_RANDOM_SAMPLING_TOP_K = 4 * DRAFT_TOP_K  # Gumbel noise can promote lower-ranked tokens


class DraftModelProposer:
    """Proposes draft trees from the amateur's top tokens."""

    def __init__(
        self, estimator: AcceptanceRateEstimator, amateur_latency: LatencyModel | None
    ) -> None:
        self._estimator = estimator
        self._amateur_latency = amateur_latency

    def propose_trees(
        self,
        context: ForwardContext,
        trees: Sequence[CandidateTree],
        verifier_latency: LatencyModel,
        min_draft_seconds: float,
        force_expansion: bool,
    ) -> list[Proposal]:
        """Add levels while that raises the expected throughput, and return the nodes to verify.

        The amateur takes `min_draft_seconds` even if no level is added. With `force_expansion`,
        the first level is added regardless of its expected throughput.
        """
        elapsed_seconds = 0.0
        while True:
            draft_seconds = max(elapsed_seconds, min_draft_seconds)
            selected, current_estimate = select_top_candidates(
                trees, draft_seconds, verifier_latency
            )
            leaves = list(filter(_is_expandable, [*(tree.root for tree in trees), *selected]))
            if not leaves or not self._amateur_latency:
                break
            elapsed_seconds += self._amateur_latency.predict_seconds(len(leaves))
            path_probs = [node.path_prob for node in selected] + self._predict_child_probs(leaves)
            deeper_estimate = select_draft_size(
                np.array(path_probs), len(trees), elapsed_seconds, verifier_latency
            )
            if not (force_expansion or deeper_estimate.is_faster_than(current_estimate)):
                break
            force_expansion = False
            for node in selected:
                node.add_to_draft_tree()
            needs_forward = not all(map(_has_hidden_state, leaves))
            with (
                self._amateur_latency.measure_pass(len(leaves)) if needs_forward else nullcontext()
            ):
                _expand_leaves(context, leaves)
        return create_proposals(trees, selected)

    def _predict_child_probs(self, leaves: Sequence[CandidateNode]) -> list[float]:
        classes = {leaf.tree.request_class for leaf in leaves}
        rank_probs = {key: estimate_rank_probs(self._estimator, key) for key in classes}
        return [
            leaf.path_prob * prob for leaf in leaves for prob in rank_probs[leaf.tree.request_class]
        ]


def can_draft(state: RequestState) -> bool:
    """Return whether `draft_seq` has few enough uncomputed tokens to run them before drafting.

    The limit grows with the output length, which amortizes their cost. It is capped to avoid
    stalling other requests.
    """
    if (seq := state.draft_seq) is None:
        return False
    limit = min(128 + 16 * len(state.output_token_ids), 1024)
    return len(seq.token_ids) - seq.num_computed_tokens <= limit


def _is_expandable(node: CandidateNode) -> bool:
    return node.remaining_depth > 0 and not node.is_expanded and can_draft(node.tree.state)


def _has_hidden_state(node: CandidateNode) -> bool:
    seq, hidden_indices = node.tree.state.draft_seq, node.tree.draft_tree.hidden_state_indices
    return seq is not None and node.draft_node in hidden_indices.get(seq, ())


def _expand_leaves(context: ForwardContext, leaves: Sequence[CandidateNode]) -> None:
    parents: list[CandidateNode] = []
    forward_requests: list[ForwardRequest] = []
    for tree in dict.fromkeys(leaf.tree for leaf in leaves):
        nodes = []
        for leaf in leaves:
            if leaf.tree is tree:
                leaf.is_expanded = True
                if leaf.draft_node is not None:
                    parents.append(leaf)
                    nodes.append(leaf.draft_node)
        if nodes and tree.state.draft_seq:
            forward_requests.append((tree.draft_tree, tree.state.draft_seq, nodes))
    if not forward_requests:
        return

    context.run_forward(AMATEUR, forward_requests)
    hidden_indices = [
        t.hidden_state_indices[seq][n] for t, seq, nodes in forward_requests for n in nodes
    ]
    sampling_contexts = [
        tree.contexts[node] for tree, _, nodes in forward_requests for node in nodes
    ]
    logits = context.compute_logits(AMATEUR, hidden_indices)[:, : context.models.vocab_size]
    apply_grammar_bitmask(logits, sampling_contexts)
    temperatures = [sampling_context.temperature for sampling_context in sampling_contexts]
    is_random = max(temperatures) >= GREEDY_TEMPERATURE_EPS
    top_k = _RANDOM_SAMPLING_TOP_K if is_random else DRAFT_TOP_K
    scores, token_ids = logits.topk(min(top_k, logits.shape[1]))
    if is_random:
        scores = apply_temperature(scores, temperatures)
        scores = add_gumbel_noise(scores, token_ids, sampling_contexts, temperatures)
    probs, order = scores.softmax(dim=-1).nan_to_num(0.0).topk(min(DRAFT_TOP_K, scores.shape[1]))
    top_ids = token_ids.gather(1, order).tolist()
    for parent, row_ids, row_probs in zip(parents, top_ids, probs.tolist(), strict=True):
        parent.tree.add_amateur_candidates(parent, row_ids, row_probs)
