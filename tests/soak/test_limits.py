"""Requests at and above each documented limit, with bounds on memory and /health latency."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterpoint.entrypoints.http.json_body import MAX_BODY_BYTES
from counterpoint.params.base import MAX_LOGPROBS
from counterpoint.params.contrastive import MAX_TERMS
from counterpoint.params.sampling import MAX_BEAMS
from counterpoint.params.validation import MAX_DEPTH
from counterpoint.text.json_grammar import MAX_GRAMMAR_LENGTH
from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, wait_until
from tests.soak.server_process import MB

MAX_MODEL_LEN = 1024
MAX_TEXT_BYTES = 2**20  # for a model of `MAX_MODEL_LEN`
MAX_SEQUENCES = 64 + 512  # the default --max-batch plus --max-queue
MAX_HEALTH_LATENCY_SECONDS = 2  # of /health, because a completion would include queue time
NUM_FINISHED_BY_LENGTH = "request_success_total length"  # a metric name and its finish reason
TERM = {"model": "expert", "weight": -0.2, "prompt": [5] * 500}
LONG_ARRAY = {"type": "array", "minItems": 10**9}
FIELDS_WITH_MAX_LOGPROBS = {
    "logprobs": MAX_LOGPROBS,
    "contrastive": {"explain": MAX_LOGPROBS},
    "ignore_eos": True,
}


def build_completion(**fields):
    return COMPLETIONS_PATH, {"prompt": "the", "max_tokens": 8, "seed": 0} | fields


def build_chat(**fields):
    return CHAT_PATH, {"messages": [{"role": "user", "content": "the"}], "max_tokens": 8} | fields


def build_prompt_scoring(num_prompts):
    return build_completion(prompt=[[5] * 1000] * num_prompts, echo=True, logprobs=MAX_LOGPROBS)


def repeat_to_body_limit(item):
    """Return the longest list of `item` that fits in a body, with 200 bytes for other fields."""
    return [item] * ((MAX_BODY_BYTES - 200) // len(json.dumps([item])))


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def build_tools(count):
    return [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]


def build_response_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def build_alternation_regex(length):
    return "|".join(f"w{i:06}" for i in range(length // 8))


# name: (the expected status, a function that returns the path and the body)
# A name refers to a limit, and "+ 1" marks a request that exceeds that limit by one.
CASES = {
    "max-size body: text prompt": (
        400,
        lambda: build_completion(prompt="a" * (MAX_BODY_BYTES - 200)),
    ),
    "max-size body: token ids": (400, lambda: build_completion(prompt=repeat_to_body_limit(5))),
    "max-size body: prompts": (400, lambda: build_completion(prompt=repeat_to_body_limit([5]))),
    "max-size body: unknown field": (
        400,
        lambda: build_completion(ignored=repeat_to_body_limit([])),
    ),
    "max-size body: logit_bias": (
        400,
        lambda: build_completion(logit_bias=dict.fromkeys(range(600_000), 1)),
    ),
    "max-size body: tokenize": (
        400,
        lambda: ("/tokenize", {"prompt": "the " * (MAX_BODY_BYTES // 4 - 9)}),
    ),
    "max-size body: detokenize": (
        400,
        lambda: ("/detokenize", {"tokens": repeat_to_body_limit(5)}),
    ),
    "text size": (200, lambda: ("/tokenize", {"prompt": "the " * (MAX_TEXT_BYTES // 4)})),
    "text size + 1": (400, lambda: ("/tokenize", {"prompt": "a" * (MAX_TEXT_BYTES + 1)})),
    "body size above limit": (413, lambda: build_completion(prompt="a" * MAX_BODY_BYTES)),
    "depth": (200, lambda: build_completion(ignored=build_nested_list(MAX_DEPTH))),
    "depth + 1": (400, lambda: build_completion(ignored=build_nested_list(MAX_DEPTH + 1))),
    "context": (200, lambda: build_completion(prompt=[5] * (MAX_MODEL_LEN - 8))),
    "context + 1": (400, lambda: build_completion(prompt=[5] * (MAX_MODEL_LEN - 7))),
    "output": (
        200,
        lambda: build_completion(
            prompt=[5], max_tokens=MAX_MODEL_LEN - 1, **FIELDS_WITH_MAX_LOGPROBS
        ),
    ),
    "prompts": (200, lambda: build_completion(prompt=["the"] * MAX_SEQUENCES)),
    "prompts + 1": (400, lambda: build_completion(prompt=["the"] * (MAX_SEQUENCES + 1))),
    "n": (200, lambda: build_completion(n=128)),
    "n + 1": (400, lambda: build_completion(n=129)),
    "logprob entries": (
        200,
        lambda: build_completion(n=32, max_tokens=500, **FIELDS_WITH_MAX_LOGPROBS),
    ),
    "logprob entries above limit": (
        400,
        lambda: build_completion(n=128, max_tokens=1000, **FIELDS_WITH_MAX_LOGPROBS),
    ),
    "prompt logprob entries": (200, lambda: build_prompt_scoring(32)),
    "prompt logprob entries above limit": (400, lambda: build_prompt_scoring(MAX_SEQUENCES)),
    "logprobs + 1": (400, lambda: build_completion(logprobs=MAX_LOGPROBS + 1)),
    "beams and terms": (
        200,
        lambda: build_completion(
            num_beams=MAX_BEAMS,
            n=MAX_BEAMS,
            max_tokens=100,
            contrastive={"alpha": 0, "terms": [TERM] * MAX_TERMS},
        ),
    ),
    "beams + 1": (400, lambda: build_completion(num_beams=MAX_BEAMS + 1)),
    "terms + 1": (400, lambda: build_completion(contrastive={"terms": [TERM] * (MAX_TERMS + 1)})),
    "stops": (200, lambda: build_completion(stop=["a" * 256] * 64, max_tokens=500, stream=True)),
    "stops + 1": (400, lambda: build_completion(stop=["a"] * 65)),
    "stop ids": (200, lambda: build_completion(stop_token_ids=list(range(256)), min_tokens=4)),
    "stop ids + 1": (400, lambda: build_completion(stop_token_ids=list(range(257)))),
    "messages": (
        400,
        lambda: build_chat(messages=[{"role": "user", "content": "a" * 2000}] * 4096),
    ),
    "tool results": (
        400,
        lambda: build_chat(messages=[{"role": "tool", "content": "a" * 2000}] * 4096),
    ),
    "tools": (400, lambda: build_chat(tools=build_tools(128), tool_choice="required")),
    "tools + 1": (400, lambda: build_chat(tools=build_tools(129))),
    "grammar length": (
        200,
        lambda: build_completion(regex=build_alternation_regex(MAX_GRAMMAR_LENGTH - 200)),
    ),
    "grammar length above limit": (
        400,
        lambda: build_completion(regex=build_alternation_regex(MAX_GRAMMAR_LENGTH + 200)),
    ),
    "regex with exponential DFA": (
        200,
        lambda: build_completion(regex="[ab]*a[ab]{200}", max_tokens=500),
    ),
    "repeated regex": (400, lambda: build_completion(regex="((a{1000}){1000}){1000}")),
    "long array": (
        200,
        lambda: build_completion(response_format=build_response_format(LONG_ARRAY)),
    ),
}


@pytest.fixture(scope="module")
def server(start_server):
    with start_server() as server:
        yield server


def measure_health_latency(server):
    start_time = time.monotonic()
    assert server.http.get("/health").status_code == 200
    return time.monotonic() - start_time


@pytest.mark.parametrize("name", CASES)
def test_a_request_at_or_above_a_limit_gets_its_status_without_blocking_the_server(server, name):
    expected_status, build_request = CASES[name]
    path, body = build_request()
    content = json.dumps(body)
    initial_rss = server.rss
    server.peak_rss = initial_rss
    start_time = time.monotonic()
    max_latency = 0.0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(server.http.post, path, content=content)
        while not future.done():
            max_latency = max(max_latency, measure_health_latency(server))
            time.sleep(0.02)
    seconds = time.monotonic() - start_time
    growth_mb = (server.peak_rss - initial_rss) / MB
    print(f"\n{name}: {seconds:.1f} s, +{growth_mb:.0f} MB, /health {max_latency:.2f} s ", end="")
    response = future.result()
    assert response.status_code == expected_status, response.text[:500]
    assert max_latency < MAX_HEALTH_LATENCY_SECONDS
    server.wait_until_idle()


def test_a_client_that_never_reads_holds_no_blocks_and_does_not_block_the_server(server):
    """The response is much larger than the socket buffers."""
    body = json.dumps(
        build_completion(n=8, max_tokens=600, stream=True, **FIELDS_WITH_MAX_LOGPROBS)[1]
    )
    initial_success_count = server.get_metrics()[NUM_FINISHED_BY_LENGTH]
    url = server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        headers = (
            f"POST {COMPLETIONS_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        )
        connection.sendall(f"{headers}\r\n\r\n{body}".encode())
        wait_until(
            lambda: server.get_metrics()[NUM_FINISHED_BY_LENGTH] == initial_success_count + 8
        )
        server.wait_until_idle()
        assert measure_health_latency(server) < MAX_HEALTH_LATENCY_SECONDS
