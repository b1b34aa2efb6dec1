"""Serving under a proxy's path prefix."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Sets ASGI's `root_path` to `prefix`.

    It accepts paths with or without `prefix`, so a proxy may strip it, and probes may omit it.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # In ASGI, `path` includes `root_path`.
            is_stripped = not f"{scope['path']}/".startswith(f"{self._prefix}/")
            path = self._prefix + scope["path"] if is_stripped else scope["path"]
            scope = {**scope, "root_path": self._prefix, "path": path}
        await self._app(scope, receive, send)
