"""A server whose engine is in a child process."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from counterpoint.config import ModelSettings
from counterpoint.engine.protocol import EngineCoreOutput, IterationStats, Logprobs, StepOutputs
from counterpoint.errors import StartupError
from counterpoint.frontend.async_llm import AsyncLLM
from tests.api.harness import (
    COMPLETIONS_PATH,
    PROMPT,
    TIMEOUT_SECONDS,
    assert_error_response,
    parse_sse_events,
    run_server,
    wait_until,
)
from tests.cli.process import read_until, start_server_process


@pytest.fixture(scope="module")
def flags(models_directory, oracle):
    models = (
        "--expert",
        str(models_directory / "expert"),
        "--amateur",
        str(models_directory / "amateur"),
    )
    return *models, "--kv-cache-tokens", "8192", "--speculation", "off", "--engine-process"


@pytest.fixture(scope="module")
def server(flags):
    """A server with an engine process. The last test that uses this fixture kills that process."""
    with run_server(*flags) as handle:
        yield handle


@contextmanager
def suspend_engine(server):
    process = psutil.Process(server.engine.client.pid)
    process.suspend()
    try:
        yield process
    finally:
        if is_running(process):
            process.resume()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--device", "cpu"], False),
        (["--device", "cuda:1"], True),
        (["--device", "cpu", "--amateur-device", "cuda"], False),
        (["--device", "cpu", "--engine-process"], True),
        (["--device", "cuda", "--no-engine-process"], False),
    ],
)
def test_the_engine_process_default_depends_on_the_experts_device(arguments, expected):
    assert ModelSettings.from_command_line("serve", arguments).engine_process is expected


def test_step_outputs_are_unchanged_by_pickling():
    output = EngineCoreOutput(7, (1,), (Logprobs(-1.0, ((2, -0.5),)),), finish_reason="stop")
    step_outputs = pickle.loads(
        pickle.dumps(StepOutputs([output], IterationStats(admitted_request_ids=[7])))
    )
    assert step_outputs == StepOutputs([output], IterationStats(admitted_request_ids=[7]))
    assert step_outputs.outputs[0].finish_reason == "stop"


def test_the_text_equals_the_oracles(server, oracle):
    expected = oracle.generate_text(PROMPT, 8, alpha=0.1)
    options = {"contrastive": {"alpha": 0.1, "explain": 2}, "logprobs": 2}
    assert server.generate_text(**options) == expected
    chunks = server.create_completion(stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_grammar_is_enforced(server):
    assert server.generate_text(regex="yes|no") in ("yes", "no")


@pytest.mark.parametrize("stream", [False, True])
def test_an_unenforceable_grammar_is_a_400_before_the_stream_starts(server, stream):
    response = server.post(COMPLETIONS_PATH, regex="(?=a)b", n=2, stream=stream)
    assert assert_error_response(response)["param"] == "regex"
    server.wait_until_idle()
    assert not server.get_metrics()["num_requests_waiting"]


def test_a_full_socket_does_not_block_the_event_loop(server):
    body = {"regex": f"[{'a' * 50_000}]", "max_tokens": 1}  # 16 bodies overfill the socket buffer
    with ThreadPoolExecutor(16) as pool:
        with suspend_engine(server):
            responses = [pool.submit(server.post, COMPLETIONS_PATH, **body) for _ in range(16)]
            wait_until(lambda: server.get_metrics()["num_requests_waiting"] == 16)
        assert [response.result().status_code for response in responses] == [200] * 16


def test_an_unresponsive_engine_process_exceeds_the_step_timeout_and_recovers(server, monkeypatch):
    monkeypatch.setattr(server.engine, "step_timeout", 0.0)
    with suspend_engine(server):
        assert_error_response(server.post(COMPLETIONS_PATH), 500)
        assert_error_response(server.http.get("/health"), 503)
    wait_until(lambda: server.http.get("/health").status_code == 200)


def test_the_death_of_the_engine_process_fails_requests_and_the_health_check(server, caplog):
    with ThreadPoolExecutor(2) as pool, suspend_engine(server) as process:
        full_response, streamed_response = (
            pool.submit(server.post, COMPLETIONS_PATH, stream=stream) for stream in (False, True)
        )
        wait_until(lambda: server.get_metrics()["num_requests_waiting"] == 2)
        process.kill()
        assert parse_sse_events(streamed_response.result())[-1]["error"] == assert_error_response(
            full_response.result(), 500
        )
    assert_error_response(server.http.get("/health"), 503)
    assert_error_response(server.post(COMPLETIONS_PATH), 503)
    wait_until(lambda: "The engine process was killed by signal 9." in caplog.text)


def test_a_startup_error_in_the_engine_process_is_raised_in_the_server(oracle, tmp_path):
    oracle.tokenizer.save_pretrained(tmp_path)
    oracle.expert.config.save_pretrained(tmp_path)  # and no weights
    arguments = ["--expert", str(tmp_path), "--amateur", "none", "--engine-process"]
    children = psutil.Process().children()
    with pytest.raises(StartupError, match=f"^Cannot load {tmp_path}: [^\n]*$"):
        AsyncLLM.from_settings(ModelSettings.from_command_line("serve", arguments))
    assert set(psutil.Process().children()) <= set(children)


def test_sigterm_to_both_processes_drains_requests_and_every_log_line_is_json(flags):
    with (
        start_server_process(*flags, "--log-format", "json") as (process, _),
        httpx.Client() as http,
    ):
        log = read_until(process, "Serving")
        url = json.loads(log.splitlines()[-1])["url"] + COMPLETIONS_PATH
        [engine_process] = psutil.Process(process.pid).children()
        body = {"prompt": "a", "stream": True, "max_tokens": 64, "ignore_eos": True}
        engine_process.suspend()
        response = http.send(http.build_request("POST", url, json=body, timeout=60), stream=True)
        engine_process.terminate()
        process.terminate()
        log += read_until(process, "Finishing")
        engine_process.resume()
        response.read()
        assert parse_sse_events(response)[-1]["choices"][0]["finish_reason"] == "length"
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert not is_running(engine_process)
        lines = (log + process.stdout.read()).splitlines()
    assert [line for line in lines if not line.startswith("{")] == []
    assert any(json.loads(line)["message"].startswith("Loading the expert") for line in lines)


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
def test_a_suspended_engine_process_exits_when_its_parent_script_is_killed(flags, tmp_path):
    # The script has no `if __name__ == "__main__"` guard, to check that it does not need one.
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from counterpoint.frontend.async_llm import AsyncLLM\n"
        "from counterpoint.config import ModelSettings\n"
        "settings = ModelSettings.from_command_line('serve', sys.argv[1:])\n"
        "with ThreadPoolExecutor(1) as pool:  # its thread exits after loading\n"
        "    loading = pool.submit(AsyncLLM.from_settings, settings)\n"
        "print(loading.result().engine.client.pid, flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, *flags], **pipes) as process:
        engine_process = psutil.Process(int(process.stdout.readline()))
        engine_process.suspend()
        wait_until(lambda: engine_process.status() == psutil.STATUS_STOPPED)
        process.kill()
    wait_until(lambda: not is_running(engine_process))
