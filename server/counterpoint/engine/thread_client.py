"""Runs the engine core in a thread of the server's process."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context

from counterpoint.engine.client import Command, EngineCoreOutputs
from counterpoint.engine.core import EngineCore
from counterpoint.models.resources import pause_openmp_threads

_STOP_TIMEOUT_SECONDS = 10.0


class ThreadClient:
    """An in-process `EngineCoreClient`. Construct it on the thread that loaded the engine."""

    def __init__(self, core: EngineCore) -> None:
        self.info = core.info
        self._core = core
        self._context = copy_context()  # torch keeps its compiler's settings in context variables
        self._thread: threading.Thread | None = None
        pause_openmp_threads()

    async def start(
        self, on_outputs: Callable[[EngineCoreOutputs], None], on_exit: Callable[[], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def post_outputs(outputs: EngineCoreOutputs) -> None:
            loop.call_soon_threadsafe(on_outputs, outputs)

        def run_core() -> None:
            try:
                self._context.run(self._core.run_loop, post_outputs)
            finally:
                with suppress(RuntimeError):  # the event loop is closed if `stop` timed out
                    loop.call_soon_threadsafe(on_exit)

        self._thread = threading.Thread(target=run_core, name="engine", daemon=True)
        self._thread.start()

    def send_command(self, command: Command) -> None:
        self._core.enqueue_command(command)

    def stop(self) -> None:
        self._core.request_stop()
        if self._thread:
            self._thread.join(_STOP_TIMEOUT_SECONDS)
