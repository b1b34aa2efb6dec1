"""The state that the routes share: the `AsyncLLM`, and whether new requests are accepted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from counterpoint.entrypoints.http.exception_handlers import RETRY_HEADERS
from counterpoint.errors import QueueFullError
from counterpoint.frontend.async_llm import AsyncLLM


class ServingContext:
    def __init__(self, llm: AsyncLLM) -> None:
        self.llm = llm
        self.is_draining = False
        self._num_incoming_requests = 0

    @property
    def num_active_requests(self) -> int:
        """The number of requests that have been accepted and not yet answered in full."""
        return self._num_incoming_requests + self.llm.num_active_requests

    def check_not_draining(self) -> None:
        if self.is_draining:
            headers = RETRY_HEADERS | {"Connection": "close"}
            raise HTTPException(503, "The server is shutting down. Try again shortly.", headers)

    @contextmanager
    def track_incoming_request(self) -> Iterator[None]:
        """Count a request as incoming while its body is read and tokenized.

        At most `llm.capacity` requests may be incoming, which bounds the memory that they use.
        """
        self.check_not_draining()
        if self._num_incoming_requests >= self.llm.capacity:
            raise QueueFullError("The server is reading too many requests. Try again shortly.")
        self._num_incoming_requests += 1
        try:
            yield
        finally:
            self._num_incoming_requests -= 1


async def get_serving_context(request: Request) -> ServingContext:
    """Declared `async`, because FastAPI runs a synchronous dependency in its thread pool."""
    context: ServingContext = request.app.state.serving_context
    return context


ServingContextDep = Annotated[ServingContext, Depends(get_serving_context)]
