"""The HTTP client. A stream's chunks are only stored while it is timed, and parsed afterwards."""

import json
from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

Json = dict[str, Any]
KEEP_ALIVE_COMMENT = b": ping\n\n"


@dataclass
class StreamedRequest:
    """One streamed completion. Times are `perf_counter` values."""

    body: Json
    start_time: float = 0.0
    chunk_times: list[float] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        self.encoded_body = json.dumps(self.body | options).encode()

    def count_tokens(self) -> int:
        """Return `usage.completion_tokens`, or raise if the stream ended with an error."""
        last_event = json.loads(self._split_events()[-1])
        if not last_event.get("usage"):
            raise RuntimeError(f"The stream ended without usage: {last_event}")
        return int(last_event["usage"]["completion_tokens"])

    def get_text(self) -> str:
        events = map(json.loads, self._split_events())
        return "".join(choice["text"] for event in events for choice in event["choices"])

    def _split_events(self) -> list[bytes]:
        lines = b"".join(self.chunks).splitlines()
        return [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]


@dataclass(frozen=True)
class Client:
    """An HTTP client for the completion and metrics routes of one server."""

    session: aiohttp.ClientSession

    async def fetch_completion(self, body: Json) -> Json:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self.session.post(path, json=body) as response:
            await _check_status(response)
            return dict(await response.json())

    async def receive_stream(self, stream: StreamedRequest) -> None:
        stream.start_time = perf_counter()
        async with self.session.post("/v1/completions", data=stream.encoded_body) as response:
            await _check_status(response)
            while chunk := await response.content.readany():
                if chunk != KEEP_ALIVE_COMMENT:
                    stream.chunk_times.append(perf_counter())
                    stream.chunks.append(chunk)

    async def fetch_metrics(self) -> Counter[str]:
        """Return each metric's value, summed over its labels."""
        async with self.session.get("/metrics") as response:
            await _check_status(response)
            text = await response.text()
        values: Counter[str] = Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                values[sample.name.removeprefix("counterpoint_")] += int(sample.value)
        return values


def compute_acceptance_stats(before: Counter[str], after: Counter[str]) -> dict[str, float]:
    """Return the speculation statistics between two results of `fetch_metrics`."""
    increase = after - before
    draft_count = increase["spec_decode_num_draft_tokens_total"]
    accepted_count = increase["spec_decode_num_accepted_tokens_total"]
    if not draft_count:
        return {"draft_tokens": 0}
    return {
        "draft_tokens": draft_count,
        "accepted_per_draft": accepted_count / draft_count,
        "accepted_per_output": accepted_count / max(1, increase["generation_tokens_total"]),
    }


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise RuntimeError(f"HTTP {response.status}: {(await response.text())[:300]}")
