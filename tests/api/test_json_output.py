"""A response whose `finish_reason` is "stop" satisfies its JSON schema."""

import json

import pytest

from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, parse_sse_events

LARGE_INTEGER = 1234567890123456789
SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"const": LARGE_INTEGER},
        "count": {"type": "integer", "minimum": 2**63 - 2, "maximum": 2**63 - 1},
    },
    "required": ["id", "count"],
    "additionalProperties": False,
}
VALID_VALUES = [
    {"id": LARGE_INTEGER, "count": 2**63 - 2},
    {"id": LARGE_INTEGER, "count": 2**63 - 1},
]
JSON_FIELDS = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "max_tokens": 200,
}


def test_large_integers_are_exact_in_content(long_context_server, oracle):
    unmatched_stops = {"stop": "#", "stop_token_ids": [oracle.tokenizer.eos_token_id]}
    response = long_context_server.post(CHAT_PATH, **JSON_FIELDS, **unmatched_stops)
    [choice] = response.json()["choices"]
    assert json.loads(choice["message"]["content"]) in VALID_VALUES
    assert choice["finish_reason"] == "stop"


def test_large_integers_are_exact_in_tool_arguments(long_context_server):
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = long_context_server.post(CHAT_PATH, max_tokens=200, **fields).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) in VALID_VALUES


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
@pytest.mark.parametrize("field", ["stop", "stop_token_ids"])
def test_json_that_a_stop_truncates_finishes_with_length(long_context_server, oracle, path, field):
    # Every valid output contains "5", in `LARGE_INTEGER`.
    fields = JSON_FIELDS | {field: "5" if field == "stop" else oracle.tokenizer.encode("5")}
    assert (
        long_context_server.post(path, **fields).json()["choices"][0]["finish_reason"] == "length"
    )
    last_chunk = parse_sse_events(long_context_server.post(path, stream=True, **fields))[-1]
    assert last_chunk["choices"][0]["finish_reason"] == "length"
