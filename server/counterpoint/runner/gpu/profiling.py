"""Runs synthetic steps at startup, to compile every kernel and to measure step latency."""

import time

import numpy as np

from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.forward_context import ModelSet
from counterpoint.runner.gpu.executor import GpuExecutor
from counterpoint.runner.gpu.input_batch import (
    NOT_A_TERM,
    DecodeInput,
    GrammarBitmask,
    InputBatch,
    RequestSlotParams,
)
from counterpoint.sampling.config import SamplerConfig
from counterpoint.spec_decode.draft_length import StepLatencies

_PROFILED_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_NUM_TIMED_STEPS = 4
_NUM_PROFILED_DRAFT_TOKENS = 3


class StepProfiler:
    """Runs and times synthetic steps on the executor.

    They write to KV block 0, so they must run before any block is allocated.
    """

    def __init__(self, executor: GpuExecutor, models: ModelSet) -> None:
        self._executor = executor
        self._model_names = [name for name in (EXPERT, AMATEUR) if name in models.states]
        self._vocab_size = models.vocab_size
        self._is_emulated = models.states[EXPERT].model.is_on_host

    def warm_up(self, with_drafts: bool) -> None:
        """Compile the kernels, including those that only penalties, biases or grammars need."""
        sampling = SamplerConfig(repetition_penalty=2.0, logit_bias=((0, 1.0),))
        batch = self._create_batch(2, 0)
        batch.new_requests = [
            RequestSlotParams(slot, [0], 1, 2, sampling, num_logprobs=1) for slot in batch.slots
        ]
        bitmask = np.full((1, -(-self._vocab_size // 32)), -1, np.int32)
        self._executor.launch_forward(batch)
        self._executor.launch_sampling([1, 1], GrammarBitmask([0], bitmask)).wait_for_output()
        if with_drafts:
            self._run_steps(self._create_batch(1, 1), 1)

    def measure_latencies(self, max_num_rows: int) -> StepLatencies:
        if self._is_emulated:  # Triton's interpreter is too slow for larger batches
            max_num_rows = _NUM_PROFILED_DRAFT_TOKENS + 1
        row_counts = [count for count in _PROFILED_ROW_COUNTS if count <= max_num_rows]
        step_seconds = [self._time_step(self._create_batch(count, 0)) for count in row_counts]
        draft_seconds = []
        for count in row_counts:
            num_rows = count * (_NUM_PROFILED_DRAFT_TOKENS + 1)
            if num_rows > row_counts[-1]:
                break
            seconds = self._time_step(self._create_batch(count, _NUM_PROFILED_DRAFT_TOKENS))
            seconds -= float(np.interp(num_rows, row_counts, step_seconds))
            draft_seconds.append(max(seconds, 0.0) / _NUM_PROFILED_DRAFT_TOKENS)
        return StepLatencies(row_counts, step_seconds, draft_seconds)

    def _time_step(self, batch: InputBatch) -> float:
        self._run_steps(batch, 1)
        start_time = time.perf_counter()
        self._run_steps(batch, _NUM_TIMED_STEPS)
        return (time.perf_counter() - start_time) / _NUM_TIMED_STEPS

    def _run_steps(self, batch: InputBatch, num_steps: int) -> None:
        new_requests = batch.new_requests
        for _ in range(num_steps):
            self._executor.launch_forward(batch)
            pending = self._executor.launch_sampling(batch.num_tokens, None)
            batch.new_requests = []
        pending.wait_for_output()
        batch.new_requests = new_requests

    def _create_batch(self, batch_size: int, num_draft_tokens: int) -> InputBatch:
        # Each request has 1 prompt token and a `max_num_tokens` of 2, so every row stays at
        # position 0 however many steps run.
        slots, sampling = list(range(batch_size)), SamplerConfig()
        term_indices = {EXPERT: NOT_A_TERM, AMATEUR: 0}
        decodes = {
            name: [DecodeInput(slot, term_indices[name], -1.0, 0, 0, [0]) for slot in slots]
            for name in self._model_names
        }
        return InputBatch(
            new_requests=[
                RequestSlotParams(slot, [0], 1, 2, sampling, alpha=0.1) for slot in slots
            ],
            slots=slots,
            num_tokens=[1] * batch_size,
            num_draft_tokens=[num_draft_tokens] * batch_size,
            decodes=decodes,
            draft_inputs=decodes[self._model_names[-1]] if num_draft_tokens else [],
        )
