"""Server-sent events over ASGI."""

import json

from starlette.types import Send

PING_EVENT = ": ping\n\n"

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # disables nginx's response buffering
]

# Non-ASCII characters are escaped, since some clients treat U+2028 as a line terminator.
encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def format_event(data: str) -> str:
    return f"data: {data}\n\n"


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def send_headers(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def send_events(self, events: str, *, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": events.encode(), "more_body": not is_last}
        await self._send(message)
