"""Runs the engine core in a child process. `subprocess_main.py` is the child's side.

This module does not import torch, so that the child's imports can overlap the server's.
"""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from counterpoint.engine.client import Command, EngineCoreInfo, EngineCoreOutputs
from counterpoint.engine.transport import encode_message, read_message, read_message_async
from counterpoint.errors import StartupError

if TYPE_CHECKING:
    from counterpoint.engine.core import EngineCore

logger = logging.getLogger(__name__)

_MAIN_MODULE = "counterpoint.engine.subprocess_main"
_EXIT_TIMEOUT_SECONDS = 5.0


class SubprocessClient:
    """An `EngineCoreClient` for a child process. Call `wait_until_loaded` before using it."""

    info: EngineCoreInfo

    def __init__(self, load_core: Callable[[], "EngineCore"]) -> None:
        """Start the child, which calls `load_core`. `load_core` must be picklable."""
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(True)  # regardless of `socket.setdefaulttimeout`
        self._writer: asyncio.StreamWriter | None = None
        self._receive_task: asyncio.Task[None] | None = None
        with child_socket:
            self._process = _start_child_from_new_thread(child_socket)
        self._socket.sendall(encode_message(load_core))

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_loaded(self) -> None:
        """Block until the child has loaded the engine. Raise its error if it could not."""
        try:
            # A buffered read could consume bytes that the event loop must read later.
            while isinstance(message := read_message(self._socket.recv), logging.LogRecord):
                _handle_log_record(message)
        except (EOFError, ConnectionError):
            raise StartupError(f"{self._get_exit_message()} while loading the models.") from None
        if isinstance(message, Exception):
            raise message
        self.info = message

    async def start(
        self, on_outputs: Callable[[EngineCoreOutputs], None], on_exit: Callable[[], None]
    ) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._receive_task = asyncio.create_task(self._receive_outputs(reader, on_outputs, on_exit))

    def send_command(self, command: Command) -> None:
        # The write buffer needs no flow control, because `EngineHandle.capacity` bounds it.
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode_message(command))

    def stop(self) -> None:
        if self._receive_task:
            self._receive_task.cancel()
        self._process.kill()  # it has no state to save, and may be in a step that never returns
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        (self._writer or self._socket).close()

    async def _receive_outputs(
        self,
        reader: asyncio.StreamReader,
        on_outputs: Callable[[EngineCoreOutputs], None],
        on_exit: Callable[[], None],
    ) -> None:
        try:
            while True:
                message = await read_message_async(reader)
                if isinstance(message, logging.LogRecord):
                    _handle_log_record(message)
                else:
                    on_outputs(message)
        except (EOFError, ConnectionError):
            on_exit()
            logger.error("%s.", await asyncio.to_thread(self._get_exit_message))
        except Exception:
            on_exit()
            logger.exception("The server could not process the engine's outputs.")

    def _get_exit_message(self) -> str:
        try:
            status = self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The engine process closed its socket"
        if status < 0:
            return f"The engine process was killed by signal {-status}"
        return f"The engine process exited with status {status}"


def _start_child_from_new_thread(connection: socket.socket) -> subprocess.Popen[bytes]:
    """Start the child from a dedicated thread, which runs until the child exits.

    Linux sends the child its parent-death signal when the thread that started it exits. The calling
    thread may exit early, and an executor's threads exit with the main thread.
    """
    started: Future[subprocess.Popen[bytes]] = Future()

    def start_and_wait() -> None:
        try:
            started.set_result(_start_child(connection))
        except Exception as error:
            started.set_exception(error)
        else:
            started.result().wait()

    threading.Thread(target=start_and_wait, name="engine-parent", daemon=True).start()
    return started.result()


def _start_child(connection: socket.socket) -> subprocess.Popen[bytes]:
    # Unlike multiprocessing, this does not import the caller's `__main__` again.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _MAIN_MODULE, str(connection.fileno())],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        pass_fds=[connection.fileno()],
        start_new_session=True,  # the terminal's Ctrl-C reaches only the server, which drains
    )


def _handle_log_record(record: logging.LogRecord) -> None:
    """Apply the server's log levels, handlers and format to a record from the child."""
    source_logger = logging.getLogger(record.name)
    if source_logger.isEnabledFor(record.levelno):
        source_logger.handle(record)
