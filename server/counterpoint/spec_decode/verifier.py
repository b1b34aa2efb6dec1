"""Verifies a draft tree: samples a token at the root, and descends while that token is a child.

No sample depends on the tree, so speculation cannot change the text. A tree with only its root is
ordinary decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count

import torch

from counterpoint.engine.protocol import Logprobs, TokenExplanation
from counterpoint.execution.draft_tree import Proposal
from counterpoint.execution.logits_batch import LogitsBatch
from counterpoint.execution.logprobs import compute_token_logprobs, explain_tokens
from counterpoint.sampling.contrast import compute_contrast_stats
from counterpoint.sampling.metadata import select_rows
from counterpoint.sampling.plausibility import find_plausible_tokens, gather_candidates
from counterpoint.sampling.sampler import FAILED_TOKEN_ID

_UNSAMPLED = -2  # in place of a token id


@dataclass(slots=True)
class VerificationResult:
    token_ids: tuple[int, ...]  # all but the last are accepted draft tokens
    node: int  # the node at which the last token was sampled
    logprobs: tuple[Logprobs, ...] = ()
    explanations: tuple[TokenExplanation, ...] = ()


def concat_results(first: VerificationResult, second: VerificationResult) -> VerificationResult:
    return VerificationResult(
        first.token_ids + second.token_ids,
        second.node,
        first.logprobs + second.logprobs,
        first.explanations + second.explanations,
    )


class TreeVerifier:
    """Samples the accepted path of each of `proposals`, which occupy the first rows of `batch`."""

    def __init__(self, batch: LogitsBatch, proposals: Sequence[Proposal]) -> None:
        self._batch, self._proposals = batch, proposals
        *self._first_rows, num_rows = accumulate([len(nodes) for _, nodes in proposals], initial=0)
        # By row: the plausible token ids, or None to score the whole vocabulary.
        self._candidate_ids: list[list[int] | None] = [None] * num_rows
        if not batch.context.always_run_terms:
            alphas = [state.alpha for state in batch.states[:num_rows]]
            self._candidate_ids = find_plausible_tokens(batch.logits[:num_rows], alphas)
        # If only one token is plausible, no term can change the result, so none has to run.
        self._sampled_ids = [
            ids[0] if ids and len(ids) == 1 else _UNSAMPLED for ids in self._candidate_ids
        ]
        # An override is a row in which another token outscores the expert's top-1 token.
        self._plausible_counts, self._is_override = [1] * num_rows, [0] * num_rows

    def verify_trees(self, max_term_rows: int = 0) -> list[VerificationResult]:
        """Return one result for each proposal.

        When a term needs a forward pass, plausible next tokens are added to that pass, up to
        `max_term_rows` rows in total. If one of them is sampled, the amateur has already run it.
        """
        batch, token_ids = self._batch, self._sampled_ids
        # Both are keyed by a proposal's first row, and omit the proposals that have no draft.
        row_by_node = {
            first_row: dict(zip(nodes, count(first_row)))
            for first_row, (_, nodes) in zip(self._first_rows, self._proposals, strict=True)
            if len(nodes) > 1
        }
        accepted_rows = {first_row: [first_row] for first_row in row_by_node}
        pending_rows = [
            row
            for row in self._first_rows
            if row not in row_by_node and token_ids[row] == _UNSAMPLED
        ]
        while True:
            for first_row, path_rows in accepted_rows.items():
                pending_rows += self._extend_accepted_rows(row_by_node[first_row], path_rows)
            if not pending_rows:
                break
            next_token_ids = self._select_next_tokens(
                pending_rows, max_term_rows - len(pending_rows)
            )
            batch.run_terms(pending_rows, next_token_ids)
            self._sample_rows([row for row in pending_rows if self._candidate_ids[row]])
            self._sample_rows([row for row in pending_rows if not self._candidate_ids[row]])
            pending_rows = []

        accepted_paths = [
            accepted_rows.get(first_row, [first_row]) for first_row in self._first_rows
        ]
        results = []
        for path_rows in accepted_paths:
            if len(path_rows) > 1 and token_ids[path_rows[-1]] == FAILED_TOKEN_ID:
                path_rows.pop()  # return the earlier tokens; the next step reports the failure
            sampled_ids = tuple(token_ids[row] for row in path_rows)
            results.append(VerificationResult(sampled_ids, batch.nodes[path_rows[-1]]))
        if not batch.quantized_draft_model:
            self._record_stats([row for path_rows in accepted_paths for row in path_rows])
            if batch.score_reporting_rows:
                self._attach_logprobs(results, accepted_paths)
        return results

    def _extend_accepted_rows(self, row_by_node: dict[int, int], path_rows: list[int]) -> list[int]:
        """Extend `path_rows` while the token sampled at its last row is a child in the draft tree.

        Return the rows to sample next.
        """
        tree, nodes = self._batch.trees[path_rows[0]], self._batch.nodes
        while (token_id := self._sampled_ids[path_rows[-1]]) != _UNSAMPLED:
            child = tree.children.get((nodes[path_rows[-1]], token_id))
            if child not in row_by_node:
                return []
            path_rows.append(row_by_node[child])
        # Also return the last row's descendants, since sampling them early is cheap. If the last
        # row needs no forward pass for its terms, omit the descendants that would need one.
        path = tree.paths[nodes[path_rows[-1]]]
        last_row_has_run_terms = self._batch.has_run_terms(path_rows[-1])
        return [
            row
            for node, row in row_by_node.items()
            if self._sampled_ids[row] == _UNSAMPLED
            and tree.paths[node][: len(path)] == path
            and (not last_row_has_run_terms or self._batch.has_run_terms(row))
        ]

    def _select_next_tokens(self, pending_rows: list[int], max_tokens: int) -> dict[int, list[int]]:
        """Return up to `max_tokens` top candidates, from each request's first pending row."""
        if max_tokens <= 0:
            return {}
        batch = self._batch
        first_pending_rows = {batch.trees[row]: row for row in reversed(pending_rows)}
        token_ids_by_row = {}
        for row in first_pending_rows.values():
            ids = self._candidate_ids[row]
            if ids and batch.states[row].draft_seq_is_only_term and not batch.has_run_terms(row):
                order = batch.logits[row].numpy()[ids].argsort()[::-1]
                token_ids_by_row[row] = [
                    ids[i] for i in order[: max_tokens // len(first_pending_rows)]
                ]
        return token_ids_by_row

    def _sample_rows(self, rows: list[int]) -> None:
        """Sample a token in each of `rows`. Either all of them have `_candidate_ids`, or none."""
        if not rows:
            return
        batch = self._batch
        if candidate_ids := list(filter(None, map(self._candidate_ids.__getitem__, rows))):
            token_ids, logits = gather_candidates(batch.logits, rows, candidate_ids)
            scores = batch.compute_scores(rows, token_ids, logits)
        else:
            logits = select_rows(batch.logits, rows)
            token_ids = torch.arange(logits.shape[1], device=logits.device).expand(logits.shape)
            scores = batch.compute_scores(rows, None, logits)
        sampled_ids = batch.sample_tokens(rows, token_ids, scores)
        # Stacked, so that a GPU makes only one transfer to the host.
        host_values = torch.stack([sampled_ids, *compute_contrast_stats(logits, scores)]).tolist()
        for row, token_id, num_plausible, is_override in zip(rows, *host_values, strict=True):
            self._sampled_ids[row] = token_id
            self._plausible_counts[row] = num_plausible
            self._is_override[row] = is_override

    def _record_stats(self, accepted_rows: Sequence[int]) -> None:
        batch, stats = self._batch, self._batch.context.stats
        contrastive_rows = [row for row in accepted_rows if batch.states[row].term_seqs]
        stats.plausible_set_sizes.update(self._plausible_counts[row] for row in contrastive_rows)
        stats.num_overrides += sum(self._is_override[row] for row in contrastive_rows)
        stats.num_amateur_skips += sum(
            self._plausible_counts[row] == 1 and not batch.has_run_terms(row)
            for row in contrastive_rows
        )
        stats.num_draft_tokens += len(self._sampled_ids) - len(self._first_rows)
        stats.num_accepted_tokens += len(accepted_rows) - len(self._first_rows)

    def _attach_logprobs(self, results: list[VerificationResult], paths: list[list[int]]) -> None:
        token_ids = {row: self._sampled_ids[row] for rows in paths for row in rows}
        token_ids = {row: token for row, token in token_ids.items() if token != FAILED_TOKEN_ID}
        logprobs = compute_token_logprobs(self._batch, token_ids)
        explanations = explain_tokens(self._batch, token_ids)
        for result, rows in zip(results, paths, strict=True):
            result.logprobs = tuple(logprobs[row] for row in rows if row in logprobs)
            result.explanations = tuple(explanations[row] for row in rows if row in explanations)
