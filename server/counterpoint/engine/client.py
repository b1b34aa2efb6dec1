"""The messages between the server and the engine core, and the client that carries them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from counterpoint.engine.protocol import (
    EngineCoreRequest,
    EngineLimits,
    SchedulerStats,
    StepOutputs,
)
from counterpoint.errors import RequestError


class AddRequests(NamedTuple):
    """The sequences of one API request. All of them are added between the same two steps."""

    requests: Sequence[EngineCoreRequest]


class AbortRequest(NamedTuple):
    request_id: int


type Command = AddRequests | AbortRequest


class GrammarResult(NamedTuple):
    """The outcome of compiling a grammar. With an `error`, the requests were not added."""

    request_ids: Sequence[int]
    error: RequestError | None


class EngineCoreInfo(NamedTuple):
    """The state of an engine that has just been loaded."""

    limits: EngineLimits
    max_num_seqs: int
    scheduler_stats: SchedulerStats


class EngineCoreOutputs(NamedTuple):
    """Sent after every step, and after commands that are not followed by a step."""

    step_outputs: StepOutputs
    step_start_time: float | None  # from `time.monotonic`; None if no step ran
    grammar_results: Sequence[GrammarResult]
    scheduler_stats: SchedulerStats
    command_count: int  # commands processed since startup
    has_work: bool  # whether the engine will run another step


class EngineCoreClient(Protocol):
    """A connection to an engine core. Use it from one event loop, which also runs the callbacks."""

    info: EngineCoreInfo

    async def start(
        self, on_outputs: Callable[[EngineCoreOutputs], None], on_exit: Callable[[], None]
    ) -> None:
        """Begin to receive outputs. `on_exit` is called if the engine core terminates."""

    def send_command(self, command: Command) -> None:
        """Send `command` to the engine core without blocking."""

    def stop(self) -> None:
        """Terminate the engine core, dropping its unfinished requests."""
