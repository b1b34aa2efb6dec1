"""The engine process. Its argument is the file descriptor of its socket to the server.

It receives a function that loads an `EngineCore`, and then commands. It sends `EngineCoreInfo` or
a startup error, and then `EngineCoreOutputs`. It may send a log record at any time.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from counterpoint.engine.gc_utils import freeze_gc_heap
from counterpoint.engine.transport import encode_message, read_message
from counterpoint.errors import CounterpointError

if TYPE_CHECKING:  # `core` imports torch, which would delay installing the signal handlers
    from counterpoint.engine.core import EngineCore

_PR_SET_PDEATHSIG = 1
_BUFFER_BYTES = 256 << 10


class _ForwardingHandler(logging.Handler):
    """Sends records to the server, which filters and formats them."""

    def __init__(self, send_message: Callable[[object], None]) -> None:
        super().__init__()
        self._send_message = send_message

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # sets `message` and `exc_text`
            # `args` and `exc_info` may not be picklable.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            self._send_message(logging.makeLogRecord(fields))
        except Exception:
            self.handleError(record)


def main(socket_descriptor: int) -> None:
    _tie_lifetime_to_server()
    connection = socket.socket(fileno=socket_descriptor)
    connection.set_inheritable(False)
    send_lock = threading.Lock()

    def send_message(message: object) -> None:
        data = encode_message(message)
        try:
            with send_lock:
                connection.sendall(data)
        except ConnectionError:  # the server has exited
            os._exit(1)

    _forward_logs(send_message)
    try:
        core = read_message(connection.recv)()
    except CounterpointError as error:
        send_message(error)
        return
    freeze_gc_heap()
    send_message(core.info)
    threading.Thread(target=_receive_commands, args=[connection, core], name="commands").start()
    core.run_loop(send_message)
    os._exit(1)  # a normal exit can hang on a lost device or in a grammar's compilation


def _tie_lifetime_to_server() -> None:
    # A service manager signals every process of a service. Ignore the signals, because the server
    # needs the engine to finish the accepted requests.
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, lambda *_: None)
    if sys.platform == "linux":  # unlike the socket's EOF, this works while a step holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Numba and tqdm create multiprocessing locks. Under the other start methods those are named
    # semaphores, which SIGKILL would leak.
    multiprocessing.set_start_method("fork")


def _forward_logs(send_message: Callable[[object], None]) -> None:
    logging.basicConfig(handlers=[_ForwardingHandler(send_message)], force=True)
    logging.captureWarnings(True)
    logging.getLogger("counterpoint").setLevel(logging.DEBUG)
    from transformers.utils import logging as transformers_logging  # its import may log

    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()


def _receive_commands(connection: socket.socket, core: "EngineCore") -> None:
    try:
        # Buffered, because each system call releases the GIL and then competes with the step loop.
        with suppress(EOFError, ConnectionError), connection.makefile("rb", _BUFFER_BYTES) as file:
            while True:
                core.enqueue_command(read_message(file.read))
    except Exception:
        logging.getLogger("counterpoint.engine").exception("The engine could not read a command.")
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
