"""An ASGI response that submits a request, and sends its result as JSON or as a stream."""

import asyncio

from fastapi import Response
from starlette.types import Receive, Scope, Send

from counterpoint.entrypoints.http.openai.errors import get_status_and_body
from counterpoint.entrypoints.http.openai.response import ResponseBuilder
from counterpoint.entrypoints.http.sse import PING_EVENT, EventStream, encode_json, format_event
from counterpoint.errors import CounterpointError
from counterpoint.frontend.async_llm import AsyncLLM
from counterpoint.frontend.request_stream import RequestStream


class GenerationResponse(Response):
    """A response that runs its request in `__call__`, and aborts it if sending ends early."""

    def __init__(self, llm: AsyncLLM, builder: ResponseBuilder) -> None:
        super().__init__()
        self._llm = llm
        self._builder = builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._llm.submit(self._builder.choices) as stream:
            send_task = asyncio.create_task(
                self._send_chunks(stream, send)
                if self._builder.request.stream
                else self._send_full_response(stream, scope, receive, send)
            )
            tasks = send_task, asyncio.create_task(_wait_for_disconnect(receive))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        if send_task.done():
            send_task.result()

    async def _send_full_response(
        self, stream: RequestStream, scope: Scope, receive: Receive, send: Send
    ) -> None:
        await stream.wait_until_finished()
        builder = self._builder
        choices = [encode_json(choice) async for choice in builder.serialize_finished_choices()]
        prefix, suffix = _split_at_choices(encode_json(builder.create_final_object([])))
        text = prefix + ",".join(choices) + suffix
        await Response(text, media_type="application/json")(scope, receive, send)

    async def _send_chunks(self, stream: RequestStream, send: Send) -> None:
        builder = self._builder
        # Chunks differ only in their choice, so the rest is encoded once.
        prefix, suffix = _split_at_choices(format_event(encode_json(builder.create_chunk([]))))
        await stream.wait_until_accepted()
        event_stream = EventStream(send)
        await event_stream.send_headers()
        try:
            while not stream.is_finished:
                updated_choices = await stream.wait_for_updates()
                events = "" if updated_choices else PING_EVENT
                for choice in builder.serialize_deltas(updated_choices):
                    events += prefix + encode_json(choice) + suffix
                if events:
                    await event_stream.send_events(events)
        except CounterpointError as error:
            _, error_body = get_status_and_body(error)
            await event_stream.send_events(format_event(encode_json(error_body)))
        else:
            if builder.request.stream_options.include_usage:
                usage_chunk = builder.create_final_object([])
                await event_stream.send_events(format_event(encode_json(usage_chunk)))
        await event_stream.send_events(format_event("[DONE]"), is_last=True)


def _split_at_choices(text: str) -> tuple[str, str]:
    """Split an encoded object between the brackets of its empty `choices` list."""
    prefix, _, suffix = text.rpartition('"choices":[]')
    return prefix + '"choices":[', "]" + suffix


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
