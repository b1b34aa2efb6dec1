"""Admission control, scheduler statistics and health checks for the engine core."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from counterpoint.engine.client import (
    AbortRequest,
    AddRequests,
    Command,
    EngineCoreClient,
    EngineCoreOutputs,
)
from counterpoint.engine.protocol import EngineCoreRequest
from counterpoint.errors import QueueFullError


class EngineHandle:
    """Wraps an `EngineCoreClient`, limits its queue and detects a hung step.

    Use it from one event loop. Other threads may only read `stats` and `is_healthy`.
    """

    def __init__(self, client: EngineCoreClient, max_queue: int) -> None:
        self.client: EngineCoreClient | None = client  # None after `stop`
        self.limits = client.info.limits
        self.capacity = client.info.max_num_seqs + max_queue
        self.stats = client.info.scheduler_stats
        self.step_timeout = math.inf
        # When the wait for the next outputs began; infinite while the engine is idle.
        self.awaiting_outputs_since = math.inf
        # Maps the id of each unfinished sequence to the first id of its `add_requests` call, which
        # identifies its API request.
        self._api_request_ids: dict[int, int] = {}
        self._command_count = 0
        self._is_running = False

    @property
    def is_healthy(self) -> bool:
        """Whether the engine core is running, and its outputs arrive within `step_timeout`."""
        return (
            self._is_running and time.monotonic() - self.awaiting_outputs_since <= self.step_timeout
        )

    async def start(
        self, on_outputs: Callable[[EngineCoreOutputs], None], on_exit: Callable[[], None]
    ) -> None:
        """Start receiving outputs. `on_exit` is called if the engine core exits before `stop`."""

        def handle_outputs(outputs: EngineCoreOutputs) -> None:
            self._record_outputs(outputs)
            on_outputs(outputs)

        def handle_exit() -> None:
            if self._is_running:
                self._is_running = False
                on_exit()

        if self.client:
            self._is_running = True
            await self.client.start(handle_outputs, handle_exit)

    def stop(self) -> None:
        """Terminate the engine core, and drop the client, which may reference the weights."""
        self._is_running = False
        if self.client:
            self.client.stop()
            self.client = None

    def has_capacity(self, num_sequences: int) -> bool:
        """Whether a group of `num_sequences`, which is one `add_requests` call, can be added.

        The largest group counts as one sequence against `capacity`, so that no single group can
        fill the queue. Fewer than `2 * capacity` sequences are active at any time.
        """
        if len(self._api_request_ids) + num_sequences <= self.capacity:
            return True
        group_sizes = [*Counter(self._api_request_ids.values()).values(), num_sequences]
        return sum(group_sizes) - max(group_sizes) + 1 <= self.capacity

    def add_requests(self, requests: Sequence[EngineCoreRequest]) -> None:
        """Queue all of `requests`, or none. They must have the same `grammar_spec`."""
        if not self.has_capacity(len(requests)):
            raise QueueFullError("The server's queue is full. Try again shortly.")
        self._send_command(AddRequests(requests))
        self._api_request_ids.update({request.id: requests[0].id for request in requests})

    def abort_request(self, request_id: int) -> None:
        """Abort `request_id` unless it has finished. An output in flight may still arrive."""
        if self._api_request_ids.pop(request_id, None) is not None:
            self._send_command(AbortRequest(request_id))

    def _send_command(self, command: Command) -> None:
        if self.client:
            self.client.send_command(command)
            self._command_count += 1
            self.awaiting_outputs_since = min(self.awaiting_outputs_since, time.monotonic())

    def _record_outputs(self, outputs: EngineCoreOutputs) -> None:
        self.stats = outputs.scheduler_stats
        is_busy = outputs.has_work or outputs.command_count < self._command_count
        self.awaiting_outputs_since = time.monotonic() if is_busy else math.inf
        for output in outputs.step_outputs.outputs:
            if output.finish_reason:
                self._api_request_ids.pop(output.request_id, None)
