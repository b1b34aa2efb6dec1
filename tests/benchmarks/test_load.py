"""The load generator, against a scripted server on loopback."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import pytest

from benchmarks.load import LoadGenerator, aggregate_metrics, main, parse_response
from benchmarks.workloads import BenchmarkError

TEXT_CHUNK = {"choices": [{"text": "two words"}]}
USAGE_CHUNK = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 4}}


def encode_event(data):
    return f"data: {json.dumps(data)}\n".encode()


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.send_response(self.server.status)
        self.end_headers()
        with suppress(ConnectionError):
            for data in self.server.get_events():
                self.wfile.write(encode_event(data) + b"\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        server.status = 200
        server.get_events = lambda: [TEXT_CHUNK, TEXT_CHUNK, USAGE_CHUNK]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_tokens_are_counted_by_usage_and_clients_run_concurrently(server):
    barrier = threading.Barrier(3, timeout=10)

    def get_events():
        barrier.wait()
        return [TEXT_CHUNK, TEXT_CHUNK, USAGE_CHUNK]

    server.get_events = get_events
    metrics = LoadGenerator(server.url).run_round(list("abcdef"), num_clients=3, max_tokens=4)
    assert (metrics.num_output_tokens, metrics.num_prompt_tokens) == (24, 30)
    assert sorted(body["prompt"] for _, body in server.requests) == list("abcdef")


def test_latency_starts_at_the_first_text_and_is_averaged_over_the_tokens_of_a_chunk():
    usage = {"prompt_tokens": 9, "completion_tokens": 5}
    lines = [
        (0.1, b": ping\n"),
        (0.2, encode_event({"choices": [{"delta": {"role": "assistant", "content": None}}]})),
        (1.0, encode_event({"choices": [{"delta": {"content": "one"}}]})),
        (3.0, encode_event({"choices": [{"delta": {"content": " two three four five"}}]})),
        (4.0, encode_event({"usage": usage | {"prompt_tokens_details": {"cached_tokens": 2}}})),
        (4.0, b"data: [DONE]\n"),
    ]
    metrics = aggregate_metrics([parse_response(lines)], seconds=4.0)
    assert (
        metrics.time_to_first_token,
        metrics.inter_token_latency,
        metrics.max_chunk_interval,
    ) == (1.0, 0.5, 2.0)
    assert (metrics.throughput, metrics.num_prompt_tokens) == (1.25, 7)


def test_the_command_sends_chat_requests_with_the_extra_fields(server, capsys):
    main(["--url", server.url, "--chat", "--model", "m", "--fields", '{"contrastive": false}'])
    [(path, body)] = server.requests
    assert (path, body["model"], body["contrastive"]) == ("/v1/chat/completions", "m", False)
    assert body["messages"][0]["role"] == "user"
    assert "tokens/s (4 in" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("status", "events", "message"),
    [
        (400, [{"error": "too long"}], "returned HTTP 400.*too long"),
        (200, [TEXT_CHUNK, {"error": "broke"}], "mid-stream: broke"),
        (200, [TEXT_CHUNK], "ends with its usage"),
    ],
)
def test_failed_request_raises_benchmark_error(server, status, events, message):
    server.status = status
    server.get_events = lambda: events
    with pytest.raises(BenchmarkError, match=message):
        LoadGenerator(server.url).run_round(["a"], num_clients=1, max_tokens=4)


@pytest.mark.parametrize("get_events", [lambda: repeat(TEXT_CHUNK), lambda: time.sleep(1) or []])
def test_endless_or_stalled_response_times_out(server, get_events):
    server.get_events = get_events
    with pytest.raises(BenchmarkError, match=r"over 0\.2 seconds"):
        LoadGenerator(server.url, timeout=0.2).run_round(["a", "b"], num_clients=1, max_tokens=4)
