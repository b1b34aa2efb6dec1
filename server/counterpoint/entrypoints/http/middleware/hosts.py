"""`Host` header validation, which protects a server without API keys from DNS rebinding."""

import re
from collections.abc import Iterable
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from counterpoint.entrypoints.http.exception_handlers import create_error_response

_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(?::\d*)?")


class HostValidationMiddleware:
    """Accepts only a `Host` that is an IP address, a loopback name or one of `allowed_hosts`.

    DNS rebinding needs a hostname that the attacker controls, so these are safe. Starlette's
    `TrustedHostMiddleware` is not used, because it has no pattern that matches all IP addresses.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str]) -> None:
        self._app = app
        self._allowed_hostnames = frozenset(map(_parse_hostname, allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Health checks over HTTP/1.0 omit the header. Browsers always send it.
        hostname = _parse_hostname(Headers(scope=scope).get("host", "localhost"))
        if self._is_allowed(hostname):
            return await self._app(scope, receive, send)
        message = (
            f"The Host header {hostname!r} is not allowed on a server without API keys; start the "
            "server with --allowed-host for that name, or with --api-key."
        )
        response = create_error_response(403, message, code="host_not_allowed")
        return await response(scope, receive, send)

    def _is_allowed(self, hostname: str) -> bool:
        is_loopback_name = hostname == "localhost" or hostname.endswith(".localhost")
        if is_loopback_name or not self._allowed_hostnames.isdisjoint({hostname, "*"}):
            return True
        try:
            ip_address(hostname)
        except ValueError:
            return False
        return True


def _parse_hostname(host: str) -> str:
    """Return `host` in lowercase, without its port, IPv6 brackets or trailing dot."""
    match = _HOST_AND_PORT.fullmatch(host)
    hostname = match[1] if match else host
    return hostname.strip("[]").removesuffix(".").lower()
