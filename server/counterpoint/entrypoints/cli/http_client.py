"""The client that `generate` and `compare` use with --url."""

import json
import os
from collections.abc import AsyncGenerator
from typing import Any

import httpx

from counterpoint.entrypoints.cli.terminal import replace_control_characters
from counterpoint.errors import RequestError, StartupError
from counterpoint.flags import split_items

# While a request is queued, the server's SSE keep-alive comments reset the read timeout.
_TIMEOUT = httpx.Timeout(120, connect=10)


class HttpClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        self._base_url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        api_key = _select_api_key(api_key or os.getenv("COUNTERPOINT_API_KEY") or "")
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def stream_response(
        self, path: str, body: dict[str, Any]
    ) -> AsyncGenerator[dict[str, Any]]:
        url = self._base_url + path
        # httpx's `json=` raises on NaN. `json.dumps` encodes it, so that the server can reject it
        # with an error that names the field.
        content = json.dumps(body)
        try:
            async with (
                httpx.AsyncClient(headers=self._headers, timeout=_TIMEOUT) as http,
                http.stream("POST", url, content=content) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise RequestError(replace_control_characters(_get_error_message(response)))
                async for line in response.aiter_lines():
                    if line == "data: [DONE]":
                        return
                    if line.startswith("data: "):
                        yield _parse_chunk(line.removeprefix("data: "))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reason = str(error).rstrip(".") or type(error).__name__
            raise RequestError(
                f"The connection to {self._base_url} failed ({reason}); check --url and the server."
            ) from error
        raise RequestError(
            f"The response from {self._base_url} ended before [DONE]; check --url and the server."
        )


def _select_api_key(api_keys: str) -> str:
    """Return the first of `api_keys`: COUNTERPOINT_API_KEY may list several, for `serve`."""
    try:
        api_key = str(next(iter(split_items(api_keys)), ""))
    except ValueError:
        raise StartupError("The API key starts with [ but is not a valid JSON list.") from None
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("The API key should contain only printable ASCII characters.")
    return api_key


def _parse_chunk(data: str) -> dict[str, Any]:
    chunk: dict[str, Any] = json.loads(data)
    if "error" in chunk:
        raise RequestError(replace_control_characters(chunk["error"]["message"]))
    return chunk


def _get_error_message(response: httpx.Response) -> str:
    if response.status_code == 401:
        return "The server requires a valid API key: pass --api-key, or set COUNTERPOINT_API_KEY."
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url} returned status {response.status_code}; check --url."
