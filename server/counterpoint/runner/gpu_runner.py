"""The model runner for one GPU. Sampled tokens stay on the device, so steps can overlap.

Requests whose scores the host must read within a step (beams, explanations, prompt logprobs) run
synchronously, after the others have been launched.
"""

from functools import partial

from llguidance import LLMatcher

from counterpoint.engine.protocol import EXPERT, Logprobs
from counterpoint.execution.forward_context import ForwardContext, ModelSet
from counterpoint.execution.grammar import compute_bitmasks
from counterpoint.execution.request_state import RequestState
from counterpoint.runner.gpu.batch_builder import BatchBuilder, LaunchedStep
from counterpoint.runner.gpu.executor import ExecutorOutput, GpuExecutor, PendingOutput
from counterpoint.runner.gpu.input_batch import GrammarBitmask
from counterpoint.runner.gpu.profiling import StepProfiler
from counterpoint.runner.gpu.self_test import check_executor, check_sampler
from counterpoint.runner.interface import WaitForOutput
from counterpoint.runner.request_store import RequestStore
from counterpoint.runner.synchronous_step import run_synchronous_step
from counterpoint.sampling.sampler import FAILED_TOKEN_ID
from counterpoint.scheduling.output import (
    DecodeRequest,
    ModelRunnerOutput,
    PrefillChunk,
    RunnerCapabilities,
    SampledTokens,
    SchedulerOutput,
)
from counterpoint.spec_decode.draft_length import MAX_DRAFT_TOKENS, DraftLengthPolicy


class GpuModelRunner:
    def __init__(
        self,
        models: ModelSet,
        prefill_capabilities: RunnerCapabilities,
        max_num_seqs: int,
        max_model_len: int,
        speculate: bool,
        async_scheduling: bool,
    ) -> None:
        """Run the self-test and the warm-up. Raise if the self-test fails."""
        self.models = models
        max_num_rows = max(max_num_seqs, MAX_DRAFT_TOKENS + 1)
        # The step in flight and the next one may have no request in common.
        num_request_slots = 2 * max_num_rows
        self._executor = GpuExecutor(models, num_request_slots, max_model_len)
        check_sampler(models.vocab_size, models.states[EXPERT].model.device)
        check_executor(self._executor, models, max_model_len)
        profiler = StepProfiler(self._executor, models)
        profiler.warm_up(with_drafts=speculate)
        self._policy = None
        if speculate:
            self._policy = DraftLengthPolicy(profiler.measure_latencies(max_num_rows))
        self.capabilities = prefill_capabilities._replace(
            overlaps_steps=async_scheduling,
            max_draft_batch_size=self._policy.max_batch_size if self._policy else 0,
            max_draft_slots=MAX_DRAFT_TOKENS,
        )
        self._requests = RequestStore(models.eos_token_ids)
        token_budget = self.capabilities.max_num_batched_tokens
        self._builder = BatchBuilder(num_request_slots, token_budget, self._policy)
        self._in_flight = LaunchedStep()
        self._step = LaunchedStep()  # between `execute_model` and `sample_tokens`
        self._synchronous_output = ModelRunnerOutput()

    def add_grammar(self, request_id: int, matcher: LLMatcher) -> None:
        self._requests.add_grammar(request_id, matcher)

    def execute_model(self, scheduled: SchedulerOutput) -> None:
        self._requests.update_requests(scheduled)
        self.models.copy_kv_slots(scheduled.kv_copies)
        states = self._requests.states
        prefills, host_prefills = _split_by_sampling_location(scheduled.prefills, states)
        decodes, host_decodes = _split_by_sampling_location(scheduled.decodes, states)
        decode_by_state = {states[decode.request_id]: decode for decode in decodes}
        self._step = self._builder.build_step(decode_by_state, prefills, self._in_flight)
        self._executor.launch_forward(self._step.batch)

        context = ForwardContext(self.models, always_run_terms=True, prefills=host_prefills)
        self._synchronous_output = run_synchronous_step(context, states, host_decodes)

    def sample_tokens(self) -> WaitForOutput:
        """Launch sampling. The queued forward passes run while the host computes the bitmasks."""
        step, bitmask = self._step, None
        grammars = {
            index: state.grammar for index, state in enumerate(step.states) if state.grammar
        }
        if grammars:
            bitmask = GrammarBitmask(list(grammars), compute_bitmasks(list(grammars.values())))
        num_tokens = [len(state.expert_seq.token_ids) for state in step.states]
        pending = self._executor.launch_sampling(num_tokens, bitmask)
        self._in_flight = step
        return partial(self._wait_for_output, step, pending, self._synchronous_output)

    def check_device(self) -> None:
        self.models.check_devices()

    def _wait_for_output(
        self, step: LaunchedStep, pending: PendingOutput, output: ModelRunnerOutput
    ) -> ModelRunnerOutput:
        """Add the results of `step` to `output`, which has those of the synchronous requests."""
        results, stats = pending.wait_for_output(), output.stats
        self._in_flight = LaunchedStep()
        for name, seconds in results.launch_seconds.items():
            stats.forward_seconds[name] += seconds

        contrastive_rows: list[int] = []
        for state, num_draft_tokens, first_row, num_sampled in zip(
            step.states,
            step.batch.num_draft_tokens,
            results.first_rows,
            results.num_sampled_tokens,
            strict=True,
        ):
            if not state.num_remaining_tokens:
                continue  # it finished after this step was launched
            if num_draft_tokens:
                num_verified = min(num_draft_tokens, state.num_remaining_tokens - 1)
                self._builder.record_acceptance(state, num_verified, num_sampled - 1)
                stats.num_draft_tokens += num_verified
                stats.num_accepted_tokens += num_sampled - 1
            sampled = _append_tokens(state, step, results, first_row, num_sampled)
            output.sampled[state.request.id] = sampled
            if state.term_seqs:
                contrastive_rows += range(first_row, first_row + len(sampled.token_ids))
        stats.plausible_set_sizes.update(
            map(results.num_plausible_tokens.__getitem__, contrastive_rows)
        )
        stats.num_overrides += sum(map(results.is_override.__getitem__, contrastive_rows))
        return output


def _split_by_sampling_location[T: (PrefillChunk, DecodeRequest)](
    items: list[T], states: dict[int, RequestState]
) -> tuple[list[T], list[T]]:
    """Return the items of requests that are sampled on the device, and those of the others."""
    device_items: list[T] = []
    host_items: list[T] = []
    for item in items:
        (host_items if states[item.request_id].needs_host_scores else device_items).append(item)
    return device_items, host_items


def _append_tokens(
    state: RequestState,
    step: LaunchedStep,
    results: ExecutorOutput,
    first_row: int,
    num_sampled: int,
) -> SampledTokens:
    token_ids = results.token_ids[first_row : first_row + num_sampled]
    if num_sampled > 1:  # the device does not check for stop tokens
        stop_index = next(
            (i for i, t in enumerate(token_ids) if t in state.stop_token_ids), num_sampled
        )
        del token_ids[stop_index + 1 :]
    if token_ids[-1] == FAILED_TOKEN_ID:
        return state.finish_with_failure()
    state.append_tokens(token_ids)

    logprobs: tuple[Logprobs, ...] = ()
    if (num_top := state.request.logprobs) is not None:
        row_logprobs = (results.logprobs[first_row + index] for index in range(len(token_ids)))
        logprobs = tuple(Logprobs(value, top[:num_top]) for [value], top in row_logprobs)
    num_computed_tokens = [len(seq.token_ids) - 1 for seq in state.seqs]
    if state.has_draft_only_seq:
        seq = state.seqs[-1]
        if state in step.draft_only_states:
            seq.num_computed_tokens = num_computed_tokens[-1]
        num_computed_tokens[-1] = seq.num_computed_tokens
    return SampledTokens(tuple(token_ids), num_computed_tokens, logprobs)
