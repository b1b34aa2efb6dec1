"""Concurrent clients that send normal, slowly read, aborted and invalid requests."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress

import httpx

from tests.api.harness import (
    TIMEOUT_SECONDS,
    assert_error_response,
    parse_sse_events,
    parse_strict_json,
)
from tests.soak.request_generator import INVALID_REQUESTS


def normalize_response(response):
    """Return the choices and token counts in one format for streamed and complete responses."""
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["content-type"]
    chunks = parse_sse_events(response) if is_stream else [parse_strict_json(response.text)]
    choices = defaultdict(dict)
    for chunk in chunks:
        assert "error" not in chunk, chunk
        for choice in chunk["choices"]:
            message = choice.pop("delta", None) or choice.pop("message", {})
            tool_calls = [call["function"] for call in message.pop("tool_calls", ())]
            logprobs = choice.pop("logprobs") or {}
            logprob_fields = {f"logprobs.{name}": value for name, value in logprobs.items()}
            merged_choice = choices[choice.pop("index")]
            fields = choice | message | logprob_fields | {"tool_calls": tool_calls}
            for name, value in fields.items():
                if value:
                    merged_choice[name] = (
                        merged_choice[name] + value if name in merged_choice else value
                    )
    usage = chunks[-1]["usage"]
    return dict(choices), usage["prompt_tokens"], usage["completion_tokens"]


class ClientPool:
    """Concurrent HTTP clients that send random requests and check the responses.

    `cases` pairs each request with its normalized response from an idle server.
    """

    def __init__(self, url, cases, rng):
        self.outcome_counts = Counter()
        self._url = url
        self._cases = cases
        self._rng = rng
        self._num_remaining_requests = 0

    async def send_requests(self, num_requests, concurrency):
        self._num_remaining_requests = num_requests
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(self._run_client())

    async def _run_client(self):
        action_weights = {
            self._send_valid: 70,
            self._read_slowly: 5,
            self._disconnect: 13,
            self._truncate_body: 2,
            self._send_invalid: 10,
        }
        # `verify=False` skips loading CA certificates, which is slow and unused over plain HTTP.
        options = {"timeout": None, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=self._url, **options) as http:
            while self._num_remaining_requests > 0:
                self._num_remaining_requests -= 1
                [action] = self._rng.choices([*action_weights], [*action_weights.values()])
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await action(http)

    def _choose_case(self, stream):
        (path, body), expected = self._rng.choice(self._cases)
        stream_fields = {"stream": stream, "stream_options": {"include_usage": True}}
        return path, body | stream_fields, expected

    async def _retry_while_overloaded(self, send_request):
        """Return the first response that is not a 429. Retries do not count in `num_requests`."""
        while (response := await send_request()).status_code == 429:
            assert assert_error_response(response, 429)["code"] == "queue_full"
            assert response.headers["retry-after"]
            self.outcome_counts["429"] += 1
            await asyncio.sleep(self._rng.random())
        return response

    async def _send_valid(self, http):
        path, body, expected = self._choose_case(stream=self._rng.random() < 0.5)
        response = await self._retry_while_overloaded(lambda: http.post(path, json=body))
        assert normalize_response(response) == expected, body
        self.outcome_counts["completed"] += 1

    async def _read_slowly(self, http):
        path, body, expected = self._choose_case(stream=True)

        async def send_request():
            async with http.stream("POST", path, json=body) as response:
                content = b""
                async for chunk in response.aiter_raw(2048):
                    content += chunk
                    await asyncio.sleep(0.01)
            return httpx.Response(response.status_code, headers=response.headers, content=content)

        response = await self._retry_while_overloaded(send_request)
        assert normalize_response(response) == expected, body
        self.outcome_counts["read slowly"] += 1

    async def _disconnect(self, http, num_missing_bytes=0):
        """Close the connection during the upload, queueing, prefill or decoding."""
        path, body, _ = self._choose_case(stream=self._rng.random() < 0.5)
        content = json.dumps(body).encode()
        content_length = len(content) + num_missing_bytes
        headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}"
        reader, writer = await asyncio.open_connection(self._url.host, self._url.port)
        writer.write(f"{headers}\r\n\r\n".encode() + content)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rng.choice([0, 0.003, 0.02, 0.1])):
                status_line = await reader.readline()
                assert status_line.split()[1] in (b"200", b"429"), body
                await reader.readuntil(b"data:")
        writer.transport.abort()
        self.outcome_counts["disconnected"] += 1

    async def _truncate_body(self, http):
        await self._disconnect(http, num_missing_bytes=10)

    async def _send_invalid(self, http):
        path, content, expected_status = self._rng.choice(INVALID_REQUESTS)
        response = await self._retry_while_overloaded(lambda: http.post(path, content=content))
        assert_error_response(response, expected_status)
        self.outcome_counts["invalid"] += 1
