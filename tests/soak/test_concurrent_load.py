"""A server with small limits under sustained mixed load, and with injected faults."""

import asyncio
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.harness import COMPLETIONS_PATH, assert_error_response, parse_sse_events, wait_until
from tests.soak.clients import ClientPool, normalize_response
from tests.soak.fault_injection import FAILING_PROMPT, HANG_SECONDS, HANGING_PROMPT
from tests.soak.request_generator import generate_valid_requests
from tests.soak.server_process import MB

NUM_REQUESTS = int(os.getenv("SOAK_REQUESTS", "10000"))
SEED = int(os.getenv("SOAK_SEED", "0"))
NUM_ROUNDS = 10
REQUEST_FRACTION_BY_CONCURRENCY = {2: 0.1, 10: 0.5, 32: 0.4}


@pytest.fixture(scope="module")
def cases(start_server):
    """(request, expected response) pairs, from sequential requests with speculation off.

    Each request is sent with a unique `cache_salt`, so that it reuses no other request's blocks.
    """
    requests = generate_valid_requests(random.Random(SEED), max(NUM_REQUESTS // 20, 20))
    cases = []
    with start_server("--speculation=off") as server:
        for index, request in enumerate(requests):
            body = request.body | {"cache_salt": str(index)}
            response = server.http.post(request.path, json=body)
            cases.append((request, normalize_response(response)))
    return cases


@pytest.fixture(scope="module")
def server(start_server, cases):
    flags = "--kv-cache-tokens=768", "--max-batch=18", "--max-queue=6", "--step-timeout=8"
    with start_server(*flags) as server:
        yield server


def assert_healthy(server, cases):
    server.wait_until_idle()
    for (path, body), expected in cases[:20]:
        assert normalize_response(server.http.post(path, json=body)) == expected


def test_responses_under_load_equal_the_reference_and_nothing_leaks(server, cases):
    client_pool = ClientPool(server.http.base_url, cases, random.Random(SEED))
    rss_megabytes = []
    for _ in range(NUM_ROUNDS):
        start_time = time.monotonic()
        for concurrency, fraction in REQUEST_FRACTION_BY_CONCURRENCY.items():
            num_requests = round(fraction * NUM_REQUESTS / NUM_ROUNDS)
            asyncio.run(client_pool.send_requests(num_requests, concurrency))
        server.wait_until_idle()
        rss_megabytes.append(server.rss / MB)
        seconds = time.monotonic() - start_time
        print(
            f"\n{seconds:.0f} s, {rss_megabytes[-1]:.1f} MB, {client_pool.outcome_counts}", end=""
        )

    metrics = server.get_metrics()
    http_statuses = [name[-3:] for name in metrics if name.startswith("http_req")]
    assert not [status for status in http_statuses if status.startswith("5")]
    assert not metrics["request_failure_total error"]
    assert "Traceback" not in server.log_path.read_text()
    # Memory growth is measured after the first half of the rounds, which fills the caches.
    assert rss_megabytes[-1] - rss_megabytes[NUM_ROUNDS // 2 - 1] < 10

    # The load must have exercised the queue limit, preemption, caching, speculation and aborts.
    assert client_pool.outcome_counts["429"]
    for name in (
        "num_preemptions_total",
        "prefix_cache_hits_total",
        "spec_decode_num_accepted_tokens_total",
        "request_failure_total abort",
    ):
        print(f"\n{name}: {metrics[name]:.0f}", end="")
        assert metrics[name]


def test_a_forward_pass_error_fails_only_the_requests_in_its_step(server, cases):
    """No response is incorrect, and no corrupt block remains in the prefix cache."""

    def send_concurrent_request(case):
        (path, body), expected = case
        response = server.http.post(path, json=body)
        assert response.status_code in (429, 500) or normalize_response(response) == expected

    with ThreadPoolExecutor(4) as executor:
        concurrent_results = executor.map(send_concurrent_request, cases[:100])
        for _ in range(10):
            assert_error_response(
                server.http.post(COMPLETIONS_PATH, json={"prompt": FAILING_PROMPT}), 500
            )
            [event] = parse_sse_events(
                server.http.post(COMPLETIONS_PATH, json={"prompt": FAILING_PROMPT, "stream": True})
            )
            assert event["error"]["type"] == "server_error"
        list(concurrent_results)
    assert_healthy(server, cases)


def test_a_step_timeout_is_reported_during_the_hang_and_the_server_recovers(server, cases):
    start_time = time.monotonic()
    assert_error_response(
        server.http.post(COMPLETIONS_PATH, json={"prompt": HANGING_PROMPT, "contrastive": False}),
        500,
    )
    assert_error_response(server.http.get("/health"), 503)
    assert_error_response(server.http.post(COMPLETIONS_PATH, json={"prompt": "the"}), 503)
    assert time.monotonic() - start_time < HANG_SECONDS
    wait_until(lambda: server.http.get("/health").is_success)
    assert_healthy(server, cases)
