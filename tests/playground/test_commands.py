"""`generate` and `compare`: against a running server, and with in-process models."""

import io
import json
import re
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest

from counterpoint.entrypoints.cli.main import main
from tests.api.harness import PROMPT
from tests.cli.process import COMMAND
from tests.playground.expected import (
    API_KEY,
    EXPERT_ONLY,
    compute_repetition,
    decode_tokens,
    find_override_indices,
)

MAX_TOKENS = 24


@pytest.fixture
def run_command(server, capsys, monkeypatch):
    """Return a function that runs a command and returns its stdout, or its stderr if it fails."""
    monkeypatch.setenv("COUNTERPOINT_API_KEY", API_KEY)

    def run_command(name, *flags, stdin=b"", expected_status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        arguments = [name, "--url", server.url, "--max-tokens", str(MAX_TOKENS), *flags]
        assert main(arguments) == expected_status
        captured = capsys.readouterr()
        return captured.err if expected_status else captured.out

    return run_command


@pytest.fixture
def get_expected_text(oracle):
    def get_expected_text(prompt=PROMPT, **contrast):
        ids = oracle.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return decode_tokens(oracle, oracle.generate_token_ids(ids, MAX_TOKENS, **contrast))

    return get_expected_text


def test_generate_prints_the_oracles_text_and_nothing_else(run_command, get_expected_text):
    assert run_command("generate", PROMPT) == get_expected_text() + "\n"
    assert (
        run_command("generate", PROMPT, "--no-contrast") == get_expected_text(**EXPERT_ONLY) + "\n"
    )
    output = run_command("generate", "--alpha", "0.4", "--amateur-weight", "0.5", PROMPT)
    assert output == get_expected_text(alpha=0.4, amateur_weight=0.5) + "\n"


def test_stdin_must_be_utf8_and_may_have_a_bom_or_crlf(run_command, get_expected_text):
    for content in b"one\ntwo", b"one\ntwo\n", b"\xef\xbb\xbfone\r\ntwo\r\n":
        assert run_command("generate", stdin=content) == get_expected_text("one\ntwo") + "\n"
    assert "not UTF-8" in run_command(
        "generate", "-", stdin="one".encode("utf-16"), expected_status=1
    )


def test_chat_works_in_both_commands(run_command, get_expected_text, oracle):
    # The default `amateur_weight` for chat is 0.1.
    expected = get_expected_text(
        oracle.encode_chat([{"role": "user", "content": "hi"}]), amateur_weight=0.1
    )
    result = json.loads(run_command("generate", "hi", "--chat", "--json"))
    assert (result["text"], result["usage"]["completion_tokens"]) == (expected, MAX_TOKENS)
    assert (
        json.loads(run_command("compare", "hi", "--chat", "--json"))["results"][1]["text"]
        == expected
    )


def test_an_alpha_sweep_reports_the_oracles_texts_and_statistics(run_command, oracle):
    report = json.loads(run_command("compare", PROMPT, "--alpha", "0.02,0.5", "--json"))
    prompt = oracle.tokenizer.encode(PROMPT)
    contrasts = EXPERT_ONLY, {"alpha": 0.02}, {"alpha": 0.5}
    for result, contrast in zip(report["results"], contrasts, strict=True):
        output = oracle.generate_token_ids(prompt, MAX_TOKENS, **contrast)
        assert result["text"] == decode_tokens(oracle, output)
        assert result["overrides"] == len(find_override_indices(oracle, prompt, output))
        assert result["repetition"] == pytest.approx(compute_repetition(output), abs=1e-4)


def test_compare_samples_every_result_with_the_reported_seed(run_command):
    report = json.loads(
        run_command("compare", PROMPT, "--preset=creative", "--alpha=.1,.1", "--json")
    )
    output = run_command("generate", PROMPT, "--preset=creative", f"--seed={report['seed']}")
    assert report["results"][1]["text"] == report["results"][2]["text"] == output[:-1]


def test_compare_prints_plain_text_to_a_pipe(run_command, get_expected_text):
    output = re.sub(r" \(\d+% repeated, .* tokens/s\)", "", run_command("compare", PROMPT))
    expert_only, contrastive = get_expected_text(**EXPERT_ONLY), get_expected_text()
    assert output == f"== Expert alone\n{expert_only}\n\n== With contrast\n{contrastive}\n"


def test_terminal_output_has_columns_and_no_control_characters(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert re.search("Expert alone.*│.*With contrast", run_command("compare", PROMPT))
    output = run_command("generate", "a\x1b[2Jb")
    assert output.startswith("a\ufffd[2Jb")
    assert "\x1b" not in output


@pytest.mark.parametrize("name", ["generate", "compare"])
def test_an_error_is_one_line_that_names_the_cause(run_command, server, name):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        for flags, expected_message in [
            (["--max-tokens", "5000"], "maximum context length"),
            (["--temperature", "nan"], "temperature"),
            (["--api-key", "wrong"], "--api-key"),
            (["--api-key", "[wrong"], "JSON list"),
            (["--expert", "other"], "--expert is for loading"),
            (["--url", f"127.0.0.1:{unlistening_socket.getsockname()[1]}"], "check --url"),
        ]:
            [message] = run_command(name, PROMPT, *flags, expected_status=1).splitlines()
            assert expected_message in message


@pytest.mark.parametrize(
    "keys", [f"{API_KEY}, other", f"\r\n{API_KEY}\r\n", f'["{API_KEY}", "other"]']
)
def test_the_api_key_environment_variable_may_list_several_keys(
    run_command, get_expected_text, monkeypatch, keys
):
    monkeypatch.setenv("COUNTERPOINT_API_KEY", keys)
    assert run_command("generate", PROMPT) == get_expected_text() + "\n"


def test_without_a_url_the_commands_load_the_models_and_open_no_port(
    model_flags, get_expected_text, capsys, monkeypatch
):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("A port was opened."))
    flags = [*model_flags, "--max-tokens", str(MAX_TOKENS), PROMPT]
    assert main(["generate", *flags]) == 0
    assert capsys.readouterr().out == get_expected_text() + "\n"

    assert main(["compare", "--json", *flags]) == 0
    texts = [result["text"] for result in json.loads(capsys.readouterr().out)["results"]]
    assert texts == [get_expected_text(**EXPERT_ONLY), get_expected_text()]

    assert main(["compare", *flags, "--max-tokens", "5000"]) == 1
    assert "maximum context length" in capsys.readouterr().err


def test_a_closed_pipe_exits_with_status_141_and_no_error(server):
    flags = "generate", PROMPT, "--url", server.url, "--api-key", API_KEY
    with subprocess.Popen([*COMMAND, *flags], stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
