"""Tracks the active sequences, routes each engine output to its collector and records metrics."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from counterpoint.engine.client import EngineCoreOutputs, GrammarResult
from counterpoint.engine.protocol import EngineCoreRequest, SchedulerStats
from counterpoint.errors import CounterpointError
from counterpoint.frontend.engine_handle import EngineHandle
from counterpoint.frontend.metrics import SUCCESS_REASONS, EngineGauges, Metrics
from counterpoint.frontend.output_collector import OutputCoalescer, RequestOutputCollector


@dataclass(slots=True)
class _SequenceState:
    """The state of one sequence that the engine has not finished."""

    collector: RequestOutputCollector
    num_prompt_tokens: int
    last_token_time: float | None = None


class OutputProcessor:
    """Routes the engine's outputs to the collectors of the active requests.

    `process_outputs` runs once a step, however many requests the step advanced. An API request has
    one collector, and one sequence for each choice. A `request_id` identifies a sequence.
    """

    def __init__(self, engine: EngineHandle) -> None:
        gauges = EngineGauges(self._get_stats, lambda: engine.is_healthy, engine.limits)
        self.metrics = Metrics(gauges)
        self.collectors: set[RequestOutputCollector] = set()
        self._engine = engine
        self._sequence_states: dict[int, _SequenceState] = {}
        self._coalescer = OutputCoalescer()
        self._sequence_finished = asyncio.Event()
        self._capacity_lock = asyncio.Lock()

    @property
    def num_unfinished_sequences(self) -> int:
        return len(self._sequence_states)

    async def wait_for_capacity(self, num_sequences: int) -> None:
        """Return when `add_requests` would accept `num_sequences`. Waiters are served in order."""
        async with self._capacity_lock:
            while not self._engine.has_capacity(num_sequences):
                self._sequence_finished.clear()
                await self._sequence_finished.wait()

    def add_requests(self, requests: Sequence[EngineCoreRequest]) -> RequestOutputCollector:
        """Send `requests` to the engine. The caller must call `remove_collector` afterwards."""
        request_ids = [request.id for request in requests]
        collector = RequestOutputCollector(request_ids, is_accepted=not requests[0].grammar_spec)
        self._engine.add_requests(requests)
        self.collectors.add(collector)
        for request in requests:
            self._sequence_states[request.id] = _SequenceState(collector, len(request.prompt))
        return collector

    def remove_collector(self, collector: RequestOutputCollector) -> None:
        """Abort the unfinished sequences of `collector`."""
        self.collectors.remove(collector)
        for request_id in collector.request_ids:
            self.finish_sequence(request_id, "abort")

    def finish_sequence(self, request_id: int, reason: str) -> None:
        """Stop a sequence unless it has finished, and drop its further outputs."""
        if state := self._remove_sequence(request_id):
            self.metrics.finished_by_reason[reason].inc()
            if reason in SUCCESS_REASONS:
                self.metrics.e2e_latency.observe(time.monotonic() - state.collector.arrival_time)

    def fail_request(
        self, collector: RequestOutputCollector, reason: str, error: CounterpointError
    ) -> None:
        """Set `error` on `collector`, and abort its unfinished sequences.

        Does nothing if all sequences have finished: their outputs can still be consumed.
        """
        unfinished_ids = self._sequence_states.keys() & collector.request_ids
        if unfinished_ids:
            collector.set_error(error)
        for request_id in unfinished_ids:
            self.finish_sequence(request_id, reason)

    def process_outputs(self, outputs: EngineCoreOutputs) -> None:
        now = time.monotonic()
        metrics = self.metrics
        for result in outputs.grammar_results:
            self._process_grammar_result(result)
        if outputs.step_start_time:
            metrics.step_time.observe(now - outputs.step_start_time)
        stats = outputs.step_outputs.stats
        metrics.record_iteration(stats)
        self._record_admissions(stats.admitted_request_ids, outputs.step_start_time or now)

        num_generated_tokens = 0
        for output in outputs.step_outputs.outputs:
            state = self._sequence_states.get(output.request_id)
            if state is None:
                continue
            last_token_time = state.last_token_time
            self._coalescer.put_output(state.collector, output, is_first=last_token_time is None)
            if num_tokens := len(output.token_ids):
                num_generated_tokens += num_tokens
                if last_token_time is None:
                    metrics.time_to_first_token.observe(now - state.collector.arrival_time)
                else:
                    latency = (now - last_token_time) / num_tokens
                    metrics.inter_token_latency.observe(latency, num_tokens)
                state.last_token_time = now
            if output.finish_reason:
                self.finish_sequence(output.request_id, output.finish_reason)
        metrics.generation_tokens.inc(num_generated_tokens)

    def _record_admissions(self, request_ids: Sequence[int], step_start_time: float) -> None:
        for request_id in request_ids:
            if state := self._sequence_states.get(request_id):
                state.collector.is_scheduled = True
                queue_time = max(0.0, step_start_time - state.collector.arrival_time)
                self.metrics.queue_time.observe(queue_time)
                self.metrics.prompt_tokens.inc(state.num_prompt_tokens)

    def _process_grammar_result(self, result: GrammarResult) -> None:
        for request_id in self._sequence_states.keys() & result.request_ids:
            collector = self._sequence_states[request_id].collector
            if result.error:  # an invalid request, which the sequence metrics do not count
                collector.set_error(result.error)
                self._remove_sequence(request_id)
            else:
                collector.mark_accepted()

    def _remove_sequence(self, request_id: int) -> _SequenceState | None:
        state = self._sequence_states.pop(request_id, None)
        if state:
            self._engine.abort_request(request_id)
            self._sequence_finished.set()
        return state

    def _get_stats(self) -> SchedulerStats:
        """Return the engine's stats, with `num_waiting` recomputed.

        The engine's value omits the sequences added since its step started.
        """
        stats = self._engine.stats
        return replace(stats, num_waiting=max(0, len(self._sequence_states) - stats.num_running))
