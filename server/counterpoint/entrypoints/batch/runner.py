"""Sends a batch's requests to the engine, and writes each result as it completes."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from counterpoint.concurrency import run_concurrently
from counterpoint.entrypoints.batch.input_file import BatchInput, BatchRequest
from counterpoint.entrypoints.batch.output_file import BatchOutput
from counterpoint.entrypoints.http.openai.errors import get_status_and_body
from counterpoint.entrypoints.http.openai.in_process import create_response
from counterpoint.errors import CounterpointError, EngineError
from counterpoint.frontend.async_llm import AsyncLLM

logger = logging.getLogger(__name__)


class BatchRunner:
    def __init__(self, llm: AsyncLLM, batch_input: BatchInput, output: BatchOutput) -> None:
        self._llm = llm
        self._input = batch_input
        self._output = output
        self.num_output_tokens = 0

    async def run_remaining_requests(self) -> None:
        """Run the requests that have no result in the output.

        Up to `llm.capacity` requests run concurrently. That bounds memory, and keeps the engine's
        queue non-empty, so that a sequence that finishes is replaced in the next step.
        """
        requests = (
            request
            for request in self._input.read_requests()
            if not self._output.has_result(request.index)
        )
        total, initial = self._input.num_requests, self._output.num_results
        with tqdm(total=total, initial=initial, unit="request", disable=None) as progress_bar:
            async with self._llm:
                await run_concurrently(
                    self._consume_requests(requests, progress_bar)
                    for _ in range(self._llm.capacity)
                )

    async def _consume_requests(self, requests: Iterator[BatchRequest], progress_bar: Any) -> None:
        for request in requests:
            response, error = await self._run_request(request)
            if error:
                error = error | {"line": request.line_number}
            self._output.append_result(request.index, request.custom_id, response, error)
            progress_bar.update()
            # An invalid request never yields to the event loop, so many in a row would block it.
            await asyncio.sleep(0)

    async def _run_request(
        self, request: BatchRequest
    ) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Return the `response` and `error` fields of the request's result."""
        if request.error:
            _, error_body = get_status_and_body(request.error)
            return None, dict(error_body["error"])
        try:
            body = await create_response(self._llm, request.url, request.body)
        except CounterpointError as error:
            status_code, error_body = get_status_and_body(error)
        except Exception as error:  # propagating it would stop each resumed run at this line
            logger.exception("The request on line %d failed.", request.line_number)
            message = f"Internal error ({type(error).__name__}); see the log."
            status_code, error_body = get_status_and_body(EngineError(message))
        else:
            self.num_output_tokens += body["usage"]["completion_tokens"]
            return {"status_code": 200, "body": body}, None
        if status_code >= 500:
            # If the engine has stopped, raise and write no result, so that a resumed run retries.
            self._llm.check_health()
        return {"status_code": status_code, "body": error_body}, dict(error_body["error"])
