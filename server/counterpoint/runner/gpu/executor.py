"""Runs a step on one GPU without waiting for it.

`launch_forward` launches the draft passes, then every model's forward pass on its own stream. It
needs none of the previous step's results, because sampled tokens stay on the device.
`launch_sampling` launches the sampler, and returns a handle to the step's results.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterpoint.backends.cuda.causal_lm import CudaKVCache
from counterpoint.backends.cuda.transfer import copy_to_device, use_device
from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.forward_context import ModelSet
from counterpoint.models.batch import ForwardBatch, IntArray, SequenceInput
from counterpoint.models.causal_lm import CausalLM
from counterpoint.runner.gpu.input_batch import (
    NOT_A_TERM,
    DecodeInput,
    GrammarBitmask,
    InputBatch,
)
from counterpoint.runner.gpu.sampler import Sampler, SamplingMetadata
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.logprobs import TopLogprobs, gather_logprobs, to_logprob_lists

_NO_LOGPROBS = -1


class ExecutorOutput(NamedTuple):
    """The sampling results of one step, on the host.

    A request has one row of logits, plus one for each draft token. Rows are in request order.
    """

    first_rows: list[int]  # by request
    num_sampled_tokens: list[int]  # by request: how many of its leading rows are valid
    token_ids: list[int]  # by row
    num_plausible_tokens: list[int]  # by row
    is_override: list[int]  # by row: 1 if the best-scoring token is not the expert's top-1 token
    logprobs: dict[int, tuple[list[float], TopLogprobs]]  # by row, where requested
    launch_seconds: dict[str, float]  # by model


@dataclass(slots=True)
class _Step:
    """The state that `launch_forward` passes to `launch_sampling`. Arrays are by request."""

    slots: IntArray  # request slots (not KV slots): rows of `TokenHistory` and of `Sampler`
    num_tokens: IntArray
    num_rows: IntArray  # 1 + the number of draft tokens
    decodes: Mapping[str, Sequence[DecodeInput]]
    logits: dict[str, Tensor] = field(default_factory=dict)  # by model, for its decode rows
    launch_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PendingOutput:
    """A step's results, which are being copied to the host."""

    copied_event: Any
    first_rows: list[int]
    # Four fields of `ExecutorOutput`, concatenated: `token_ids`, `num_plausible_tokens`,
    # `is_override` and `num_sampled_tokens`.
    results: Tensor
    logprob_rows: list[int]
    logprobs: tuple[Tensor, ...]
    launch_seconds: dict[str, float]

    def wait_for_output(self) -> ExecutorOutput:
        self.copied_event.synchronize()
        num_rows = (len(self.results) - len(self.first_rows)) // 3
        by_row = self.results[: 3 * num_rows].view(3, num_rows)
        token_ids, num_plausible_tokens, is_override = by_row.tolist()
        row_logprobs = to_logprob_lists(*self.logprobs) if self.logprobs else []
        return ExecutorOutput(
            self.first_rows,
            self.results[3 * num_rows :].tolist(),
            token_ids,
            num_plausible_tokens,
            is_override,
            dict(zip(self.logprob_rows, row_logprobs, strict=True)),
            self.launch_seconds,
        )


class GpuExecutor:
    """Launches the draft passes, forward passes and sampling of each step on one GPU."""

    def __init__(self, models: ModelSet, num_request_slots: int, max_model_len: int) -> None:
        self._models: dict[str, tuple[CausalLM, CudaKVCache]] = {}
        for name, (model, kv_cache) in models.states.items():
            assert isinstance(kv_cache, CudaKVCache)
            self._models[name] = model, kv_cache
        self._vocab_size = models.vocab_size
        self._device = models.states[EXPERT].model.device
        # `torch.cpu` has no-op streams and events, so this logic is testable without a GPU.
        self._device_module: Any = torch.get_device_module(self._device)
        with use_device(self._device):
            self._streams = {name: self._device_module.Stream() for name in self._models}
        self._history = TokenHistory(num_request_slots, max_model_len, self._device)
        self._sampler = Sampler(self._history, models.vocab_size, models.unused_token_ids)
        self._num_prompt_tokens = np.zeros(num_request_slots, np.int64)
        self._num_logprobs = np.full(num_request_slots, _NO_LOGPROBS)
        self._step: _Step | None = None

    def launch_forward(self, batch: InputBatch) -> None:
        step = _Step(
            np.array(batch.slots, np.int64),
            np.array(batch.num_tokens, np.int64),
            np.array(batch.num_draft_tokens, np.int64) + 1,
            batch.decodes,
        )
        with use_device(self._device):
            self._add_requests(batch)
            if batch.draft_inputs:
                self._propose_drafts(step, batch.draft_inputs)
            model_names = [
                name for name in self._models if name in batch.decodes or name in batch.prefills
            ]
            with self._fork_streams(model_names):
                for name in model_names:
                    with self._device_module.stream(self._streams[name]):
                        self._run_model(step, name, batch.prefills.get(name, ()))
        self._step = step

    def launch_sampling(
        self, num_tokens: Sequence[int], grammar_bitmask: GrammarBitmask | None
    ) -> PendingOutput:
        """`num_tokens` has each request's token count, including the previous step's tokens."""
        step, self._step = self._step, None
        assert step is not None
        first_rows = step.num_rows.cumsum() - step.num_rows
        total_rows = int(step.num_rows.sum())
        with use_device(self._device):
            size = 3 * total_rows + len(first_rows)
            results = torch.empty(size, dtype=torch.int32, device=self._device)
            logprob_rows: list[int] = []
            logprobs: tuple[Tensor, ...] = ()
            if total_rows:
                logits = step.logits[EXPERT][:total_rows]
                metadata = self._build_sampling_metadata(step, np.array(num_tokens), first_rows)
                logprob_rows = np.flatnonzero(self._num_logprobs[metadata.slots] >= 0).tolist()
                if logprob_rows:  # logprobs come from the logits before any penalty or mask
                    logprob_indices = copy_to_device(np.array(logprob_rows), self._device)
                    raw_logits = logits.index_select(0, logprob_indices)
                param_tables = self._sampler.process_logits(logits, metadata)
                if grammar_bitmask:
                    masked_rows = first_rows[grammar_bitmask.request_indices]
                    self._sampler.apply_grammar_bitmask(logits, masked_rows, grammar_bitmask)
                self._sampler.sample_tokens(logits, param_tables, results)
                request_table = np.stack([step.slots, first_rows, step.num_rows - 1], axis=1)
                self._history.accept_tokens(request_table, results, results[3 * total_rows :])
                if logprob_rows:
                    token_ids = results.index_select(0, logprob_indices).clamp(min=0).long()
                    num_logprobs = int(self._num_logprobs[step.slots].max())
                    logprobs = gather_logprobs(
                        raw_logits, token_ids[:, None], num_logprobs, self._vocab_size
                    )

            results = results.to("cpu", non_blocking=True)
            logprobs = tuple(tensor.to("cpu", non_blocking=True) for tensor in logprobs)
            event = self._device_module.Event()
            event.record()
        return PendingOutput(
            event, first_rows.tolist(), results, logprob_rows, logprobs, step.launch_seconds
        )

    @contextmanager
    def _fork_streams(self, model_names: Sequence[str]) -> Iterator[None]:
        """Make these models' streams wait for the current stream, and join them to it on exit.

        Every step forks and joins, so a tensor that is freed on one stream is never reused while
        another stream still reads it.
        """
        current_stream = self._device_module.current_stream()
        for name in model_names:
            self._streams[name].wait_stream(current_stream)
        try:
            yield
        finally:
            for name in model_names:
                current_stream.wait_stream(self._streams[name])

    def _add_requests(self, batch: InputBatch) -> None:
        if not batch.new_requests:
            return
        self._history.add_requests(batch.new_requests)
        self._sampler.add_requests(batch.new_requests)
        for request in batch.new_requests:
            num_logprobs = request.num_logprobs
            self._num_logprobs[request.slot] = (
                _NO_LOGPROBS if num_logprobs is None else num_logprobs
            )
            self._num_prompt_tokens[request.slot] = request.num_prompt_tokens

    def _propose_drafts(self, step: _Step, draft_inputs: Sequence[DecodeInput]) -> None:
        """Append draft tokens to the histories. The forward pass then runs them on every model."""
        request_indices = [draft.request_index for draft in draft_inputs]
        slots, draft_length = step.slots[request_indices], int(step.num_rows.max()) - 1
        if AMATEUR not in self._models:
            self._history.propose_ngram_drafts(slots, draft_length)
            return
        start_time = time.perf_counter()
        model, kv_cache = self._models[AMATEUR]
        for offset in range(draft_length):
            inputs = [
                SequenceInput((draft.last_token_id,), draft.position + offset, draft.block_table)
                for draft in draft_inputs
            ]
            offsets = np.full(len(slots), offset)
            history_lookups = np.stack([slots, step.num_tokens[request_indices], offsets], axis=1)
            hook = partial(self._history.update_input_ids_and_positions, history_lookups)
            hidden = kv_cache.run_forward(ForwardBatch.pack(inputs), hook)
            self._sampler.sample_draft_tokens(model.compute_logits(hidden), slots, offset)
        step.launch_seconds[AMATEUR] = time.perf_counter() - start_time

    def _run_model(self, step: _Step, name: str, prefills: Sequence[SequenceInput]) -> None:
        start_time = time.perf_counter()
        model, kv_cache = self._models[name]
        decodes, num_rows = step.decodes.get(name, ()), step.num_rows.tolist()
        inputs = [
            SequenceInput((token_id,) * num_rows[request_index], position, block_table)
            for request_index, _, _, token_id, position, block_table in decodes
        ]
        forward_batch = ForwardBatch.pack([*inputs, *prefills])
        if not decodes:
            kv_cache.run_forward(forward_batch)
        else:
            seq_indices = forward_batch.seq_indices[: forward_batch.query_start_loc[len(decodes)]]
            request_indices = np.array([decode.request_index for decode in decodes])[seq_indices]
            offsets = np.arange(len(seq_indices)) - forward_batch.query_start_loc[seq_indices]
            slots, num_tokens = step.slots[request_indices], step.num_tokens[request_indices]
            history_lookups = np.stack([slots, num_tokens, offsets], axis=1)
            hook = partial(self._history.update_input_ids_and_positions, history_lookups)
            hidden = kv_cache.run_forward(forward_batch, hook)
            if name == EXPERT or any(d.term_index != NOT_A_TERM for d in decodes):
                step.logits[name] = model.compute_logits(hidden[: len(history_lookups)])
        elapsed = time.perf_counter() - start_time
        step.launch_seconds[name] = step.launch_seconds.get(name, 0.0) + elapsed

    def _build_sampling_metadata(
        self, step: _Step, num_tokens: IntArray, first_rows: IntArray
    ) -> SamplingMetadata:
        row_to_request = np.arange(len(step.slots)).repeat(step.num_rows)
        draft_offsets = np.arange(len(row_to_request)) - first_rows[row_to_request]
        slots = step.slots[row_to_request]

        # By model: the request indices, term indices and weights of its decode inputs.
        term_fields = {name: [*zip(*step.decodes[name], strict=True)][:3] for name in step.logits}
        num_terms = 1 + max(max(term_indices) for _, term_indices, _ in term_fields.values())
        # `addresses[request, term]` is the device address of that term's first row of logits for
        # the request. Its row for each draft token is `strides[request, term]` bytes further on.
        # NOT_A_TERM (-1) indexes an extra last column, which is dropped below.
        addresses, strides = np.zeros((2, len(step.slots), num_terms + 1), np.int64)
        weights = np.zeros(addresses.shape, np.float32)
        for name, (request_indices, term_indices, term_weights) in term_fields.items():
            logits = step.logits[name]
            request_term_index = np.array(request_indices), np.array(term_indices)
            num_rows = step.num_rows[request_term_index[0]]
            stride = logits.stride(0) * logits.itemsize
            byte_offsets = (num_rows.cumsum() - num_rows) * stride
            addresses[request_term_index] = logits.data_ptr() + byte_offsets
            strides[request_term_index], weights[request_term_index] = stride, term_weights
        return SamplingMetadata(
            slots,
            draft_offsets,
            num_tokens[row_to_request] - self._num_prompt_tokens[slots] + draft_offsets,
            addresses[row_to_request, :-1] + draft_offsets[:, None] * strides[row_to_request, :-1],
            weights[row_to_request, :-1],
        )
