"""The listening socket and the uvicorn servers."""

import asyncio
import errno
import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from counterpoint.entrypoints.http.context import ServingContext
from counterpoint.entrypoints.http.exception_handlers import create_error_response
from counterpoint.entrypoints.http.open_files import OpenFileMonitor
from counterpoint.errors import StartupError

logger = logging.getLogger(__name__)

# Exceeds the idle timeouts of clients and load balancers, so that they close an idle connection
# before the server does. Otherwise a request can race with the server's close, and be lost.
KEEP_ALIVE_SECONDS = 620
SEND_TIMEOUT_SECONDS = 120  # how long sent data may remain unacknowledged
FLUSH_TIMEOUT_SECONDS = 5  # after the drain, for the last bytes to reach slow clients


def create_listener(host: str, port: int) -> socket.socket:
    """Bind to `port`; 0 selects any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is taken; free it, or choose another with --port."
        else:
            reason = str(error.strerror).partition(" (while")[0]
            message = f"Cannot listen on {host}, port {port} ({reason}); check --host and --port."
        raise StartupError(message) from error
    # Connections inherit TCP_NODELAY. Without it, a chunk can wait 40 ms for a delayed ACK. uvloop
    # sets it too, but asyncio skips a socket whose `proto` is 0, as this one's is.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Connections inherit TCP_USER_TIMEOUT. Without it, a client that stops reading would keep its
    # connection and its buffered response allocated indefinitely.
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # only Linux has it
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_TIMEOUT_SECONDS * 1000
        )
    return listener


def get_url(listener: socket.socket) -> str:
    """Return the server's URL for a client on this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class DrainingServer(uvicorn.Server):
    """A server that keeps listening while it drains, so that probes and new clients get a 503."""

    def __init__(self, app: FastAPI, drain_timeout: float) -> None:
        super().__init__(_create_uvicorn_config(app, "on"))
        self._context: ServingContext = app.state.serving_context
        self._drain_timeout = drain_timeout
        self._open_file_monitor = OpenFileMonitor()

    async def on_tick(self, counter: int) -> bool:
        self._open_file_monitor.log_if_exhausted()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        context = self._context
        context.is_draining = True
        if num_requests := context.num_active_requests:
            logger.info("Finishing %d requests, for up to %g s.", num_requests, self._drain_timeout)
        deadline = time.monotonic() + self._drain_timeout
        while context.num_active_requests and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        context.llm.time_out_all_requests(
            "The server shut down before this request could finish. Send it again."
        )
        await super().shutdown(sockets)


def create_server(app: ASGIApp, lifespan: Literal["on", "off"] = "on") -> uvicorn.Server:
    return uvicorn.Server(_create_uvicorn_config(app, lifespan))


def _create_uvicorn_config(app: ASGIApp, lifespan: Literal["on", "off"]) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan=lifespan,
        # httptools drops the body of a request with `Upgrade: h2c`, which Java's HttpClient sends.
        http="h11",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=FLUSH_TIMEOUT_SECONDS,
    )


@contextmanager
def run_in_background(server: uvicorn.Server, listener: socket.socket) -> Iterator[None]:
    """Serve from another thread until the block exits. The socket stays open afterwards."""
    thread = threading.Thread(target=server.run, args=[[listener.dup()]], name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def create_placeholder_server() -> uvicorn.Server:
    """Create a server that answers every request with 503 while the models load."""
    response = create_error_response(
        503, "The models are still loading.", headers={"Retry-After": "5"}
    )
    return create_server(response, lifespan="off")
