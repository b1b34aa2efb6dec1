"""The tokens that the expert's int8 copy has generated for one request, as draft candidates."""

from collections import Counter

from counterpoint.execution.draft_tree import ROOT, DraftTree
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.sampling.sampler import FAILED_TOKEN_ID
from counterpoint.spec_decode.acceptance import AcceptanceRateEstimator
from counterpoint.spec_decode.candidate_tree import CandidateNode, CandidateTree
from counterpoint.spec_decode.confidence import NUM_PERTURBATIONS, sample_perturbed_logits
from counterpoint.spec_decode.verifier import VerificationResult

_PRIOR_ACCEPTANCE_RATE = 0.97
# Rejections are rare, so two early ones must not disable the int8 model. Once it is disabled, it
# gets few new observations.
_PRIOR_WEIGHT = 100


class QuantizedDraft:
    """One request's draft from the int8 model. `leaf` is its last token."""

    def __init__(self, draft_tree: DraftTree, estimator: AcceptanceRateEstimator) -> None:
        self.tree = CandidateTree(draft_tree, ROOT, estimator)
        self.leaf = self.tree.root

    def append_result(self, batch: LogitsBatch, result: VerificationResult) -> None:
        """Append the tokens of `result` to the draft.

        If perturbed logits also sample other tokens, the most frequent one is added as a sibling.
        """
        draft_tree = self.tree.draft_tree
        nodes = (ROOT, *draft_tree.paths[result.node])[-len(result.token_ids) :]
        rows = [batch.find_row(draft_tree, node) for node in nodes]
        sample_counts_by_row = sample_perturbed_logits(batch, rows)
        for row, token_id in zip(rows, result.token_ids, strict=True):
            if token_id == FAILED_TOKEN_ID:
                self.leaf = CandidateNode(self.tree, self.leaf, token_id, remaining_depth=0)
            else:
                self.leaf = self._add_token(token_id, sample_counts_by_row.get(row))
                self.leaf.bucket_keys.append((self.tree.request_class, "quantized"))
                self.leaf.add_to_draft_tree()

    def _add_token(self, token_id: int, sample_counts: Counter[int] | None) -> CandidateNode:
        if sample_counts is None or FAILED_TOKEN_ID in sample_counts:
            return self.tree.add_candidate(self.leaf, token_id, "unscored", _PRIOR_ACCEPTANCE_RATE)
        num_disagreements = NUM_PERTURBATIONS - sample_counts.pop(token_id, 0)
        for runner_up, count in sample_counts.most_common(1):
            bucket = "runner_up", count.bit_length()
            self.tree.add_candidate(self.leaf, runner_up, bucket, count / NUM_PERTURBATIONS)
        bucket = "disagreements", num_disagreements.bit_length()
        prior = max(0.3, 0.995 - num_disagreements / NUM_PERTURBATIONS)
        return self.tree.add_candidate(self.leaf, token_id, bucket, prior)


def estimate_acceptance_rate(estimator: AcceptanceRateEstimator, tree: CandidateTree) -> float:
    """Return how often the expert accepts the int8 model's token, for `tree.request_class`."""
    bucket_key = tree.request_class, "quantized"
    return estimator.estimate_rate(bucket_key, _PRIOR_ACCEPTANCE_RATE, _PRIOR_WEIGHT)
