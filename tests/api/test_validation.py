"""Request validation: the inputs that are accepted, and the errors for those that are not."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterpoint.entrypoints.http.json_body import MAX_BODY_BYTES
from counterpoint.entrypoints.http.openai.chat import ChatRequest
from counterpoint.entrypoints.http.openai.completions import CompletionRequest
from tests.api.harness import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    PROMPT,
    assert_error_response,
    parse_sse_events,
)
from tests.tiny import MAX_MODEL_LEN

VOCAB_SIZE = 49152
TERM = {"model": "expert", "weight": -1}
AUDIO_PART = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}


def create_message_fields(content, role="user", **extra_fields):
    return {"messages": [{"role": role, "content": content, **extra_fields}]}


def create_schema_fields(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def create_tool(name="f"):
    return {"type": "function", "function": {"name": name}}


def create_term_fields(**fields):
    return {"contrastive": {"terms": [TERM | fields]}}


# Each case is (request fields, the expected `param`, part of the expected message).
# `SHARED_CASES` apply to both completions and chat.
SHARED_CASES = [
    ({"temperature": -1}, "temperature", "greater than or equal to 0"),
    ({"temperature": "1"}, "temperature", "number"),
    ({"temperature": 10**400}, "temperature", "should"),
    ({"temperature": float("nan")}, "temperature", "finite"),
    ({"top_p": float("inf")}, "top_p", "finite"),
    ({"top_k": -2}, "top_k", "-1"),
    ({"n": 10**5}, "n", "128"),
    ({"n": 0}, "n", "1"),
    ({"max_tokens": -1}, "max_tokens", "0"),
    ({"min_tokens": 5}, "min_tokens", "max_tokens"),
    ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    ({"preset": "wild"}, "preset", "'creative'"),
    ({"stop": [""]}, "stop[0]", "at least 1 character"),
    ({"stop": ""}, "stop", "at least 1 character"),
    ({"stop": ["a"] * 65}, "stop", "64"),
    ({"stop": ["a\ud83d"]}, "stop[0]", "surrogate"),
    ({"cache_salt": "\udc00"}, "cache_salt", "surrogate"),
    ({"\ud83d": 1}, "\ud83d", "surrogate"),
    ({"stop_token_ids": [-1]}, "stop_token_ids[0]", "0"),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", str(VOCAB_SIZE - 1)),
    ({"logit_bias": {"-1": 1}}, "logit_bias", "token ids"),
    ({"logit_bias": {"word": 1}}, "logit_bias", "token ids"),
    ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias", str(VOCAB_SIZE - 1)),
    ({"logit_bias": {"5": 101}}, "logit_bias.5", "100"),
    ({"temperature_schedule": [[0, 1]], "max_tokens": None}, "temperature_schedule", "max_tokens"),
    ({"temperature_schedule": [[0.5, 1], [0.2, 1]]}, "temperature_schedule", "ascending"),
    ({"temperature_schedule": [[2, 1]]}, "temperature_schedule[0][0]", "1"),
    ({"temperature_schedule": [[0]]}, "temperature_schedule[0][1]", "required"),
    ({"contrastive": "yes"}, "contrastive", "an object or be a valid boolean"),
    ({"contrastive": {"aplha": 0.1}}, "contrastive.aplha", "not a known field"),
    ({"contrastive": {"alpha": 1.5}}, "contrastive.alpha", "1"),
    ({"contrastive": {"alpha": float("nan")}}, "contrastive.alpha", "finite"),
    ({"contrastive": {"base_weight": 0}}, "contrastive.base_weight", "greater than 0"),
    ({"contrastive": {"amateur_weight": 1e39}}, "contrastive.amateur_weight", "100"),
    ({"contrastive": {"amateur_temperature": 0}}, "contrastive.amateur_temperature", "0"),
    ({"contrastive": True, "model": "tiny/pair:expert"}, "contrastive", "'tiny/pair'"),
    ({"contrastive": {"explain": 21}}, "contrastive.explain", "20"),
    ({"contrastive": {"terms": [TERM] * 5}}, "contrastive.terms", "4"),
    ({"contrastive": {"terms": [{"weight": 1}]}}, "contrastive.terms[0].model", "required"),
    (create_term_fields(model="toxic"), "contrastive.terms[0].model", "amateur, expert"),
    (create_term_fields(wieght=1), "contrastive.terms[0].wieght", "not a known field"),
    (create_term_fields(weight=float("inf")), "contrastive.terms[0].weight", "finite"),
    (create_term_fields(prompt=[VOCAB_SIZE]), "contrastive.terms[0].prompt", str(VOCAB_SIZE - 1)),
    (create_term_fields(prompt=[]), "contrastive.terms[0].prompt", "at least one token"),
    (
        create_term_fields(prompt="a", **create_message_fields("a")),
        "contrastive.terms[0]",
        "not both",
    ),
    ({"num_beams": 17}, "num_beams", "16"),
    ({"num_beams": 2, "n": 3}, "n", "num_beams"),
    ({"num_beams": 2, "temperature": 1}, "temperature", "beam search"),
    ({"num_beams": 2, "preset": "code"}, "preset", "beam search"),
    ({"num_beams": 2, "temperature_schedule": [[0, 1]]}, "temperature_schedule", "beam search"),
    ({"num_beams": 2, "contrastive": {"explain": 1}}, "contrastive.explain", "beam search"),
    ({"length_penalty": 2}, "length_penalty", "num_beams"),
    ({"response_format": {"type": "xml"}}, "response_format.type", "'json_schema'"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (
        create_schema_fields({"type": "array", "uniqueItems": True}),
        "response_format",
        "uniqueItems",
    ),
    (
        create_schema_fields({"uniqueItems": True, "x-guidance": {"lenient": True}}),
        "response_format",
        "unique",
    ),
    (create_schema_fields({"$ref": "#/nowhere"}), "response_format", "nowhere"),
    (create_schema_fields({"$ref": "#"}), "response_format", "no text can match"),
    (create_schema_fields({"description": "a" * 10**5}), "response_format", "100000 characters"),
    (
        create_schema_fields({"const": "\ud83d"}),
        "response_format.json_schema.schema.const",
        "surrogate",
    ),
    ({"regex": "a", **create_schema_fields({})}, "regex", "choose one"),
    ({"regex": "a", "min_tokens": 1}, "min_tokens", "regex"),
    ({"regex": "a", "ignore_eos": True}, "ignore_eos", "regex"),
    ({"num_beams": 2, **create_schema_fields({})}, "num_beams", "response_format"),
    ({"reasoning_effort": "high"}, "reasoning_effort", "not supported"),
    ({"regex": "(a"}, "regex", "unclosed group"),
    ({"regex": "(?<=a)b"}, "regex", "look-around"),
    ({"best_of": 3}, "best_of", "not supported"),
    ({"guided_json": {"type": "object"}}, "guided_json", "not supported"),
    ({"suffix": "end"}, "suffix", "not supported"),
]
COMPLETION_CASES = [
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": 5}, "prompt", "string"),
    ({"prompt": []}, "prompt", "at least one token"),
    ({"prompt": [[]]}, "prompt", "at least one token"),
    ({"prompt": [5, -1]}, "prompt[1]", "greater than or equal to 0"),
    ({"prompt": [[5], [VOCAB_SIZE]]}, "prompt", str(VOCAB_SIZE - 1)),
    ({"prompt": [5, "a"]}, "prompt[1]", "integer"),
    ({"prompt": "a\ud83d"}, "prompt", "surrogate"),
    ({"prompt": ["a"] * 10**4}, "prompt", "576"),
    ({"logprobs": 10**6}, "logprobs", "20"),
    ({"prompt": ["a"] * 4, "n": 128, "max_tokens": 100, "logprobs": 20}, "logprobs", "1000000"),
    ({"prompt": [[5] * 100] * 4, "n": 128, "echo": True, "logprobs": 20}, "logprobs", "1000000"),
    ({"tools": [create_tool()]}, "tools", "not supported"),
]
CHAT_CASES = [
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": ["hello"]}, "messages[0]", "an object"),
    (create_message_fields(None), "messages[0]", "content"),
    (create_message_fields([IMAGE_PART]), "messages[0].content[0].type", "'text'"),
    (create_message_fields("a\ud83d"), "messages[0].content", "surrogate"),
    (create_message_fields([AUDIO_PART]), "messages[0].content[0].type", "'text'"),
    (create_message_fields("a", "function"), "messages[0].role", "'tool'"),
    (
        create_message_fields("a", "assistant", tool_calls=[{}]),
        "messages[0].tool_calls[0].id",
        "required",
    ),
    ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
    ({"tools": [create_tool(name="a b")]}, "tools[0].function.name", "pattern"),
    ({"tools": [create_tool(), create_tool()]}, "tools", "unique name"),
    ({"tool_choice": "required"}, "tool_choice", "no tools"),
    (
        {"tools": [create_tool()], "tool_choice": create_tool(name="g")},
        "tool_choice",
        "one of the tools",
    ),
    ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs", "20"),
    ({"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
]
INVALID_REQUESTS = [(COMPLETIONS_PATH, *case) for case in SHARED_CASES + COMPLETION_CASES]
INVALID_REQUESTS += [(CHAT_PATH, *case) for case in SHARED_CASES + CHAT_CASES]


@pytest.fixture
def server_with_failing_engine(contrastive_server, monkeypatch):
    """A server on which any request that reaches the engine gets status 500."""
    monkeypatch.setattr("counterpoint.engine.engine.Engine.add_requests", None)
    return contrastive_server


@pytest.mark.parametrize(("path", "fields", "param", "expected_message"), INVALID_REQUESTS)
def test_an_error_names_the_invalid_field_and_its_constraint(
    server_with_failing_engine, path, fields, param, expected_message
):
    error = assert_error_response(server_with_failing_engine.post(path, **fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(param) or param == "prompt"
    assert expected_message in error["message"]


def test_concurrent_invalid_requests_do_not_change_a_valid_one(contrastive_server):
    expected_text = contrastive_server.generate_text(max_tokens=100)
    with ThreadPoolExecutor(1) as pool:
        invalid_responses = pool.submit(
            lambda: [
                contrastive_server.post(path, **fields) for path, fields, *_ in INVALID_REQUESTS
            ]
        )
        while not invalid_responses.done():
            assert contrastive_server.generate_text(max_tokens=100) == expected_text
    assert {response.status_code for response in invalid_responses.result()} == {400}


@pytest.mark.parametrize(
    ("path", "schema"), [(COMPLETIONS_PATH, CompletionRequest), (CHAT_PATH, ChatRequest)]
)
def test_null_means_omitted(contrastive_server, path, schema):
    optional_names = [
        name for name, field in schema.model_fields.items() if not field.is_required()
    ]
    explicit_fields = {"seed": 0, "max_tokens": 4}
    nulls = dict.fromkeys([*optional_names, "tools", "suffix", "response_format"]) | explicit_fields
    expected = contrastive_server.post(path, **explicit_fields).json()["choices"]
    assert contrastive_server.post(path, **nulls).json()["choices"] == expected
    nulls["contrastive"] = dict.fromkeys(["alpha", "base_weight", "amateur_weight", "terms"])
    assert contrastive_server.post(path, **nulls).json()["choices"] == expected


def test_fields_that_cannot_change_the_output_are_ignored(contrastive_server):
    noop_fields = {"user": "x", "store": True, "made_up": [1], "tools": [], "tool_choice": "auto"}
    noop_fields |= {"response_format": {"type": "text"}, "best_of": 2, "n": 2, "num_beams": 1}
    assert contrastive_server.post(CHAT_PATH, **noop_fields).status_code == 200


@pytest.mark.parametrize(
    ("prompt_length", "max_tokens"),
    [(MAX_MODEL_LEN - 1, 1), (MAX_MODEL_LEN - 1, None), (MAX_MODEL_LEN, 0)],
)
def test_a_request_may_fill_the_context(contrastive_server, prompt_length, max_tokens):
    assert (
        contrastive_server.create_completion([500] * prompt_length, max_tokens).usage.total_tokens
        == MAX_MODEL_LEN
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt_length", "max_tokens", "total_tokens"),
    [
        (MAX_MODEL_LEN - 1, 2, MAX_MODEL_LEN + 1),
        (MAX_MODEL_LEN, None, MAX_MODEL_LEN + 1),
        (MAX_MODEL_LEN + 1, 0, MAX_MODEL_LEN + 1),
        (1, 10**6, 10**6 + 1),
    ],
)
def test_a_context_length_error_states_the_limit_and_the_required_tokens(
    server_with_failing_engine, prompt_length, max_tokens, total_tokens, stream
):
    error = assert_error_response(
        server_with_failing_engine.post(
            COMPLETIONS_PATH, prompt=[5] * prompt_length, max_tokens=max_tokens, stream=stream
        )
    )
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(
        f"This model's maximum context length is {MAX_MODEL_LEN} tokens"
    )
    assert f"{total_tokens} tokens" in error["message"]
    assert error["code"] in error["message"]


def test_a_request_that_fits_the_context_but_not_the_kv_cache_is_rejected(expert_only_server):
    error = assert_error_response(
        expert_only_server.post(COMPLETIONS_PATH, prompt=[5] * 90, max_tokens=20)
    )
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
def test_a_text_far_longer_than_the_context_is_not_tokenized(
    server_with_failing_engine, monkeypatch, path
):
    monkeypatch.setattr(server_with_failing_engine.llm.model.tokenizer, "encode", None)
    text = "word " * 10**5
    error = assert_error_response(
        server_with_failing_engine.post(path, prompt=text, **create_message_fields(text))
    )
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("fields", [{"num_beams": 2}, create_term_fields()], ids=["beams", "terms"])
def test_sequences_that_fit_the_kv_cache_alone_but_not_together_are_rejected(
    expert_only_server, fields
):
    error = assert_error_response(
        expert_only_server.post(COMPLETIONS_PATH, prompt=[5] * 10, max_tokens=60, **fields)
    )
    assert error["code"] == "context_length_exceeded"
    # The two sequences each get half of the 96-token KV cache.
    assert error["message"].startswith("This model's maximum context length is 48 tokens when")
    response = expert_only_server.post(
        COMPLETIONS_PATH, prompt=[5] * 10, max_tokens=38, ignore_eos=True, **fields
    )
    assert response.json()["usage"]["total_tokens"] == 48


def test_the_default_max_tokens_of_chat_is_reduced_to_the_logprob_entry_limit(
    contrastive_server, monkeypatch
):
    monkeypatch.setattr("counterpoint.frontend.request_builder.MAX_LOGPROB_ENTRIES", 60)
    # 60 entries allow 6 tokens for each of 2 choices, at 5 entries per token.
    fields = {"n": 2, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
    assert (
        contrastive_server.post(CHAT_PATH, max_tokens=None, **fields).json()["usage"][
            "completion_tokens"
        ]
        == 12
    )
    assert (
        assert_error_response(contrastive_server.post(CHAT_PATH, max_tokens=7, **fields))["param"]
        == "logprobs"
    )


def test_a_grammar_that_exceeds_its_limits_during_generation_is_a_client_error(contrastive_server):
    before, regex = contrastive_server.get_metrics(), "((a{1000}){1000}){1000}"
    error = assert_error_response(
        contrastive_server.post(COMPLETIONS_PATH, regex=regex, max_tokens=100)
    )
    assert "too complex" in error["message"]
    streamed_response = contrastive_server.post(
        COMPLETIONS_PATH, regex=regex, max_tokens=100, stream=True
    )
    assert parse_sse_events(streamed_response)[-1]["error"] == error
    metric_increases = contrastive_server.get_metrics() - before
    assert (
        metric_increases["request_failure_total grammar"],
        metric_increases["request_failure_total error"],
    ) == (
        2,
        0,
    )


def test_the_prompt_of_a_term_must_fit_the_context(server_with_failing_engine):
    error = assert_error_response(
        server_with_failing_engine.post(
            COMPLETIONS_PATH, **create_term_fields(prompt=[5] * MAX_MODEL_LEN)
        )
    )
    assert (error["param"], error["code"]) == ("contrastive.terms", "context_length_exceeded")


def test_an_empty_prompt_needs_a_bos_token(expert_only_server):
    assert (
        "BOS"
        in assert_error_response(expert_only_server.post(COMPLETIONS_PATH, prompt=""))["message"]
    )


def test_chat_needs_a_template(expert_only_server):
    assert "--chat-template" in assert_error_response(expert_only_server.post(CHAT_PATH))["message"]


def test_more_choices_than_the_capacity_are_a_400_and_not_a_429(expert_only_server):
    assert (
        "limit is 4"
        in assert_error_response(expert_only_server.post(COMPLETIONS_PATH, n=5))["message"]
    )


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH, "/tokenize"])
def test_an_unknown_model_is_not_found(server_with_failing_engine, path):
    error = assert_error_response(server_with_failing_engine.post(path, model="gpt-4"), 404)
    assert (error["code"], "tiny/pair" in error["message"]) == ("model_not_found", True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"{'prompt': 'a'}", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'["a"]', "JSON object"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p should be a finite number"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "64 levels"),
        (b"[" * 10**5, "64 levels"),
        (b'{"a": [' + b"[]," * 200_000 + b"[]]}", "200000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_body_is_rejected_with_its_cause(server_with_failing_engine, body, cause):
    response = server_with_failing_engine.http.post(COMPLETIONS_PATH, content=body)
    assert cause in assert_error_response(response)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_with_a_form_content_type_or_a_byte_order_mark_is_accepted(
    contrastive_server, encoding
):
    body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode(encoding)
    form_headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (
        contrastive_server.http.post(
            COMPLETIONS_PATH, content=body, headers=form_headers
        ).status_code
        == 200
    )


def test_a_browser_must_send_the_json_content_type(contrastive_server):
    browser_headers = {"origin": contrastive_server.url}
    response = contrastive_server.http.post(
        COMPLETIONS_PATH, content='{"prompt": "a"}', headers=browser_headers
    )
    assert "Content-Type" in assert_error_response(response)["message"]
    assert (
        contrastive_server.http.post(
            COMPLETIONS_PATH, json={"prompt": "a"}, headers=browser_headers
        ).status_code
        == 200
    )


def test_a_body_declared_too_large_is_rejected_before_it_is_sent(server_with_failing_engine):
    with server_with_failing_engine.send_raw_request(
        COMPLETIONS_PATH, b"", content_length=MAX_BODY_BYTES + 1
    ) as connection:
        assert connection.recv(1024).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_is_rejected_once_past_the_limit(server_with_failing_engine):
    response = server_with_failing_engine.http.post(
        COMPLETIONS_PATH, content=(b" " * 2**20 for _ in range(9))
    )
    assert str(MAX_BODY_BYTES) in assert_error_response(response, 413)["message"]


def test_an_incomplete_upload_times_out(server_with_failing_engine, monkeypatch):
    monkeypatch.setattr("counterpoint.entrypoints.http.json_route.UPLOAD_TIMEOUT_SECONDS", 0.01)
    with server_with_failing_engine.send_raw_request(
        COMPLETIONS_PATH, b"{", content_length=100
    ) as connection:
        assert connection.recv(1024).startswith(b"HTTP/1.1 408")


def test_a_wrong_path_or_method_has_the_error_shape(server_with_failing_engine):
    assert (
        "/v1/embeddings"
        in assert_error_response(server_with_failing_engine.http.post("/v1/embeddings"), 404)[
            "message"
        ]
    )
    assert (
        "GET"
        in assert_error_response(server_with_failing_engine.http.get(COMPLETIONS_PATH), 405)[
            "message"
        ]
    )
