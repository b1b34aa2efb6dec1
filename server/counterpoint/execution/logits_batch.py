"""The expert's logits at a batch of draft tree nodes, and the terms' logits on demand."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterpoint.engine.protocol import EXPERT
from counterpoint.execution.draft_tree import DraftTree, Proposal
from counterpoint.execution.forward_context import ForwardContext, ForwardRequest
from counterpoint.models.causal_lm import CausalLM
from counterpoint.sampling.contrast import compute_contrastive_scores
from counterpoint.sampling.metadata import select_rows, to_device_column
from counterpoint.sampling.penalties import apply_penalties
from counterpoint.sampling.sampler import sample_tokens


class TermLogits(NamedTuple):
    """The logits of `request.terms[term_index]`, for rows in which that term has the same model."""

    term_index: int
    row_indices: list[int]  # indices into the `rows` argument of `compute_term_logits`
    logits: Tensor


class LogitsBatch:
    """The logits of a batch, with one row for each proposed node. Call `run_expert` first."""

    raw_logits: Tensor  # before penalties; only valid in `score_reporting_rows` or with beams
    logits: Tensor  # after penalties, biases and masks; [rows, vocab size]

    def __init__(
        self,
        context: ForwardContext,
        proposals: Sequence[Proposal],
        quantized_draft_model: CausalLM | None = None,
        has_beams: bool = False,
    ) -> None:
        """`quantized_draft_model`, if given, runs in place of the expert.

        With `has_beams`, no term is deferred, because beam search needs every term's logits.
        """
        self.context = context
        self.quantized_draft_model = quantized_draft_model
        self.trees = [tree for tree, nodes in proposals for _ in nodes]
        self.nodes = [node for _, nodes in proposals for node in nodes]
        self.contexts = [tree.contexts[node] for tree, nodes in proposals for node in nodes]
        self.states = [tree.state for tree in self.trees]
        # The rows whose requests ask for logprobs or explanations.
        self.score_reporting_rows = [
            row for row, state in enumerate(self.states) if state.reports_scores
        ]
        self._proposals = proposals
        self._has_beams = has_beams
        self._always_run_terms = has_beams or context.always_run_terms

    def run_expert(self) -> None:
        """Run the expert, and set `raw_logits` and `logits`.

        Terms whose model is the expert share its forward pass. The other terms run too, unless
        they are deferred.
        """
        context, substitute = self.context, self.quantized_draft_model
        term_requests = _group_term_requests(self._proposals)
        expert_requests = [(tree, tree.state.expert_seq, nodes) for tree, nodes in self._proposals]
        expert_requests += term_requests.pop(EXPERT, [])
        if self._always_run_terms:
            for name, model_requests in term_requests.items():
                context.run_forward(name, model_requests)
        context.run_forward(EXPERT, expert_requests, substitute)

        hidden_indices = [
            tree.hidden_state_indices[tree.state.expert_seq][node]
            for tree, node in zip(self.trees, self.nodes, strict=True)
        ]
        logits = context.compute_logits(EXPERT, hidden_indices, substitute=substitute)
        needs_raw_logits = self._has_beams or (self.score_reporting_rows and not substitute)
        self.raw_logits = logits.clone() if needs_raw_logits else logits
        apply_penalties(logits, self.contexts)
        if unused_ids := context.models.unused_token_ids:
            logits.index_fill_(1, to_device_column(unused_ids, logits, np.int64)[:, 0], -torch.inf)
        self.logits = logits[:, : context.models.vocab_size]

    def find_row(self, tree: DraftTree, node: int) -> int:
        return self.nodes.index(node, self.trees.index(tree))

    def has_run_terms(self, row: int) -> bool:
        hidden_indices, node = self.trees[row].hidden_state_indices, self.nodes[row]
        return all(node in hidden_indices.get(seq, ()) for seq in self.states[row].term_seqs)

    def run_terms(self, rows: Iterable[int], next_token_ids: Mapping[int, list[int]]) -> None:
        """Run the deferred terms up to the nodes of `rows`.

        `next_token_ids` maps a row to tokens that are added as children of its node, and that run
        in the same forward pass.
        """
        if self._always_run_terms:
            return
        nodes_by_tree: defaultdict[DraftTree, list[int]] = defaultdict(list)
        for row in rows:
            tree, node = self.trees[row], self.nodes[row]
            children = [tree.add_node(node, token_id) for token_id in next_token_ids.get(row, ())]
            nodes_by_tree[tree] += [node, *(child for child in children if child is not None)]
        for name, forward_requests in _group_term_requests(nodes_by_tree.items()).items():
            self.context.run_forward(name, forward_requests)

    def compute_term_logits(
        self, rows: Sequence[int], token_ids: Tensor | None = None
    ) -> Iterator[TermLogits]:
        """Yield the logits of every term of `rows`, for all tokens or only for `token_ids`."""
        indices_by_term: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            for term_key in self.states[row].term_keys:
                indices_by_term[term_key].append(index)
        for (term_index, name), row_indices in sorted(indices_by_term.items()):
            hidden_indices = []
            for row in map(rows.__getitem__, row_indices):
                seq = self.states[row].term_seqs[term_index]
                hidden_indices.append(self.trees[row].hidden_state_indices[seq][self.nodes[row]])
            logits = self.context.compute_logits(
                name,
                hidden_indices,
                None if token_ids is None else select_rows(token_ids, row_indices),
                self.quantized_draft_model if name == EXPERT else None,
            )
            yield TermLogits(term_index, row_indices, logits.to(self.logits.device))

    def compute_scores(
        self, rows: list[int], token_ids: Tensor | None, expert_logits: Tensor
    ) -> Tensor:
        """Return the scores of `token_ids`, given their `expert_logits` [..., rows, tokens]."""
        states = [self.states[row] for row in rows]
        num_rows, num_columns = expert_logits.shape[-2:]

        def iterate_terms() -> Iterator[tuple[Tensor, Tensor]]:
            for term_index, indices, logits in self.compute_term_logits(rows, token_ids):
                weights = [states[index].term_weights[term_index] for index in indices]
                yield (
                    scatter_rows(to_device_column(weights, expert_logits), indices, num_rows),
                    scatter_rows(logits[:, :num_columns], indices, num_rows),
                )

        alphas = to_device_column([state.alpha for state in states], expert_logits)
        base_weights = to_device_column([state.base_weight for state in states], expert_logits)
        return compute_contrastive_scores(expert_logits, alphas, base_weights, iterate_terms())

    def sample_tokens(self, rows: list[int], token_ids: Tensor, scores: Tensor) -> Tensor:
        sampling_contexts = [self.contexts[row] for row in rows]
        temperatures = [
            self.contexts[row].temperature / self.states[row].score_scale for row in rows
        ]
        return sample_tokens(scores, token_ids, sampling_contexts, temperatures)


def scatter_rows(values: Tensor, row_indices: list[int], num_rows: int) -> Tensor:
    """Return a tensor that has `values` in the rows `row_indices`, and zeros in the others."""
    if len(row_indices) == num_rows:
        return values
    indices = to_device_column(row_indices, values, np.int64)[:, 0]
    return values.new_zeros((num_rows, values.shape[1])).index_copy_(0, indices, values)


def _group_term_requests(proposals: Iterable[Proposal]) -> dict[str, list[ForwardRequest]]:
    """Return the forward requests of every term, by model."""
    requests_by_model: defaultdict[str, list[ForwardRequest]] = defaultdict(list)
    for tree, nodes in proposals:
        for seq in tree.state.term_seqs:
            requests_by_model[seq.model].append((tree, seq, nodes))
    return requests_by_model
