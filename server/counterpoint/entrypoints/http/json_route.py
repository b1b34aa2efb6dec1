"""A route class that reads the request body under limits on its size and its upload time."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from counterpoint.entrypoints.http.context import get_serving_context
from counterpoint.entrypoints.http.json_body import check_body_size, parse_json_body
from counterpoint.errors import RequestError
from counterpoint.frontend.threads import run_by_input_size

UPLOAD_TIMEOUT_SECONDS = 60


class JsonRoute(APIRoute):
    """A route that replaces FastAPI's body reader, which has no size limit or timeout."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def read_and_handle_request(request: Request) -> Response:
            context = await get_serving_context(request)
            with context.track_incoming_request():
                raw_body = await _read_body(request)
                body = await run_by_input_size(len(raw_body), partial(parse_json_body, raw_body))
                return await handle_request(_ParsedRequest(request, raw_body, body))

        return read_and_handle_request if self.body_field else handle_request


class _ParsedRequest(Request):
    def __init__(self, request: Request, raw_body: bytes, parsed_body: dict[str, Any]) -> None:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        super().__init__(request.scope, request.receive)
        self._raw_body = raw_body
        self._parsed_body = parsed_body

    async def body(self) -> bytes:
        return self._raw_body

    async def json(self) -> dict[str, Any]:
        return self._parsed_body


async def _read_body(request: Request) -> bytes:
    # Content-Type is not checked in general, because `curl -d` labels JSON as form data. Browsers,
    # which send Origin, must declare JSON: any web page may post form data to a local server
    # without a CORS preflight.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise RequestError("From a browser, send the header Content-Type: application/json.")

    check_body_size(int(request.headers.get("content-length", 0)))
    raw_body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                raw_body += chunk
                check_body_size(len(raw_body))
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s."
        raise HTTPException(408, message) from None
    return bytes(raw_body)
