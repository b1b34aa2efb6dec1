"""The blocking Python API."""

import asyncio
import atexit
import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self, Unpack

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

from counterpoint.concurrency import run_concurrently
from counterpoint.errors import CounterpointError, EngineUnavailableError, RequestError
from counterpoint.frontend.async_llm import CLOSED_MESSAGE, AsyncLLM
from counterpoint.frontend.prompt_request import ChatOptions, Conversation, Prompt, PromptRequest
from counterpoint.outputs import RequestOutput
from counterpoint.params.base import convert_array
from counterpoint.params.sampling import SamplingParams

_PROGRESS_INTERVAL_SECONDS = 0.1

type BatchParams = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads the models, and generates for batches of prompts.

    The keyword arguments are the model flags of `counterpoint serve`, such as `expert`, `amateur`
    and `kv_cache_tokens`. Release the models with `close` or `with`.
    """

    def __init__(self, **keywords: Any) -> None:
        self._async_llm = AsyncLLM(**keywords)
        self._loop_thread = _EventLoopThread(self._async_llm)
        # The finalizer may run in the engine's thread, where the blocking `stop` would deadlock.
        weakref.finalize(self, self._loop_thread.request_stop)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue one prompt or any number of them, each of which is text or token ids.

        `sampling_params` applies to all prompts, or is a list with one item for each. The outputs
        are in the order of `prompts`. An exception, such as Ctrl-C's, aborts all the requests.
        """
        create_request = partial(PromptRequest.from_prompt, self._async_llm.input_processor)
        prompt_list = _to_batch(convert_array(prompts), int)
        return self._run_inputs(create_request, prompt_list, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, for the assistant's next message in one conversation or in several."""
        processor = self._async_llm.input_processor
        create_request = partial(PromptRequest.from_messages, processor, options=options)
        conversations = _to_batch(messages, Mapping)
        return self._run_inputs(create_request, conversations, sampling_params, use_tqdm)

    def close(self) -> None:
        """Release the models' memory, the threads and the engine process."""
        self._loop_thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._async_llm.format_repr(type(self).__name__)

    def _run_inputs[T](
        self,
        create_request: Callable[[T, SamplingParams | None], PromptRequest],
        inputs: Sequence[T],
        sampling_params: BatchParams,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Generate an output for each of `inputs`.

        All inputs are validated first, so that an invalid one raises before any generation starts.
        """
        params_list = _expand_params(sampling_params, len(inputs))

        def create_request_at(index: int) -> PromptRequest:
            with _add_index_to_errors(index):
                return create_request(inputs[index], params_list[index])

        requests = [create_request_at(index) for index in range(len(inputs))]
        # Grammar validation submits a request and then aborts it. The engine may still send outputs
        # for an aborted id, so validation uses separate requests, with their own ids.
        validation_requests = {
            index: create_request_at(index) for index in _select_grammar_indices(requests)
        }
        batch = _Batch(self._async_llm, requests, validation_requests)
        try:
            future = self._loop_thread.run_coroutine(batch.run_all)
            # This thread updates the progress bar, so that a notebook shows it in the calling cell.
            with _ProgressBar(len(requests), use_tqdm) as progress:
                is_done = False
                while not is_done:
                    with suppress(TimeoutError):
                        future.exception(_PROGRESS_INTERVAL_SECONDS)
                    is_done = future.done()
                    progress.set_postfix_str(f"{batch.count_tokens()} tokens", refresh=False)
                    progress.update(batch.num_finished_requests - progress.n)
            future.result()
        except concurrent.futures.CancelledError:  # another thread has called `close`
            raise EngineUnavailableError(CLOSED_MESSAGE) from None
        finally:
            # Not `future.cancel`: Ctrl-C may arrive before `future` is assigned.
            self._loop_thread.call_soon(batch.abort)
        return [request.take_output(request.choices) for request in requests]


class _ProgressBar(tqdm):  # type: ignore[misc]
    # tqdm's monitor thread would outlive `LLM.close`, as would the resource tracker process that
    # its default multiprocessing lock starts.
    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock

    def __init__(self, num_prompts: int, is_enabled: bool) -> None:
        # `miniters=0` redraws the token count even if no prompt has finished.
        super().__init__(
            total=num_prompts, unit="prompt", disable=not is_enabled, miniters=0, smoothing=0
        )

    def refresh(self, *_: object, **__: object) -> None:
        """Redraw the bar. `tqdm.refresh` would leave the lock held if Ctrl-C interrupted it."""
        with self._lock:
            super().refresh(nolock=True)


class _Batch:
    """Runs any number of requests, at most `llm.capacity` at a time."""

    def __init__(
        self,
        llm: AsyncLLM,
        requests: Sequence[PromptRequest],
        validation_requests: Mapping[int, PromptRequest],
    ) -> None:
        """`validation_requests`, keyed by input index, run first and only compile their grammar."""
        self.num_finished_requests = 0
        self._llm = llm
        self._num_tasks = min(len(requests), llm.capacity)
        self._pending_requests = enumerate(requests)
        self._pending_validations = iter(validation_requests.items())
        self._active_requests: set[PromptRequest] = set()
        self._num_finished_tokens = 0
        self._task: asyncio.Task[None] | None = None

    async def run_all(self) -> None:
        self._task = asyncio.current_task()
        await run_concurrently(self._validate_grammars() for _ in range(self._num_tasks))
        await run_concurrently(self._run_pending_requests() for _ in range(self._num_tasks))

    def abort(self) -> None:
        """Stop `run_all`, whether or not it has started. Call it on the event loop."""
        self._num_tasks = 0
        if self._task:
            self._task.cancel()

    def count_tokens(self) -> int:
        """Return the number of tokens generated so far. Any thread may call it."""
        num_finished_tokens = self._num_finished_tokens
        return num_finished_tokens + sum(map(_count_tokens, self._active_requests.copy()))

    async def _validate_grammars(self) -> None:
        for index, request in self._pending_validations:
            with _add_index_to_errors(index):
                await self._llm.validate_grammar(request.choices)

    async def _run_pending_requests(self) -> None:
        for index, request in self._pending_requests:
            self._active_requests.add(request)
            with _add_index_to_errors(index):
                await self._llm.run_to_completion(request.choices)
            self._active_requests.remove(request)
            self._num_finished_tokens += _count_tokens(request)
            self.num_finished_requests += 1


class _EventLoopThread:
    """Runs an `AsyncLLM` on a private event loop, since the caller's thread may be running one."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_loop, args=[llm], name="llm", daemon=True)
        atexit.register(self.stop)
        self._thread.start()

    def run_coroutine(
        self, create_coroutine: Callable[[], Coroutine[Any, Any, None]]
    ) -> concurrent.futures.Future[None]:
        if self._is_stopping:
            raise EngineUnavailableError(CLOSED_MESSAGE)
        return asyncio.run_coroutine_threadsafe(create_coroutine(), self._loop)

    def call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the event loop is closed
            self._loop.call_soon_threadsafe(callback)

    def request_stop(self) -> None:
        self._is_stopping = True
        self.call_soon(self._stop_event.set)

    def stop(self) -> None:
        self.request_stop()
        self._thread.join()

    def _run_loop(self, llm: AsyncLLM) -> None:
        async def serve_until_stopped() -> None:
            async with llm:
                await self._stop_event.wait()

        asyncio.run(serve_until_stopped(), loop_factory=lambda: self._loop)
        atexit.unregister(self.stop)


def _count_tokens(request: PromptRequest) -> int:
    return sum(choice.num_output_tokens for choice in request.choices)


def _to_batch(inputs: Iterable[Any], element_type: type) -> list[Any]:
    """Return a list of inputs. A list whose elements have `element_type` is a single input."""
    if isinstance(inputs, str | bytes | Mapping):
        return [inputs]
    items = list(inputs)
    return [items] if items and isinstance(items[0], element_type) else items


def _expand_params(params: BatchParams, num_inputs: int) -> Sequence[SamplingParams | None]:
    """Return the sampling parameters of each of the `num_inputs` inputs."""
    if not isinstance(params, Sequence):
        return [params] * num_inputs
    if len(params) != num_inputs:
        message = f"sampling_params has {len(params)} items for {num_inputs} prompts."
        raise RequestError(message, "sampling_params")
    return params


def _select_grammar_indices(requests: Sequence[PromptRequest]) -> list[int]:
    """Return the index of the first request with each distinct grammar."""
    # A single request has no other outputs to lose on an error, so avoid compiling twice.
    if len(requests) == 1:
        return []
    first_indices: dict[str, int] = {}
    for index, request in enumerate(requests):
        if grammar_spec := request.choices[0].request.grammar_spec:
            first_indices.setdefault(grammar_spec.text, index)
    return list(first_indices.values())


@contextmanager
def _add_index_to_errors(index: int) -> Iterator[None]:
    try:
        yield
    except CounterpointError as error:
        error.add_note(f"Raised for the input at index {index}.")
        raise
