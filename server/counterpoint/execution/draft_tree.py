"""One request's tree of draft tokens in one step.

Node 0 is the request's last token. Without speculation, it is the only node. A sequence has "run"
a node once the node's token has been input to a forward pass of that sequence's model.
"""

from collections.abc import Iterable, Sequence
from itertools import count

from counterpoint.execution.request_state import RequestState, SequenceState
from counterpoint.models.batch import SequenceInput
from counterpoint.scheduling.output import KVCopies

ROOT = 0


class DraftTree:
    """A request's draft tokens, as nodes that are numbered in insertion order."""

    __slots__ = ("children", "contexts", "hidden_state_indices", "paths", "state")

    def __init__(self, state: RequestState) -> None:
        self.state = state
        # By node: the nodes on the path from the root (exclusive) to that node (inclusive).
        self.paths: list[tuple[int, ...]] = [()]
        # By node: the `SamplingContext` of the token that follows it.
        self.contexts = [state.get_next_context()]
        self.children: dict[tuple[int, int], int] = {}  # by (parent node, token id)
        # By sequence: the nodes that it has run, in KV order, and for each the index of its hidden
        # state in the `ForwardContext`.
        self.hidden_state_indices: dict[SequenceState, dict[int, int]] = {}

    def add_node(self, parent: int, token_id: int) -> int | None:
        """Return the child of `parent` for `token_id`, adding it if it does not exist.

        Return None if `token_id` would end the output or violate the grammar, or if the request has
        no draft slot left.
        """
        if (parent, token_id) in self.children:
            return self.children[parent, token_id]
        state, node = self.state, len(self.paths)
        draft_token_ids = (*self.contexts[parent].draft_token_ids, token_id)
        ends_output = not self.get_remaining_depth(parent) or token_id in state.stop_token_ids
        if ends_output or node > state.num_draft_slots:
            return None
        if state.grammar and not state.grammar.accepts_tokens(draft_token_ids):
            return None
        self.children[parent, token_id] = node
        self.paths.append((*self.paths[parent], node))
        self.contexts.append(state.create_context(draft_token_ids))
        return node

    def get_remaining_depth(self, node: int) -> int:
        """Return how many more draft tokens can follow `node` within the request's `max_tokens`."""
        return self.state.num_remaining_tokens - 1 - len(self.paths[node])

    def create_input(
        self, seq: SequenceState, nodes: Iterable[int], first_hidden_index: int
    ) -> SequenceInput | None:
        """Return the tokens that `seq` must still run to reach `nodes`, and mark them as run."""
        start = seq.num_computed_tokens
        if not self.children and seq not in self.hidden_state_indices:
            self.hidden_state_indices[seq] = {ROOT: first_hidden_index}
            return SequenceInput(seq.token_ids[start:], start, seq.block_table, 1)

        hidden_indices = self.hidden_state_indices.setdefault(seq, {})
        prefix_length = len(seq.token_ids)
        if hidden_indices:
            start = prefix_length + len(hidden_indices) - 1
        required_nodes = {ROOT}.union(*(self.paths[node] for node in nodes))
        new_nodes = sorted(required_nodes.difference(hidden_indices))  # parents sort first
        if not new_nodes:
            return None
        hidden_indices.update(zip(new_nodes, count(first_hidden_index)))
        kv_indices = dict(zip(hidden_indices, count(prefix_length - 1)))
        draft_nodes = [node for node in new_nodes if node != ROOT]
        token_ids = seq.token_ids[start:]
        token_ids += [self.contexts[node].draft_token_ids[-1] for node in draft_nodes]
        tree_paths = [
            [kv_indices[path_node] for path_node in self.paths[node]] for node in draft_nodes
        ]
        return SequenceInput(
            token_ids, start, seq.block_table, len(new_nodes), tree_paths, prefix_length
        )

    def commit_path(self, node: int, block_size: int, copies: KVCopies) -> None:
        """For each sequence, count as computed the nodes that it has run on the path to `node`.

        Append to `copies` the KV cache copies that move those nodes to consecutive positions.
        """
        for seq, hidden_indices in self.hidden_state_indices.items():
            seq.num_computed_tokens = len(seq.token_ids)
            if node == ROOT:
                continue
            kv_indices = dict(zip(hidden_indices, count(seq.num_computed_tokens - 1)))
            for path_node in filter(kv_indices.__contains__, self.paths[node]):
                if kv_indices[path_node] != seq.num_computed_tokens:
                    source = _get_slot(seq, kv_indices[path_node], block_size)
                    target = _get_slot(seq, seq.num_computed_tokens, block_size)
                    copies.setdefault(seq.model, []).append((source, target))
                seq.num_computed_tokens += 1


def _get_slot(seq: SequenceState, kv_index: int, block_size: int) -> int:
    block_index, offset = divmod(kv_index, block_size)
    return seq.block_table[block_index] * block_size + offset


# A tree, and the nodes to sample at: one node, followed by some of its descendants.
type Proposal = tuple[DraftTree, Sequence[int]]
