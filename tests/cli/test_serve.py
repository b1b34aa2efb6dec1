"""The output and exit status of `counterpoint serve` at startup and shutdown."""

import json
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from counterpoint.entrypoints.cli.main import COMMANDS, main
from tests.api.harness import TIMEOUT_SECONDS, assert_error_response, parse_sse_events, save_model
from tests.cli.process import read_until, start_server_process
from tests.text.samples import GPT2, SMOL, create_llama_tokenizer


@pytest.fixture
def get_startup_error(capsys, monkeypatch):
    """Return a function that runs `serve` in this process and returns its one-line error."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def get_startup_error(*flags):
        assert main(["serve", "--port", "0", *map(str, flags)]) == 1
        stderr = capsys.readouterr().err
        assert "Traceback" not in stderr
        [message] = re.findall("^counterpoint: (.*)\n\\Z", stderr, re.MULTILINE)
        return message

    return get_startup_error


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "counterpoint", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--expert" in result.stdout
    assert "counterpoint.config" in imported_modules
    assert not imported_modules & {"torch", "transformers"}


def test_a_port_in_use_is_reported_before_any_model_is_loaded(get_startup_error):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = get_startup_error("--port", port, "--expert", "./missing", "--amateur", "none")
    assert message.startswith(f"Port {port} on 127.0.0.1 is taken")


def test_a_missing_model_is_named(get_startup_error, tmp_path):
    message = get_startup_error("--expert", tmp_path / "missing", "--amateur", "none")
    assert message.startswith(f"{tmp_path / 'missing'} is neither a directory nor")


def test_mismatched_tokenizers_are_rejected(get_startup_error):
    message = get_startup_error("--expert", SMOL, "--amateur", GPT2)
    assert f"id 0 is '<|endoftext|>' in {SMOL} and '!' in {GPT2}" in message


def test_an_unreadable_chat_template_is_named(get_startup_error, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(b"\xff")
    assert str(path) in get_startup_error(
        "--expert", GPT2, "--amateur", "none", "--chat-template", path
    )


def test_the_server_loads_prints_a_working_curl_command_and_drains_on_sigterm(tmp_path):
    save_model(tmp_path, create_llama_tokenizer(), "llama", seed=0)
    template = tmp_path / "custom.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = "--expert", tmp_path, "--amateur", tmp_path, "--chat-template", template
    with (
        start_server_process(*flags) as (process, url),
        httpx.Client(timeout=TIMEOUT_SECONDS) as http,
    ):
        assert "loading" in assert_error_response(http.get(f"{url}/health"), 503)["message"]

        request_url, body = re.search(r"curl (\S+) -d '(.*)'", read_until(process, "curl")).groups()
        assert request_url == f"{url}/v1/chat/completions"
        assert http.post(request_url, content=body).json()["model"] == str(tmp_path)
        assert http.get(f"{url}/tokenizer_info").json()["chat_template"] == template.read_text()

        long_body = json.loads(body) | {
            "stream": True,
            "max_tokens": 100,
            "ignore_eos": True,
            "n": 8,
        }
        requests = [http.build_request("POST", request_url, json=long_body) for _ in range(16)]
        responses = [http.send(request, stream=True) for request in requests]
        process.send_signal(signal.SIGTERM)
        for response in responses:
            response.read()
            finish_reasons = [
                chunk["choices"][0]["finish_reason"] for chunk in parse_sse_events(response)
            ]
            assert finish_reasons.count("length") == 8
        assert process.wait(TIMEOUT_SECONDS) == 0
        output = process.stdout.read()
        assert "Finishing" in output
        assert "Traceback" not in output
