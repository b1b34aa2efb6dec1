"""The asynchronous interface to the engine, which every entry point uses.

This module does not import torch, so that the engine process can start before that import.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from counterpoint.config import ModelSettings
from counterpoint.engine.gc_utils import release_memory
from counterpoint.errors import (
    CounterpointError,
    EngineError,
    EngineUnavailableError,
    RequestTimeoutError,
)
from counterpoint.frontend.loader import load_frontend
from counterpoint.frontend.output_processor import OutputProcessor
from counterpoint.frontend.prompt_request import ChatOptions, Conversation, Prompt, PromptRequest
from counterpoint.frontend.request_stream import RequestStream
from counterpoint.frontend.threads import run_by_input_size
from counterpoint.outputs import RequestOutput
from counterpoint.params.sampling import SamplingParams

if TYPE_CHECKING:
    from counterpoint.frontend.choice_state import ChoiceState

logger = logging.getLogger(__name__)

CLOSED_MESSAGE = "The engine has been closed; create a new LLM or AsyncLLM."
_UNHEALTHY_MESSAGE = "The engine has stopped or is stuck; see the log."


class AsyncLLM:
    """Loads the models, and generates for any number of concurrent tasks on one event loop.

    The keyword arguments are the model flags of `counterpoint serve`. The constructor blocks until
    the models are loaded. Release them with `close`, `with` or `async with`.
    """

    def __init__(self, **keywords: Any) -> None:
        self._load_models(ModelSettings.from_keywords(**keywords), redirect_logs=False)

    @classmethod
    def from_settings(cls, settings: ModelSettings, *, redirect_logs: bool = False) -> Self:
        """Load the models of `settings`.

        `redirect_logs` sends transformers' logs to the root logger, here and in the engine process.
        """
        llm = cls.__new__(cls)
        llm._load_models(settings, redirect_logs)
        return llm

    def _load_models(self, settings: ModelSettings, redirect_logs: bool) -> None:
        self.engine, self.input_processor = load_frontend(settings, redirect_logs)
        self.model = self.input_processor.model
        self.capacity = self.engine.capacity
        self.queue_timeout = math.inf
        self.heartbeat_interval = 5.0
        self.is_closed = False
        self._output_processor = OutputProcessor(self.engine)
        self.metrics = self._output_processor.metrics
        self._model_names = {role: source.name for role, source in settings.sources.items()}
        self._start_task: asyncio.Task[None] | None = None
        self._watchdog_task: asyncio.Task[None] | None = None

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput]:
        """Continue `prompt`, which is text or token ids, and yield deltas.

        It waits while the queue is full. Cancelling or closing the generator aborts the request.
        """
        create_request = partial(
            PromptRequest.from_prompt, self.input_processor, prompt, sampling_params
        )
        return self._stream_outputs(create_request, input_size=len(repr(prompt)))

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput]:
        """Generate the assistant's next message, and yield deltas as `generate` does."""
        create_request = partial(
            PromptRequest.from_messages, self.input_processor, messages, sampling_params, options
        )
        return self._stream_outputs(create_request, input_size=len(repr((messages, options))))

    async def start(self) -> None:
        """Bind the engine to the running event loop. `generate` and `chat` call it."""
        if self.is_closed:
            raise EngineUnavailableError(CLOSED_MESSAGE)
        if self._start_task is None:
            self._start_task = asyncio.create_task(self._start_engine())
        if self._start_task.get_loop() is not asyncio.get_running_loop():
            raise EngineUnavailableError("This AsyncLLM is in use on another event loop.")
        await asyncio.shield(self._start_task)

    def close(self) -> None:
        """Fail the unfinished requests, stop the engine and release its memory.

        Call it on the event loop's thread. It is also called when that event loop shuts down.
        """
        if self.is_closed:
            return
        self.is_closed = True
        if self._watchdog_task:
            self._watchdog_task.cancel()
        self._fail_all_requests("abort", partial(EngineUnavailableError, CLOSED_MESSAGE))
        self.engine.stop()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self.format_repr(type(self).__name__)

    def format_repr(self, class_name: str) -> str:
        models = ", ".join(f"{role}={name!r}" for role, name in self._model_names.items())
        state = "closed" if self.is_closed else f"max_model_len={self.model.limits.max_model_len}"
        return f"<{class_name} {models}, {state}>"

    # The methods below are for entry points, which call `input_processor` and then `submit`.

    @property
    def num_active_requests(self) -> int:
        return len(self._output_processor.collectors)

    def check_health(self) -> None:
        if not self.engine.is_healthy:
            raise EngineUnavailableError(CLOSED_MESSAGE if self.is_closed else _UNHEALTHY_MESSAGE)

    async def wait_for_capacity(self, choices: Sequence[ChoiceState]) -> None:
        """Return when `submit(choices)`, called immediately, will not raise `QueueFullError`."""
        await self.start()
        await self._output_processor.wait_for_capacity(len(choices))

    @contextmanager
    def submit(self, choices: Sequence[ChoiceState]) -> Iterator[RequestStream]:
        """Generate `choices`. Leaving the block aborts the unfinished ones."""
        self.check_health()
        collector = self._output_processor.add_requests([choice.request for choice in choices])
        try:
            yield RequestStream(choices, collector, self._output_processor)
        finally:
            self._output_processor.remove_collector(collector)
            # The access log omits this error, because a stream has already sent status 200.
            if isinstance(collector.error, RequestTimeoutError):
                logger.warning("Aborted a request. %s", collector.error)

    async def run_to_completion(self, choices: Sequence[ChoiceState]) -> None:
        await self.wait_for_capacity(choices)
        with self.submit(choices) as stream:
            await stream.wait_until_finished()

    async def validate_grammar(self, choices: Sequence[ChoiceState]) -> None:
        """Raise `RequestError` if the engine rejects the grammar. `choices` cannot be reused."""
        await self.wait_for_capacity(choices)
        with self.submit(choices) as stream:
            await stream.wait_until_accepted()

    def time_out_all_requests(self, message: str) -> None:
        self._fail_all_requests("timeout", partial(RequestTimeoutError, message))

    async def _stream_outputs(
        self, create_request: Callable[[], PromptRequest], input_size: int
    ) -> AsyncGenerator[RequestOutput]:
        request = await run_by_input_size(input_size, create_request)
        await self.wait_for_capacity(request.choices)
        with self.submit(request.choices) as stream:
            while not stream.is_finished:
                if updated_choices := await stream.wait_for_updates():
                    yield request.take_output(updated_choices)

    async def _start_engine(self) -> None:
        self._watchdog_task = asyncio.create_task(self._run_watchdog())
        self._watchdog_task.add_done_callback(lambda _: self.close())
        await self.engine.start(self._output_processor.process_outputs, self._handle_engine_failure)

    def _handle_engine_failure(self) -> None:
        if num_sequences := self._output_processor.num_unfinished_sequences:
            logger.error(
                "The engine has stopped, or a step has passed --step-timeout. "
                "Aborted %d unfinished sequences.",
                num_sequences,
            )
        self._fail_all_requests("error", partial(EngineError, _UNHEALTHY_MESSAGE))

    def _fail_all_requests(
        self, reason: str, create_error: Callable[[], CounterpointError]
    ) -> None:
        for collector in self._output_processor.collectors:
            self._output_processor.fail_request(collector, reason, create_error())

    async def _run_watchdog(self) -> None:
        """Send heartbeats and check the queue and step timeouts, on one timer for all requests."""
        while True:
            # A queue timeout is detected at most `queue_timeout / 4` seconds late.
            await asyncio.sleep(min(self.heartbeat_interval, self.queue_timeout / 4))
            if not self.engine.is_healthy:
                self._handle_engine_failure()
            min_arrival_time = time.monotonic() - self.queue_timeout
            for collector in self._output_processor.collectors:
                if not collector.is_scheduled and collector.arrival_time < min_arrival_time:
                    error = RequestTimeoutError(
                        f"The request waited {self.queue_timeout:g} s in the queue. Try again."
                    )
                    self._output_processor.fail_request(collector, "timeout", error)
                collector.send_heartbeat()
