"""Candidate draft tokens for one request, with the probability that each is accepted.

Only the candidates that are worth verifying are added to the request's `DraftTree`.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from counterpoint.execution.draft_tree import DraftTree, Proposal
from counterpoint.spec_decode.acceptance import AcceptanceRateEstimator, get_request_class
from counterpoint.spec_decode.ngram import MAX_MATCH_LENGTH, NgramProposer

DRAFT_TOP_K = 12  # the amateur's top tokens that become candidates under a node
MAX_DRAFT_DEPTH = 24
MIN_PATH_PROB = 0.015


@dataclass(eq=False, slots=True)
class CandidateNode:
    tree: "CandidateTree"
    parent: "CandidateNode | None"
    token_id: int
    remaining_depth: int
    acceptance_prob: float = 0.0  # given that its parent is accepted
    path_prob: float = 0.0  # the product of `acceptance_prob` from the root down to it
    draft_node: int | None = None  # its index in the `DraftTree`; None until it is added
    is_expanded: bool = False  # whether the amateur's top tokens have been added under it
    bucket_keys: list[Hashable] = field(default_factory=list)  # `AcceptanceRateEstimator` keys
    children: dict[int, "CandidateNode"] = field(default_factory=dict)

    def add_to_draft_tree(self) -> int | None:
        """Return `draft_node`: None if the parent has none, or if `DraftTree.add_node` fails."""
        if self.draft_node is None and self.parent and self.parent.draft_node is not None:
            self.draft_node = self.tree.draft_tree.add_node(self.parent.draft_node, self.token_id)
        return self.draft_node


class CandidateTree:
    """One request's candidate draft tokens below `root_node` of its `DraftTree`."""

    def __init__(
        self, draft_tree: DraftTree, root_node: int, estimator: AcceptanceRateEstimator
    ) -> None:
        self.draft_tree = draft_tree
        self.state = draft_tree.state
        self.request_class = get_request_class(self.state)
        depth = min(MAX_DRAFT_DEPTH, draft_tree.get_remaining_depth(root_node))
        self.root = CandidateNode(self, None, -1, depth, 1.0, 1.0, root_node)
        self._estimator = estimator
        self._root_draft_token_ids = draft_tree.contexts[root_node].draft_token_ids

    def __iter__(self) -> Iterator[CandidateNode]:
        """Yield the candidates whose `path_prob` is at least MIN_PATH_PROB, parents first."""
        parents = [self.root]
        for parent in parents:
            for node in parent.children.values():
                node.path_prob = parent.path_prob * node.acceptance_prob
                if node.path_prob >= MIN_PATH_PROB:
                    parents.append(node)
                    yield node

    def add_ngram_candidates(self, proposer: NgramProposer) -> None:
        node = self.root
        match_length, token_ids = proposer.propose_tokens(
            self.state.expert_seq.token_ids, self._root_draft_token_ids, node.remaining_depth
        )
        for length, token_id in enumerate(token_ids, match_length):
            # `length` is the match length, including the candidates above this one. A longer match
            # has a higher prior acceptance rate.
            bucket = "ngram", min(length, MAX_MATCH_LENGTH), min(match_length, 3)
            node = self.add_candidate(node, token_id, bucket, prior=min(0.1 + 0.1 * length, 0.8))
            if node.path_prob < MIN_PATH_PROB:
                break

    def add_amateur_candidates(
        self, parent: CandidateNode, token_ids: Sequence[int], draft_probs: Sequence[float]
    ) -> None:
        """`token_ids` are the amateur's top tokens, by descending probability."""
        for rank, (token_id, draft_prob) in enumerate(zip(token_ids, draft_probs, strict=True)):
            # Bucket by rank, and by probability on a square-root scale.
            bucket = "amateur", min(rank, 3), int(8 * draft_prob**0.5)
            node = self.add_candidate(parent, token_id, bucket, prior=0.8 * draft_prob)
            node.bucket_keys.append((self.request_class, "rank", rank))

    def add_candidate(
        self, parent: CandidateNode, token_id: int, bucket: Hashable, prior: float
    ) -> CandidateNode:
        if token_id not in parent.children:
            depth = parent.remaining_depth - 1
            parent.children[token_id] = CandidateNode(self, parent, token_id, depth)
        node, bucket_key = parent.children[token_id], (self.request_class, bucket)
        node.bucket_keys.append(bucket_key)
        rate = self._estimator.estimate_rate(bucket_key, prior)
        node.acceptance_prob = max(node.acceptance_prob, rate)
        node.path_prob = parent.path_prob * node.acceptance_prob
        return node

    def record_acceptance(self, sampled_token_ids: Sequence[int]) -> None:
        """For each node on the sampled path, record which of its children is the next token.

        This includes the candidates that were never added to the `DraftTree`.
        """
        parent: CandidateNode | None = self.root
        for token_id in sampled_token_ids:
            if parent is None:
                return
            for node in parent.children.values():
                for bucket_key in node.bucket_keys:
                    self._estimator.record_outcome(bucket_key, node.token_id == token_id)
            parent = parent.children.get(token_id)


def create_proposals(
    trees: Sequence[CandidateTree], candidates: Iterable[CandidateNode]
) -> list[Proposal]:
    """Return each tree's root, with those of `candidates` that can be added to its draft tree."""
    nodes_by_tree: dict[CandidateTree, list[int]] = {tree: [] for tree in trees}
    for candidate in (*(tree.root for tree in trees), *candidates):
        if (node := candidate.add_to_draft_tree()) is not None:
            nodes_by_tree[candidate.tree].append(node)
    return [(tree.draft_tree, nodes_by_tree[tree]) for tree in trees]


def estimate_rank_probs(estimator: AcceptanceRateEstimator, request_class: Hashable) -> list[float]:
    """Return the acceptance rate of the amateur's token at each rank."""
    return [
        estimator.estimate_rate((request_class, "rank", rank), prior=0.55 / (rank + 1) ** 2)
        for rank in range(DRAFT_TOP_K)
    ]
