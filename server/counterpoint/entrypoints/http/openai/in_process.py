"""Processes OpenAI request bodies without a server, under the same validation and limits.

These functions wait while the queue is full. `get_status_and_body` maps the `CounterpointError`
that they raise to a status code and a body.
"""

import json
from collections.abc import AsyncGenerator
from typing import Any

from counterpoint.entrypoints.http.json_body import check_body_size, parse_json_body
from counterpoint.entrypoints.http.openai.chat import CHAT_PATH, ChatRequest
from counterpoint.entrypoints.http.openai.completions import COMPLETIONS_PATH, CompletionRequest
from counterpoint.entrypoints.http.openai.protocol import GenerationRequest
from counterpoint.entrypoints.http.openai.response import ResponseBuilder
from counterpoint.errors import RequestError
from counterpoint.frontend.async_llm import AsyncLLM
from counterpoint.params.validation import TOO_DEEP_MESSAGE, validate_fields

_REQUEST_TYPES: dict[str, type[GenerationRequest]] = {
    COMPLETIONS_PATH: CompletionRequest,
    CHAT_PATH: ChatRequest,
}


async def create_response(llm: AsyncLLM, path: str, body: dict[str, Any]) -> dict[str, Any]:
    """Return the whole response, whatever the value of `body["stream"]`."""
    builder = await _create_builder(llm, path, body, is_streamed=False)
    await llm.run_to_completion(builder.choices)
    choices = [choice async for choice in builder.serialize_finished_choices()]
    return builder.create_final_object(choices)


async def stream_response(
    llm: AsyncLLM, path: str, body: dict[str, Any]
) -> AsyncGenerator[dict[str, Any]]:
    """Yield the response's chunks, whatever the value of `body["stream"]`."""
    builder = await _create_builder(llm, path, body, is_streamed=True)
    await llm.wait_for_capacity(builder.choices)
    with llm.submit(builder.choices) as stream:
        while not stream.is_finished:
            for choice in builder.serialize_deltas(await stream.wait_for_updates()):
                yield builder.create_chunk([choice])
    if builder.request.stream_options.include_usage:
        yield builder.create_final_object([])


async def _create_builder(
    llm: AsyncLLM, path: str, body: dict[str, Any], *, is_streamed: bool
) -> ResponseBuilder:
    if path not in _REQUEST_TYPES:
        message = f"url should be {' or '.join(_REQUEST_TYPES)}, and is {path!r}."
        raise RequestError(message, "url", "unknown_url")
    raw_body = _encode_body(body)
    check_body_size(len(raw_body))
    request = validate_fields(_REQUEST_TYPES[path], parse_json_body(raw_body))
    request.stream = is_streamed
    return await ResponseBuilder.from_request(llm, request, len(raw_body))


def _encode_body(body: dict[str, Any]) -> bytes:
    """Return the shortest bytes that an HTTP client could send for `body`."""
    try:
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise RequestError(TOO_DEEP_MESSAGE) from None
    # Keep unpaired surrogates, so that `parse_json_body` rejects them and names the field.
    return text.encode(errors="surrogatepass")
