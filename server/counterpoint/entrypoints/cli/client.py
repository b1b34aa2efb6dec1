"""Sends the requests of `generate` and `compare` to a server, or to models in this process."""

import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from counterpoint.config import ModelSettings
from counterpoint.entrypoints.cli.http_client import HttpClient
from counterpoint.entrypoints.cli.request_options import ServerOptions

# Takes the path and body of an OpenAI request, and yields the chunks of the response. It raises
# `CounterpointError` if the request fails.
type Client = Callable[[str, dict[str, Any]], AsyncGenerator[dict[str, Any]]]


@contextmanager
def open_client(target: ServerOptions | ModelSettings) -> Iterator[Client]:
    """Enter this outside an event loop, so that Ctrl-C can interrupt model loading."""
    if isinstance(target, ServerOptions):
        yield HttpClient(target.url, target.api_key).stream_response
        return

    # These slow imports are deferred, because --help and --url do not need them.
    from counterpoint.entrypoints.http.openai.in_process import stream_response
    from counterpoint.frontend.async_llm import AsyncLLM

    if sys.stderr.isatty():
        print(f"Loading {target.expert}; --url would use a running server.", file=sys.stderr)
    with AsyncLLM.from_settings(target, redirect_logs=True) as llm:
        yield partial(stream_response, llm)
