"""Buffers a request's engine outputs, and decides when its consumer is woken."""

import asyncio
import time
from collections.abc import Sequence

from counterpoint.engine.protocol import EngineCoreOutput
from counterpoint.errors import CounterpointError

_FLUSH_DELAY_PER_REQUEST = 1e-4  # seconds; two or three times the time to send an SSE chunk


class RequestOutputCollector:
    """The outputs of one request's sequences. The consumer receives all buffered ones at once."""

    def __init__(self, request_ids: Sequence[int], is_accepted: bool) -> None:
        self.request_ids = request_ids
        self.arrival_time = time.monotonic()
        self.is_scheduled = False  # whether any of its sequences has left the queue
        self.error: CounterpointError | None = None
        self._is_accepted = is_accepted  # False while the engine core compiles the grammar
        self._is_idle = False  # no output has arrived since the last heartbeat
        self._outputs: list[EngineCoreOutput] = []
        self._ready_event = asyncio.Event()

    def put_output(self, output: EngineCoreOutput) -> None:
        self._outputs.append(output)
        self._is_idle = False

    def notify_consumer(self) -> None:
        if self._outputs:
            self._ready_event.set()

    def set_error(self, error: CounterpointError) -> None:
        self.error = error
        self._ready_event.set()

    def mark_accepted(self) -> None:
        self._is_accepted = True
        self._ready_event.set()

    def send_heartbeat(self) -> None:
        """Wake the consumer with no outputs, if none has arrived since the previous call."""
        if self._is_idle:
            self._ready_event.set()
        self._is_idle = True

    async def wait_until_accepted(self) -> None:
        """Wait until the request's grammar, if it has one, has compiled.

        Raises `RequestError` if the grammar cannot be enforced.
        """
        while not (self._is_accepted or self._outputs):
            await self._ready_event.wait()
            if self.error:
                raise self.error
            if not self._outputs:
                self._ready_event.clear()

    async def get_outputs(self) -> list[EngineCoreOutput]:
        await self._ready_event.wait()
        if self.error:
            raise self.error
        self._ready_event.clear()
        outputs, self._outputs = self._outputs, []
        return outputs


class OutputCoalescer:
    """Wakes consumers in batches. The delay after a batch is proportional to its size.

    When an engine step is shorter than the delay, an SSE chunk carries several tokens. That frees
    the event loop for new requests, and frees the GIL for an engine that runs in a thread.
    """

    def __init__(self) -> None:
        self._pending_collectors: dict[RequestOutputCollector, None] = {}  # an ordered set
        self._next_flush_time = 0.0

    def put_output(
        self, collector: RequestOutputCollector, output: EngineCoreOutput, *, is_first: bool
    ) -> None:
        """A sequence's first and last outputs wake the consumer without a delay."""
        collector.put_output(output)
        if is_first or output.finish_reason:
            collector.notify_consumer()
            return
        if not self._pending_collectors:
            delay = self._next_flush_time - time.monotonic()
            asyncio.get_running_loop().call_later(delay, self._flush_outputs)
        self._pending_collectors[collector] = None

    def _flush_outputs(self) -> None:
        for collector in self._pending_collectors:
            collector.notify_consumer()
        delay = len(self._pending_collectors) * _FLUSH_DELAY_PER_REQUEST
        self._next_flush_time = time.monotonic() + delay
        self._pending_collectors.clear()
