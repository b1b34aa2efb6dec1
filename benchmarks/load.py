"""A load generator for any OpenAI-compatible server: `python -m benchmarks.load --help`.

The generator may share CPU cores with the server. During a timed round, each client therefore only
blocks on its socket and timestamps each line. Responses are parsed after the round.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from benchmarks.workloads import CHAT, NEW_TOKENS, STORY, BenchmarkError, read_prompts

TIMEOUT_SECONDS = 600.0

TimestampedLines = list[tuple[float, bytes]]  # (seconds since the request was sent, response line)


@dataclass(frozen=True)
class RoundMetrics:
    """The measurements of one round. Latencies are in seconds, and None without streaming."""

    num_output_tokens: int
    num_prompt_tokens: int  # excludes prefix-cache hits
    seconds: float
    time_to_first_token: float | None = None  # median over requests
    inter_token_latency: float | None = None  # median over requests of the per-request mean
    max_chunk_interval: float | None = None  # between consecutive chunks of one response

    @property
    def throughput(self) -> float:
        """Output tokens per second."""
        return self.num_output_tokens / self.seconds


@dataclass(frozen=True)
class RequestMetrics:
    num_output_tokens: int
    num_prompt_tokens: int
    chunk_times: Sequence[float]  # arrival times, starting at the first chunk that has text


@dataclass(frozen=True)
class LoadGenerator:
    url: str  # up to and including /v1
    chat: bool = False
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # added to every request
    api_key: str | None = None
    timeout: float = TIMEOUT_SECONDS  # for a whole round

    def run_round(self, prompts: Sequence[str], num_clients: int, max_tokens: int) -> RoundMetrics:
        """Send each prompt once, in a closed loop with `num_clients` requests in flight."""
        start_time = perf_counter()
        deadline = start_time + self.timeout
        send_request = partial(self._send_request, max_tokens=max_tokens, deadline=deadline)
        with ThreadPoolExecutor(num_clients) as pool:
            responses = list(pool.map(send_request, prompts))
        seconds = perf_counter() - start_time
        return aggregate_metrics([parse_response(lines) for lines in responses], seconds)

    def _build_body(self, prompt: str, max_tokens: int) -> str:
        messages = [{"role": "user", "content": prompt}]
        return json.dumps(
            {
                **({"messages": messages} if self.chat else {"prompt": prompt}),
                "max_tokens": max_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **self.extra_body,
            }
        )

    def _send_request(self, prompt: str, max_tokens: int, deadline: float) -> TimestampedLines:
        url = urlsplit(self.url)
        path = url.path.rstrip("/") + ("/chat/completions" if self.chat else "/completions")
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        connection_class = HTTPSConnection if url.scheme == "https" else HTTPConnection
        send_time = perf_counter()
        try:
            connection = connection_class(url.netloc, timeout=get_remaining_seconds(deadline))
            with closing(connection):
                connection.request("POST", path, self._build_body(prompt, max_tokens), headers)
                socket = connection.sock
                with connection.getresponse() as response:
                    if response.status != HTTPStatus.OK:
                        body = response.read(500).decode(errors="replace")
                        raise BenchmarkError(f"{self.url} returned HTTP {response.status}: {body}")
                    lines = []
                    for line in response:
                        lines.append((perf_counter() - send_time, line))
                        if not response.isclosed():
                            socket.settimeout(get_remaining_seconds(deadline))
                    return lines
        except TimeoutError as error:
            raise BenchmarkError(f"The round took over {self.timeout:g} seconds.") from error
        except (OSError, HTTPException) as error:
            raise BenchmarkError(f"The request to {self.url} failed: {error}.") from error


def get_remaining_seconds(deadline: float) -> float:
    """Return the seconds until `deadline`, or raise TimeoutError if it has passed."""
    remaining_seconds = deadline - perf_counter()
    if remaining_seconds <= 0:
        raise TimeoutError
    return remaining_seconds


def parse_response(lines: TimestampedLines) -> RequestMetrics:
    """Parse an SSE response. Token counts come from `usage`, as a chunk is not always one token."""
    usage = None
    chunk_times: list[float] = []
    for arrival_time, line in lines:
        field_name, _, data = line.partition(b":")
        if field_name != b"data" or data.strip() == b"[DONE]":
            continue
        try:
            event = json.loads(data)
        except ValueError as error:
            raise BenchmarkError(f"The server sent an event that is not JSON: {data!r}") from error
        if "error" in event:
            raise BenchmarkError(f"The server failed mid-stream: {event['error']}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            text = choice.get("text") or choice.get("delta", {}).get("content")
            if text or chunk_times or choice.get("finish_reason"):
                chunk_times.append(arrival_time)
    if not usage or not chunk_times:
        raise BenchmarkError("The response is not an SSE stream that ends with its usage.")
    num_cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    num_prompt_tokens = usage["prompt_tokens"] - num_cached_tokens
    return RequestMetrics(usage["completion_tokens"], num_prompt_tokens, chunk_times)


def aggregate_metrics(request_metrics: Sequence[RequestMetrics], seconds: float) -> RoundMetrics:
    inter_token_latencies = [
        (request.chunk_times[-1] - request.chunk_times[0]) / (request.num_output_tokens - 1)
        for request in request_metrics
        if request.num_output_tokens > 1
    ]
    chunk_intervals = [
        end - start for request in request_metrics for start, end in pairwise(request.chunk_times)
    ]
    return RoundMetrics(
        num_output_tokens=sum(request.num_output_tokens for request in request_metrics),
        num_prompt_tokens=sum(request.num_prompt_tokens for request in request_metrics),
        seconds=seconds,
        time_to_first_token=median(request.chunk_times[0] for request in request_metrics),
        inter_token_latency=median(inter_token_latencies) if inter_token_latencies else None,
        max_chunk_interval=max(chunk_intervals, default=None),
    )


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def parse_http_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise argparse.ArgumentTypeError("must have the form http://HOST:PORT/v1")
    return text


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.load",
        description="Time greedy, streamed requests. The API key is read from BENCH_API_KEY.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_flag = parser.add_argument
    add_flag("--url", type=parse_http_url, default="http://127.0.0.1:8000/v1", help="API base URL")
    add_flag("--model", help="model name, for servers that require one")
    add_flag("--chat", action="store_true", help="use the chat endpoint")
    add_flag("--clients", type=parse_positive_int, default=1, help="concurrent requests")
    add_flag("--requests", type=parse_positive_int, help="total requests; one per client if unset")
    add_flag("--max-tokens", type=parse_positive_int, default=NEW_TOKENS, help="per request")
    add_flag("--prompts", default="held-out", help="held-out, tuning, or a JSONL file")
    add_flag("--fields", type=parse_json_object, default={}, help="JSON added to every request")
    add_flag("--time-limit", type=parse_positive_int, default=TIMEOUT_SECONDS, help="total seconds")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    extra_body = ({"model": args.model} if args.model else {}) | args.fields
    api_key = os.getenv("BENCH_API_KEY")
    generator = LoadGenerator(args.url, args.chat, extra_body, api_key, args.time_limit)
    prompts = read_prompts(args.prompts, CHAT if args.chat else STORY)
    num_requests = args.requests or args.clients
    if num_requests > len(prompts):
        raise BenchmarkError(
            f"The request count ({num_requests}) exceeds the prompt count ({len(prompts)})."
        )
    metrics = generator.run_round(prompts[:num_requests], args.clients, args.max_tokens)

    totals = f"{metrics.num_output_tokens} in {metrics.seconds:.1f} s"
    print(f"{metrics.throughput:.1f} tokens/s ({totals})")
    for label, seconds in (
        ("median time to first token", metrics.time_to_first_token),
        ("median inter-token latency", metrics.inter_token_latency),
        ("maximum interval between chunks", metrics.max_chunk_interval),
    ):
        if seconds is not None:
            print(f"{seconds * 1000:.1f} ms {label}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
