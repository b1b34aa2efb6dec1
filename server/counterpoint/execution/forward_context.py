"""Runs the forward passes of one step, and keeps their hidden states."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from counterpoint.engine.protocol import EXPERT, Logprobs, SamplingStats
from counterpoint.execution.draft_tree import DraftTree
from counterpoint.execution.request_state import SequenceState
from counterpoint.models.batch import SequenceInput
from counterpoint.models.causal_lm import CausalLM, KVCache
from counterpoint.sampling.logprobs import gather_logprobs, to_logprob_lists
from counterpoint.sampling.metadata import select_rows
from counterpoint.scheduling.output import KVCopies, PrefillChunk

_PROMPT_LOGITS_CHUNK_ROWS = 64  # each row is as wide as the vocabulary


class ModelState(NamedTuple):
    model: CausalLM
    kv_cache: KVCache


@dataclass(frozen=True)
class ModelSet:
    """The loaded models with their KV caches, and their shared block size and vocabulary."""

    states: Mapping[str, ModelState]
    block_size: int
    vocab_size: int  # LM heads are often padded past it
    unused_token_ids: frozenset[int]  # ids below `vocab_size` that have no token
    eos_token_ids: frozenset[int]

    def check_devices(self) -> None:
        for model, _ in self.states.values():
            model.check_device()

    def copy_kv_slots(self, copies: KVCopies) -> None:
        for name, pairs in copies.items():
            # A device copies in parallel, so only the last copy to each target is kept.
            source_by_target = {target: source for source, target in pairs}
            self.states[name].kv_cache.copy_slots([*source_by_target.values()], [*source_by_target])


# A request's draft tree, one of its sequences, and the nodes whose hidden states are needed.
type ForwardRequest = tuple[DraftTree, SequenceState, Sequence[int]]


class ForwardContext:
    """The forward passes and hidden states of one step.

    A model's prefill chunks are batched into its first forward pass.
    """

    def __init__(
        self,
        models: ModelSet,
        always_run_terms: bool,
        prefills: Iterable[PrefillChunk] = (),
    ) -> None:
        self.models = models
        # If False, a term's forward pass is deferred until its logits can change the sampled token.
        # That check reads the expert's logits on the host, which would stall a GPU.
        self.always_run_terms = always_run_terms
        self.stats = SamplingStats()
        self.prompt_logprobs: dict[int, list[Logprobs]] = {}  # by request id
        self._hidden_states: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._prefills: defaultdict[str, list[PrefillChunk]] = defaultdict(list)
        for chunk in prefills:
            self._prefills[chunk.model].append(chunk)

    def run_forward(
        self,
        name: str,
        forward_requests: Iterable[ForwardRequest],
        substitute: CausalLM | None = None,
    ) -> None:
        """Run model `name`, or `substitute` on its KV cache, over the nodes not yet run."""
        prefills = self._prefills.pop(name, [])
        inputs = [
            SequenceInput(
                chunk.token_ids, chunk.start, chunk.block_table, len(chunk.logprob_token_ids)
            )
            for chunk in prefills
        ]
        first_hidden_index = sum(map(len, self._hidden_states[name]))
        next_hidden_index = first_hidden_index + sum(seq_input.num_logits for seq_input in inputs)
        for tree, seq, nodes in forward_requests:
            if seq_input := tree.create_input(seq, nodes, next_hidden_index):
                inputs.append(seq_input)
                next_hidden_index += seq_input.num_logits
        if not inputs:
            return

        model, kv_cache = self.models.states[name]
        start_time = time.perf_counter()
        self._hidden_states[name].append((substitute or model).forward(inputs, kv_cache))
        self.stats.forward_seconds[name] += time.perf_counter() - start_time
        for chunk in prefills:
            self._compute_prompt_logprobs(chunk, first_hidden_index)
            first_hidden_index += len(chunk.logprob_token_ids)

    def run_remaining_prefills(self) -> None:
        for name in list(self._prefills):
            self.run_forward(name, [])

    def compute_logits(
        self,
        name: str,
        hidden_indices: list[int],
        token_ids: Tensor | None = None,
        substitute: CausalLM | None = None,
    ) -> Tensor:
        """Apply an LM head to the hidden states that `DraftTree.hidden_state_indices` refers to."""
        hidden_states = self._hidden_states[name]
        if len(hidden_states) > 1:
            hidden_states[:] = [torch.cat(hidden_states)]
        model = substitute or self.models.states[name].model
        return model.compute_logits(select_rows(hidden_states[0], hidden_indices), token_ids)

    def compute_logprobs(
        self, logits: Tensor, token_ids: Sequence[Sequence[int]], num_top: int
    ) -> list[list[Logprobs]]:
        """Return a `Logprobs` for each id in `token_ids`, which has one list per `logits` row."""
        ids = torch.tensor(token_ids, device=logits.device)
        logprob_lists = to_logprob_lists(
            *gather_logprobs(logits, ids, num_top, self.models.vocab_size)
        )
        return [[Logprobs(value, top) for value in values] for values, top in logprob_lists]

    def _compute_prompt_logprobs(self, chunk: PrefillChunk, first_hidden_index: int) -> None:
        for start in range(0, len(chunk.logprob_token_ids), _PROMPT_LOGITS_CHUNK_ROWS):
            token_ids = chunk.logprob_token_ids[start : start + _PROMPT_LOGITS_CHUNK_ROWS]
            indices = [first_hidden_index + start + offset for offset in range(len(token_ids))]
            logprobs_by_row = self.compute_logprobs(
                self.compute_logits(EXPERT, indices),
                [[token_id] for token_id in token_ids],
                chunk.num_top_logprobs,
            )
            self.prompt_logprobs.setdefault(chunk.request_id, []).extend(
                logprobs[0] for logprobs in logprobs_by_row
            )
