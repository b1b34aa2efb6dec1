"""Disconnects, bursts, timeouts, engine failures, shutdown and request logs."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest
from transformers import LlamaForCausalLM, LlamaModel

from counterpoint.engine.engine import Engine
from counterpoint.entrypoints.http.server import create_listener, create_server
from counterpoint.entrypoints.logs import JsonFormatter, TextFormatter
from counterpoint.frontend.threads import MAX_INLINE_BYTES
from tests.api.harness import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    MESSAGES,
    TIMEOUT_SECONDS,
    assert_error_response,
    parse_sse_events,
    run_server,
    wait_until,
)

LONG_REQUEST = {"prompt": "a", "max_tokens": 80, "ignore_eos": True}
PADDING = "a" * MAX_INLINE_BYTES  # smaller requests are tokenized on the event loop


class CallBlocker:
    """A context manager that counts the calls of a method, and blocks them until it exits."""

    def __init__(self, monkeypatch, owner, name):
        self.call_count = 0
        self._released = threading.Event()
        original = getattr(owner, name)

        def blocked_call(*arguments, **keywords):
            self.call_count += 1
            self._released.wait(TIMEOUT_SECONDS)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, blocked_call)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()


def record_calls(monkeypatch, owner, name):
    """Patch a one-argument method, and return a list of the arguments of its completed calls."""
    recorded_arguments, original = [], getattr(owner, name)

    def recording_call(argument):
        original(argument)
        recorded_arguments.append(argument)

    monkeypatch.setattr(owner, name, recording_call)
    return recorded_arguments


def test_a_client_that_offers_http_2_is_served_over_http_1(expert_only_server):
    upgrade_headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAEA",
    }
    body = {**LONG_REQUEST, "max_tokens": 2}
    response = httpx.post(
        expert_only_server.url + COMPLETIONS_PATH,
        json=body,
        headers=upgrade_headers,
        trust_env=False,
    )
    assert response.json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_running_and_queued_sequences(expert_only_server, monkeypatch, stream):
    submitted_groups = record_calls(monkeypatch, expert_only_server.engine, "add_requests")
    aborted_ids = record_calls(monkeypatch, expert_only_server.engine, "abort_request")
    body = json.dumps({**LONG_REQUEST, "n": 4, "stream": stream}).encode()
    with CallBlocker(monkeypatch, Engine, "step") as step_blocker:
        with expert_only_server.send_raw_request(COMPLETIONS_PATH, body):
            wait_until(lambda: submitted_groups and step_blocker.call_count)
        wait_until(lambda: len(aborted_ids) == 4)
    expert_only_server.wait_until_idle()
    assert step_blocker.call_count <= 2


def test_a_stop_string_aborts_its_sequence_while_other_choices_continue(
    contrastive_server, monkeypatch
):
    aborted_ids = record_calls(monkeypatch, contrastive_server.engine, "abort_request")
    stop = contrastive_server.generate_text("a", 1)
    step, steps = Engine.step, []

    def step_and_block_until_abort(engine):
        if steps:
            wait_until(lambda: aborted_ids)
        steps.append(step(engine))
        return steps[-1]

    monkeypatch.setattr(Engine, "step", step_and_block_until_abort)
    stopped_choice, other_choice = contrastive_server.create_completion(
        ["a", "b"], 20, stop=stop
    ).choices
    assert (stopped_choice.text, stopped_choice.finish_reason, other_choice.finish_reason) == (
        "",
        "stop",
        "length",
    )
    assert (
        sum(output.request_id == aborted_ids[0] for step in steps for output in step.outputs) <= 2
    )


def test_a_full_queue_returns_429_and_accepted_requests_still_finish(
    expert_only_server, monkeypatch
):
    submitted_groups = record_calls(monkeypatch, expert_only_server.engine, "add_requests")
    with ThreadPoolExecutor(16) as pool:
        with CallBlocker(monkeypatch, Engine, "step"):
            accepted_responses = [
                pool.submit(expert_only_server.post, COMPLETIONS_PATH) for _ in range(4)
            ]
            wait_until(lambda: len(submitted_groups) == 4)
            for response in pool.map(
                lambda stream: expert_only_server.post(COMPLETIONS_PATH, stream=stream),
                [False, True] * 6,
            ):
                assert assert_error_response(response, 429)["type"] == "rate_limit_error"
                assert response.headers["retry-after"] == "1"
        assert [response.result().status_code for response in accepted_responses] == [200] * 4


def test_the_number_of_requests_being_tokenized_is_bounded(expert_only_server, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        with CallBlocker(
            monkeypatch, expert_only_server.llm.model.tokenizer, "encode"
        ) as encode_blocker:
            accepted_responses = [
                pool.submit(expert_only_server.post, COMPLETIONS_PATH, padding=PADDING)
                for _ in range(4)
            ]
            wait_until(lambda: encode_blocker.call_count == 4)
            assert_error_response(expert_only_server.post(COMPLETIONS_PATH), 429)
        assert [response.result().status_code for response in accepted_responses] == [200] * 4


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH, "/tokenize"])
def test_other_requests_are_served_while_a_large_request_is_being_tokenized(
    contrastive_server, monkeypatch, path
):
    with ThreadPoolExecutor(1) as pool:
        with CallBlocker(
            monkeypatch, contrastive_server.llm.model.tokenizer, "encode"
        ) as encode_blocker:
            slow_response = pool.submit(
                contrastive_server.post, path, prompt="slow", padding=PADDING
            )
            wait_until(lambda: encode_blocker.call_count)
            assert contrastive_server.http.get("/health").status_code == 200
            assert parse_sse_events(
                contrastive_server.post(COMPLETIONS_PATH, prompt=[500], stream=True)
            )
            assert not slow_response.done()
        assert slow_response.result().status_code == 200


def test_a_waiting_stream_is_pinged_and_has_no_role_until_its_first_token(
    contrastive_server, monkeypatch
):
    body = {"messages": MESSAGES, "max_tokens": 1, "stream": True}
    with ExitStack() as stack:
        with CallBlocker(monkeypatch, Engine, "step"):
            lines = stack.enter_context(
                contrastive_server.http.stream("POST", CHAT_PATH, json=body)
            ).iter_lines()
            assert [next(lines) for _ in range(4)] == [": ping", "", ": ping", ""]
        assert '"role":"assistant"' in "".join(lines)


def test_the_keep_alive_timeout_exceeds_a_load_balancers_ten_minutes(contrastive_server):
    assert create_server(contrastive_server.app).config.timeout_keep_alive > 600


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_client_that_never_reads_is_disconnected(monkeypatch):
    monkeypatch.setattr("counterpoint.entrypoints.http.server.SEND_TIMEOUT_SECONDS", 1)
    with (
        create_listener("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        connection, _ = listener.accept()
        connection.settimeout(TIMEOUT_SECONDS)
        with connection, pytest.raises(OSError, match="Connection timed out"):
            connection.sendall(bytes(2**26))


def test_accepted_connections_disable_nagles_algorithm():
    with (
        create_listener("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_choices_of_a_running_beam_search_are_not_counted_as_waiting(
    contrastive_server, monkeypatch
):
    step, gauge_values = Engine.step, []

    def step_and_record_gauges(engine):
        metrics = contrastive_server.get_metrics()
        gauge_values.append((metrics["num_requests_running"], metrics["num_requests_waiting"]))
        return step(engine)

    monkeypatch.setattr(Engine, "step", step_and_record_gauges)
    contrastive_server.create_completion(num_beams=4, n=4, ignore_eos=True)
    assert gauge_values[-1] == (4, 0)


def test_a_failed_forward_pass_is_a_500_or_an_error_event_and_the_server_recovers(
    contrastive_server, monkeypatch
):
    expected = contrastive_server.generate_text()
    with monkeypatch.context() as patch:
        patch.setattr(LlamaForCausalLM, "forward", None)
        patch.setattr(LlamaModel, "forward", None)
        assert (
            assert_error_response(contrastive_server.post(COMPLETIONS_PATH, n=2), 500)["type"]
            == "server_error"
        )
        assert (
            parse_sse_events(contrastive_server.post(CHAT_PATH, stream=True))[-1]["error"]["type"]
            == "server_error"
        )
        with pytest.raises(openai.APIError, match="failed while generating"):
            list(contrastive_server.create_completion(stream=True))
    assert contrastive_server.generate_text() == expected


def test_a_hung_engine_fails_its_requests_and_the_health_check(contrastive_server, monkeypatch):
    with monkeypatch.context() as patch, CallBlocker(patch, Engine, "step"):
        patch.setattr(contrastive_server.engine, "step_timeout", 0.0)
        assert_error_response(contrastive_server.post(COMPLETIONS_PATH), 500)
        assert_error_response(contrastive_server.http.get("/health"), 503)
        assert_error_response(contrastive_server.post(COMPLETIONS_PATH, stream=True), 503)


def test_a_failure_to_add_a_request_does_not_affect_other_requests(contrastive_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "add_requests", None)
        assert_error_response(contrastive_server.post(COMPLETIONS_PATH, n=2), 500)
    assert contrastive_server.post(COMPLETIONS_PATH).status_code == 200


def test_an_unexpected_exception_is_a_500_with_its_request_id(contrastive_server, monkeypatch):
    monkeypatch.setattr(contrastive_server.llm.model.tokenizer, "encode", None)
    response = contrastive_server.post(COMPLETIONS_PATH)
    assert assert_error_response(response, 500)["type"] == "server_error"
    assert response.headers["x-request-id"]


def test_the_queue_timeout_fails_a_queued_request_but_not_a_running_one(
    expert_only_server, monkeypatch
):
    before, step, timed_out = expert_only_server.get_metrics(), Engine.step, threading.Event()
    steps = []

    def step_and_block_after_first(engine):
        if steps:
            timed_out.wait(TIMEOUT_SECONDS)
        steps.append(step(engine))
        return steps[-1]

    monkeypatch.setattr(Engine, "step", step_and_block_after_first)
    with ThreadPoolExecutor(1) as pool:
        running_response = pool.submit(expert_only_server.post, COMPLETIONS_PATH, **LONG_REQUEST)
        wait_until(
            lambda: (expert_only_server.get_metrics() - before)["request_queue_time_seconds_count"]
        )
        monkeypatch.setattr(expert_only_server.llm, "queue_timeout", 0.1)
        queued_response = expert_only_server.post(COMPLETIONS_PATH)
        timed_out.set()
        assert "0.1 s in the queue" in assert_error_response(queued_response, 503)["message"]
        assert queued_response.headers["retry-after"]
        assert running_response.result().status_code == 200
    assert (expert_only_server.get_metrics() - before)["request_failure_total timeout"] == 1


def test_a_drain_rejects_new_work_and_finishes_running_and_queued_requests(
    expert_only_server, monkeypatch
):
    flags = "--expert", expert_only_server.llm.model.name, "--amateur", "none", "--max-batch", 1
    with run_server(*flags) as server, ThreadPoolExecutor(4) as pool:
        with CallBlocker(monkeypatch, Engine, "step"):
            accepted_responses = [
                pool.submit(server.post, COMPLETIONS_PATH, ignore_eos=True) for _ in range(4)
            ]
            wait_until(lambda: server.get_metrics()["num_requests_waiting"] == 4)
            server.server.should_exit = True
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            assert (
                "shutting down"
                in assert_error_response(server.post(COMPLETIONS_PATH), 503)["message"]
            )
            assert server.http.get("/health").status_code == 200
        assert [r.result().json()["usage"]["completion_tokens"] for r in accepted_responses] == [
            4
        ] * 4


def test_at_the_drains_deadline_requests_get_errors_and_not_broken_connections(
    expert_only_server, monkeypatch
):
    flags = (
        "--expert",
        expert_only_server.llm.model.name,
        "--amateur",
        "none",
        "--drain-timeout",
        0.1,
    )
    with (
        run_server(*flags) as server,
        ThreadPoolExecutor(2) as pool,
        CallBlocker(monkeypatch, Engine, "step"),
    ):
        full_response, streamed_response = (
            pool.submit(server.post, COMPLETIONS_PATH, stream=stream) for stream in (False, True)
        )
        wait_until(lambda: server.get_metrics()["num_requests_waiting"] == 2)
        server.server.should_exit = True
        assert parse_sse_events(streamed_response.result())[-1]["error"] == assert_error_response(
            full_response.result(), 503
        )


def test_a_json_log_line_has_the_requests_fields(contrastive_server, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "counterpoint")
    monkeypatch.setattr(caplog.handler, "formatter", JsonFormatter())
    contrastive_server.http.get("/no%0Aroute", headers={"X-Request-Id": 'a "quoted" id'})
    wait_until(lambda: "quoted" in caplog.text)
    entry = json.loads(caplog.text.splitlines()[-1])
    expected = {"request_id": 'a "quoted" id', "path": "/no%0Aroute", "status": 404}
    assert entry.items() >= expected.items()


def test_a_request_id_is_echoed_and_may_be_reused(contrastive_server):
    def send_request(prompt):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8}
        return contrastive_server.http.post(
            COMPLETIONS_PATH, json=body, headers={"X-Request-Id": "same"}
        )

    with ThreadPoolExecutor(2) as pool:
        for prompt, response in zip("ab", pool.map(send_request, "ab"), strict=True):
            assert response.headers["x-request-id"] == "same"
            assert response.json()["choices"][0]["text"] == contrastive_server.generate_text(prompt)


def test_every_response_has_a_unique_request_id(contrastive_server):
    responses = [
        contrastive_server.post(CHAT_PATH),
        contrastive_server.post(CHAT_PATH, stream=True),
        contrastive_server.post(CHAT_PATH, n=0),
    ]
    assert len({response.headers["x-request-id"] for response in responses}) == 3


def test_the_log_has_one_line_per_request_and_no_prompt_output_or_key(
    contrastive_server, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG, "counterpoint")
    monkeypatch.setattr(caplog.handler, "formatter", TextFormatter())
    headers = {"Authorization": "Bearer confidential", "X-Request-Id": "traced"}
    body = {"prompt": "confidential", "temperature": 0}
    response = contrastive_server.http.post(
        f"{COMPLETIONS_PATH}?key=confidential", json=body, headers=headers
    )
    contrastive_server.post(COMPLETIONS_PATH, prompt="confidential", n=0)
    wait_until(lambda: " 400 " in caplog.text)
    assert "POST /v1/completions 200" in caplog.text
    assert "(traced)" in caplog.text
    assert "confidential" not in caplog.text
    assert response.json()["choices"][0]["text"][:12] not in caplog.text
