"""`counterpoint run-batch` on tiny models."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from counterpoint.entrypoints.batch import runner
from counterpoint.entrypoints.batch.output_file import open_batch_output
from counterpoint.entrypoints.cli.main import main
from tests.api.harness import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    MESSAGES,
    PROMPT,
    TIMEOUT_SECONDS,
    run_server,
    save_model,
    wait_until,
)
from tests.cli.process import COMMAND
from tests.text.samples import create_llama_tokenizer

INPUT_PATH, OUTPUT_PATH = Path("input.jsonl"), Path("output.jsonl")
FILE_FLAGS = ["-i", str(INPUT_PATH), "-o", str(OUTPUT_PATH)]
BODY = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("models"), create_llama_tokenizer()
    save_model(directory / "expert", tokenizer, "llama", seed=0)
    save_model(directory / "amateur", tokenizer, "gpt2", seed=1)
    flags = [f"--expert={directory / 'expert'}", f"--amateur={directory / 'amateur'}"]
    return [*flags, "--kv-cache-tokens=1024", "--speculation=off"]


@pytest.fixture
def run_batch(model_flags, tmp_path, monkeypatch):
    """Return a function that runs the command in this process and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    return lambda *flags: main(["run-batch", *FILE_FLAGS, *model_flags, *flags])


def format_request(custom_id, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": COMPLETIONS_PATH, "body": BODY}
    return json.dumps(request | fields, ensure_ascii=False).encode()


def write_requests(num_requests, **fields):
    """Write the input file, and return its sorted `custom_id`s."""
    custom_ids = [f"request-{index:04}" for index in range(num_requests)]
    lines = [format_request(custom_id, **fields) for custom_id in custom_ids]
    INPUT_PATH.write_bytes(b"\n".join(lines) + b"\n")
    return custom_ids


def read_results():
    return [json.loads(line) for line in OUTPUT_PATH.read_text().splitlines()]


def assert_each_request_succeeded_once(custom_ids):
    results = read_results()
    assert sorted(result["custom_id"] for result in results) == custom_ids
    assert [result for result in results if result["error"]] == []


def test_batch_responses_equal_server_responses(run_batch, model_flags):
    requests = {
        "greedy": (COMPLETIONS_PATH, BODY | {"max_tokens": 24}),
        "expert": (COMPLETIONS_PATH, BODY | {"contrastive": False, "logprobs": 2}),
        "sampled": (COMPLETIONS_PATH, BODY | {"temperature": 1, "seed": 7, "n": 3}),
        "beams": (COMPLETIONS_PATH, BODY | {"num_beams": 2}),
        "chat": (CHAT_PATH, {"messages": MESSAGES, "max_tokens": 24, "temperature": 0}),
        "too long": (COMPLETIONS_PATH, BODY | {"max_tokens": 5000}),
        "NaN": (COMPLETIONS_PATH, BODY | {"temperature": float("nan")}),
        "unknown model": (COMPLETIONS_PATH, BODY | {"model": "gpt-4o"}),
    }
    lines = [format_request(name, url=url, body=body) for name, (url, body) in requests.items()]
    INPUT_PATH.write_bytes(b"\n".join(lines))
    assert run_batch() == 0

    results = read_results()
    assert len({result["id"] for result in results}) == len(results) == len(requests)
    with run_server(*model_flags) as server:
        for result in results:
            url, body = requests[result["custom_id"]]
            expected = server.http.post(url, content=json.dumps(body))
            assert result.keys() == {"id", "custom_id", "response", "error"}
            assert result["response"]["status_code"] == expected.status_code
            assert (result["error"] is None) == expected.is_success
            for key in "object", "model", "choices", "error":
                assert result["response"]["body"].get(key) == expected.json().get(key)


def test_each_invalid_line_gets_an_error_result_and_the_others_run(run_batch):
    surrogate_line = format_request("surrogate", body={"prompt": "?"}).replace(b"?", b"\\ud83d")
    # Each case is the line, the `custom_id` of its result, and a pattern for its error message.
    cases = [
        (b'{"custom_id": "a",', None, "one JSON object on each line"),
        (b"[" * 100_000, None, "one JSON object|nested"),
        (b'["a"]', None, "one JSON object"),
        (format_request("é").decode().encode("latin-1"), None, "UTF-8"),
        (format_request(None), None, "custom_id should be a non-empty string"),
        (format_request(7), None, "custom_id should be a non-empty string"),
        (format_request("first"), "first", "line 1 has the same"),
        (format_request("get", method="GET"), "get", "POST"),
        (format_request("no url", url=None), "no url", "url should be"),
        (format_request("embeddings", url="/v1/embeddings"), "embeddings", "/v1/embeddings"),
        (format_request("no body", body=None), "no body", "body should be"),
        (format_request("stream", body=BODY | {"stream": True}), "stream", "stream is not"),
        (format_request("top_p", body=BODY | {"top_p": 2}), "top_p", "top_p"),
        (surrogate_line, "surrogate", "surrogate"),
        (b'{"custom_id": "\\ud83d"}', "\ud83d", "url should be"),
    ]
    invalid_lines = [line for line, _, _ in cases]
    lines = [format_request("first"), b"", *invalid_lines, format_request("last")]
    INPUT_PATH.write_bytes(b"\n".join(lines))
    assert run_batch() == 0

    results = read_results()
    assert len(results) == len(cases) + 2
    assert {result["custom_id"] for result in results if not result["error"]} == {"first", "last"}
    results_by_line = {result["error"]["line"]: result for result in results if result["error"]}
    for line_number, (_, custom_id, pattern) in enumerate(cases, start=3):
        assert results_by_line[line_number]["custom_id"] == custom_id
        assert re.search(pattern, results_by_line[line_number]["error"]["message"])


def test_boms_line_endings_blank_lines_and_pipes_do_not_change_the_input(run_batch):
    lines = [format_request("café"), format_request("one\u2028line")]
    INPUT_PATH.write_bytes(b"\xef\xbb\xbf" + b"\r\n \r\n".join(lines) + b"\r\n\r\n")
    assert run_batch() == 0
    assert_each_request_succeeded_once(["café", "one\u2028line"])
    content = OUTPUT_PATH.read_bytes()

    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"\n".join(lines))
    os.close(write_descriptor)
    assert run_batch("-i", f"/dev/fd/{read_descriptor}") == 0
    os.close(read_descriptor)
    assert OUTPUT_PATH.read_bytes() == content


def test_the_requests_in_flight_equal_the_engines_capacity(run_batch, monkeypatch):
    in_flight_counts, create_response = [0], runner.create_response

    async def count_in_flight(*arguments):
        in_flight_counts.append(in_flight_counts[-1] + 1)
        response = await create_response(*arguments)
        in_flight_counts.append(in_flight_counts[-1] - 1)
        return response

    monkeypatch.setattr(runner, "create_response", count_in_flight)
    custom_ids = write_requests(20, body=BODY | {"n": 2})
    assert run_batch("--max-batch=4", "--max-queue=2") == 0
    assert max(in_flight_counts) == 6
    assert_each_request_succeeded_once(custom_ids)


def test_an_unexpected_exception_fails_only_its_request(run_batch, monkeypatch):
    create_response = runner.create_response

    async def fail_on_chat(llm, url, body):
        if url == CHAT_PATH:
            raise ZeroDivisionError
        return await create_response(llm, url, body)

    monkeypatch.setattr(runner, "create_response", fail_on_chat)
    INPUT_PATH.write_bytes(format_request("a", url=CHAT_PATH) + b"\n" + format_request("b"))
    assert run_batch() == 0
    statuses = {result["custom_id"]: result["response"]["status_code"] for result in read_results()}
    assert statuses == {"a": 500, "b": 200}


def test_an_output_truncated_at_any_byte_resumes(tmp_path):
    path = tmp_path / "output.jsonl"

    def append_missing_results():
        with open_batch_output(path, "digest", num_requests=2) as output:
            for index in range(2):
                if not output.has_result(index):
                    output.append_result(index, f"é{index}", {"status_code": 200}, None)

    append_missing_results()
    expected = path.read_bytes()
    assert expected.count(b"\n") == 2
    for size in range(len(expected) + 1):
        path.write_bytes(expected[:size])
        append_missing_results()
        assert path.read_bytes() == expected


@pytest.mark.parametrize("interruption", ["SIGINT", "SIGKILL", "engine crash"])
def test_an_interrupted_run_resumes(run_batch, model_flags, capsys, interruption):
    custom_ids = write_requests(200, body=BODY | {"max_tokens": 16, "ignore_eos": True})
    command = [*COMMAND, "run-batch", *FILE_FLAGS, *model_flags, "--max-batch=1", "--max-queue=4"]
    if interruption == "engine crash":
        command.append("--engine-process")
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: OUTPUT_PATH.exists() and OUTPUT_PATH.stat().st_size > 0)
            process.suspend()
            assert run_batch() == 1
            assert "Another run-batch process" in capsys.readouterr().err
            if interruption == "engine crash":
                process.children()[0].kill()
            else:
                process.send_signal(signal.Signals[interruption])
            process.resume()
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode == {"SIGINT": 130, "SIGKILL": -9, "engine crash": 1}[interruption]
    assert "Traceback" not in stderr
    partial_content = OUTPUT_PATH.read_bytes()
    assert partial_content.count(b"\n") < len(custom_ids)

    assert run_batch() == 0
    assert OUTPUT_PATH.read_bytes().startswith(partial_content)
    assert_each_request_succeeded_once(custom_ids)


def test_an_output_from_a_different_input_or_model_flags_is_not_modified(run_batch, capsys):
    write_requests(2)
    assert run_batch() == 0
    content = OUTPUT_PATH.read_bytes()[:-20]
    OUTPUT_PATH.write_bytes(content)
    assert run_batch("--alpha=0.5") == 1
    write_requests(2, body=BODY | {"prompt": "Another prompt"})
    assert run_batch() == 1
    assert capsys.readouterr().err.count("line 1, is not a result of this input") == 2
    assert OUTPUT_PATH.read_bytes() == content


@pytest.mark.parametrize(
    "content", [b"notes", b"\xff\n", b"[1]\n", b'{"id": 1}\n', b'{"id": "batch_req_abc", "cus']
)
def test_an_unrelated_file_is_not_modified(run_batch, content):
    write_requests(1)
    OUTPUT_PATH.write_bytes(content)
    assert run_batch() == 1
    assert OUTPUT_PATH.read_bytes() == content


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["-o", "input.jsonl"], "is the input file"),
        (["-o", "link.jsonl"], "is the input file"),
        (["-o", "."], "should be a regular file"),
        (["-o", "input.jsonl/output.jsonl"], "Cannot write"),
        (["-i", "missing.jsonl"], "Cannot read missing.jsonl"),
    ],
)
def test_an_invalid_path_is_rejected(run_batch, capsys, flags, expected_message):
    write_requests(1)
    content = INPUT_PATH.read_bytes()
    Path("link.jsonl").hardlink_to(INPUT_PATH)
    assert run_batch(*flags) == 1
    assert expected_message in capsys.readouterr().err
    assert INPUT_PATH.read_bytes() == content
    assert not OUTPUT_PATH.exists()
