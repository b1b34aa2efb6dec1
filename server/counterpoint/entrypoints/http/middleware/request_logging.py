"""Assigns each request an id, logs it and counts it in the metrics."""

import logging
import re
import time
import uuid
from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterpoint.entrypoints.http.exception_handlers import create_error_response
from counterpoint.frontend.metrics import Metrics

logger = logging.getLogger(__name__)

request_id: ContextVar[str] = ContextVar("request_id", default="")

_LOGGABLE_ID = re.compile(r"[ -~]{1,256}")
_PROBE_ROUTES = frozenset({"/health", "/ready", "/metrics"})  # not counted; logged at DEBUG
_CLIENT_CLOSED_STATUS = 499  # as nginx logs it


class RequestLoggingMiddleware:
    """Logs and counts each request, and sets the response's `X-Request-Id` header.

    The id is the client's `X-Request-Id`, or a random one if that is missing or invalid.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        is_loggable = _LOGGABLE_ID.fullmatch(client_request_id)
        context_token = request_id.set(client_request_id if is_loggable else uuid.uuid4().hex)
        start_time = time.monotonic()
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._count_request(scope, status)  # before the client can request /metrics
                # A copy, since responses may share one list of headers.
                headers = MutableHeaders(raw=list(message.get("headers", ())))
                headers["x-request-id"] = request_id.get()
                message = {**message, "headers": headers.raw}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            if status:
                raise  # the response has started, so the connection must be closed
            logger.exception("A request failed.")
            response = create_error_response(500, "The server failed; its log has the cause.")
            await response(scope, receive, send_with_id)
        finally:
            if not status:
                self._count_request(scope, _CLIENT_CLOSED_STATUS)
            _log_request(scope, status or _CLIENT_CLOSED_STATUS, time.monotonic() - start_time)
            request_id.reset(context_token)

    def _count_request(self, scope: Scope, status: int) -> None:
        if (route := _get_route_pattern(scope)) not in _PROBE_ROUTES:
            self._metrics.http_requests.labels(route, status).inc()


def _get_route_pattern(scope: Scope) -> str:
    """Return the route pattern. Raw paths would let a client create unlimited metric series."""
    return getattr(scope.get("route"), "path", "other")


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    level = logging.DEBUG if _get_route_pattern(scope) in _PROBE_ROUTES else logging.INFO
    # The query string is omitted, since it may contain a client's text.
    path, seconds = quote(scope["path"]), round(seconds, 4)
    fields = {"method": scope["method"], "path": path, "status": status, "seconds": seconds}
    logger.log(level, "%(method)s %(path)s %(status)d in %(seconds).2f s", fields)
