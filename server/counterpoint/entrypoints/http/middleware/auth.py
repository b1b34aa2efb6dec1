"""API keys, which control access and partition the prefix cache."""

import hashlib
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from counterpoint.entrypoints.http.exception_handlers import create_error_response

_PUBLIC_PATHS = frozenset({"/", "/health", "/ready", "/metrics"})
_TENANT_SALT_KEY = "counterpoint.tenant_salt"


class AuthenticationMiddleware:
    """Rejects a request without a key before its body is read. New routes need a key by default."""

    def __init__(self, app: ASGIApp, api_keys: Iterable[str]) -> None:
        self._app = app
        # Comparing hashes, unlike comparing keys, leaks nothing through its timing.
        self._key_hashes = frozenset(map(_hash_key, api_keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_public_path(scope):
            return await self._app(scope, receive, send)
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        key_hash = _hash_key(key.strip())
        if scheme.lower() != "bearer" or key_hash not in self._key_hashes:
            reason = "The API key is not valid" if key else "This server needs an API key"
            message = f"{reason}; send one in the header Authorization: Bearer KEY."
            headers = {"WWW-Authenticate": "Bearer"}
            response = create_error_response(401, message, "invalid_api_key", headers)
            return await response(scope, receive, send)
        scope[_TENANT_SALT_KEY] = key_hash
        return await self._app(scope, receive, send)


def get_tenant_salt(scope: Scope) -> str:
    """Return the hash of the request's API key, or an empty string on a server without keys."""
    return str(scope.get(_TENANT_SALT_KEY, ""))


def _is_public_path(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
    return path in _PUBLIC_PATHS or path.startswith("/playground/")


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
