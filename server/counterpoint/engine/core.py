"""The engine's loop. It is the same in a thread of the server and in a process of its own."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from llguidance import LLMatcher

from counterpoint.concurrency import ShutdownSafeExecutor
from counterpoint.engine.client import (
    AbortRequest,
    AddRequests,
    Command,
    EngineCoreInfo,
    EngineCoreOutputs,
    GrammarResult,
)
from counterpoint.engine.engine import Engine
from counterpoint.engine.protocol import (
    EngineCoreOutput,
    EngineCoreRequest,
    GrammarSpec,
    IterationStats,
    StepOutputs,
)
from counterpoint.errors import RequestError
from counterpoint.models.resources import get_cpu_count, set_num_threads

logger = logging.getLogger(__name__)

# Takes a grammar's text and the name of its request field. Raises `RequestError`.
type CompileGrammarFn = Callable[[str, str], LLMatcher]


class _FinishedCompilation(NamedTuple):
    requests: Sequence[EngineCoreRequest]
    matcher_future: Future[LLMatcher | None]  # the result is None if all `requests` were aborted


class EngineCore:
    """Steps the engine while it has work, and sleeps while it has none."""

    def __init__(self, engine: Engine, compile_grammar: CompileGrammarFn) -> None:
        self.info = EngineCoreInfo(
            engine.limits, engine.scheduler.max_num_seqs, engine.scheduler.get_stats()
        )
        self._engine = engine
        self._compile_grammar = compile_grammar
        self._grammar_executor = ShutdownSafeExecutor(thread_name_prefix="grammar")
        self._compiling_ids: set[int] = set()
        self._input_queue: SimpleQueue[Command | _FinishedCompilation | None] = SimpleQueue()
        self._command_count = 0
        # Results of `AddRequests` commands that `run_loop` has not sent yet.
        self._failure_outputs: list[EngineCoreOutput] = []
        self._grammar_results: list[GrammarResult] = []

    def enqueue_command(self, command: Command) -> None:
        """Queue `command` for `run_loop`. Thread-safe."""
        self._input_queue.put(command)

    def request_stop(self) -> None:
        """Make `run_loop` return after the current step. Thread-safe."""
        self._input_queue.put(None)

    def run_loop(self, send_outputs: Callable[[EngineCoreOutputs], object]) -> None:
        """Return on `request_stop`, or on an exception from which the engine cannot recover."""
        try:
            set_num_threads(get_cpu_count())
            while self._process_input_queue():
                if self._failure_outputs or self._grammar_results or not self._engine.has_work:
                    step_outputs, self._failure_outputs = (
                        StepOutputs(self._failure_outputs, IterationStats()),
                        [],
                    )
                    send_outputs(self._build_outputs(step_outputs, None))
                if self._engine.has_work:
                    start_time = time.monotonic()
                    send_outputs(self._build_outputs(self._engine.step(), start_time))
        except Exception:
            logger.exception("The engine has stopped.")
        finally:
            self._grammar_executor.shutdown(wait=False, cancel_futures=True)

    def _build_outputs(
        self, step_outputs: StepOutputs, step_start_time: float | None
    ) -> EngineCoreOutputs:
        results, self._grammar_results = self._grammar_results, []
        stats, has_work = self._engine.scheduler.get_stats(), self._engine.has_work
        return EngineCoreOutputs(
            step_outputs, step_start_time, results, stats, self._command_count, has_work
        )

    def _process_input_queue(self) -> bool:
        """Process all queued messages, waiting for one if idle. Return False on `request_stop`."""
        should_wait = not self._engine.has_work
        while should_wait or not self._input_queue.empty():
            should_wait = False
            match self._input_queue.get():
                case None:
                    return False
                case AddRequests(requests):
                    self._command_count += 1
                    if spec := requests[0].grammar_spec:
                        self._start_compilation(requests, spec)
                    else:
                        self._add_requests(requests)
                case AbortRequest(request_id):
                    self._command_count += 1
                    self._compiling_ids.discard(request_id)
                    self._engine.abort_request(request_id)
                case _FinishedCompilation(requests, matcher_future):
                    self._finish_compilation(requests, matcher_future)
        return True

    def _add_requests(
        self, requests: Sequence[EngineCoreRequest], matcher: LLMatcher | None = None
    ) -> None:
        try:
            self._engine.add_requests(requests, matcher)
        except Exception as error:
            self._fail_requests(requests, error)

    def _fail_requests(self, requests: Sequence[EngineCoreRequest], error: BaseException) -> None:
        logger.error("The engine could not add a request.", exc_info=error)
        for request in requests:
            self._engine.abort_request(request.id)
            self._failure_outputs.append(EngineCoreOutput(request.id, finish_reason="error"))

    def _start_compilation(self, requests: Sequence[EngineCoreRequest], spec: GrammarSpec) -> None:
        request_ids = {request.id for request in requests}
        self._compiling_ids |= request_ids

        def compile_unless_aborted() -> LLMatcher | None:
            if self._compiling_ids.isdisjoint(request_ids):
                return None
            return self._compile_grammar(spec.text, spec.field)

        self._grammar_executor.submit(compile_unless_aborted).add_done_callback(
            lambda future: self._input_queue.put(_FinishedCompilation(requests, future))
        )

    def _finish_compilation(
        self, requests: Sequence[EngineCoreRequest], matcher_future: Future[LLMatcher | None]
    ) -> None:
        requests = [request for request in requests if request.id in self._compiling_ids]
        request_ids = [request.id for request in requests]
        self._compiling_ids.difference_update(request_ids)
        error = matcher_future.exception()
        if error is None:
            self._add_requests(requests, matcher_future.result())
        if error is None or isinstance(error, RequestError):
            self._grammar_results.append(GrammarResult(request_ids, error))
        else:
            self._fail_requests(requests, error)
