"""Whole-valued floats in integer fields, and the size limit on tokenized text."""

import json

import pytest

from counterpoint.errors import RequestError
from counterpoint.frontend.text_limit import check_text_size
from counterpoint.params.validation import MAX_VALUES
from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, assert_error_response

INTEGER_FIELDS = {"max_tokens": 8, "min_tokens": 1, "n": 2, "top_k": 5, "seed": 3, "num_beams": 1}
LONG_TEXT = "é" * (2**19 + 1)  # 2 bytes over the 1 MiB limit in UTF-8


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS_PATH, {"prompt": [5, 6], "logprobs": 1, "stop_token_ids": [7]}),
        (COMPLETIONS_PATH, {"prompt": [[5], [6]], "contrastive": {"explain": 2}}),
        (CHAT_PATH, {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 3}),
        (CHAT_PATH, {"contrastive": {"terms": [{"model": "expert", "weight": 1, "prompt": [5]}]}}),
    ],
)
def test_whole_valued_floats_give_the_same_response_as_integers(contrastive_server, path, fields):
    integer_fields = INTEGER_FIELDS | fields
    float_fields = json.loads(json.dumps(integer_fields), parse_int=float)
    expected = contrastive_server.post(path, **integer_fields).json()["choices"]
    assert contrastive_server.post(path, **float_fields).json()["choices"] == expected


@pytest.mark.parametrize(
    ("fields", "expected_param"),
    [
        ({"max_tokens": 8.5}, "max_tokens"),
        ({"max_tokens": "8"}, "max_tokens"),
        ({"stream": 1.0}, "stream"),
        ({"prompt": [5.0, 8.5]}, "prompt[1]"),
    ],
)
def test_other_values_are_not_coerced(contrastive_server, fields, expected_param):
    assert (
        assert_error_response(contrastive_server.post(COMPLETIONS_PATH, **fields))["param"]
        == expected_param
    )


def test_float_token_ids_do_not_count_towards_the_limit_on_json_values(contrastive_server, oracle):
    [token_id] = oracle.tokenizer.encode("a")
    response = contrastive_server.post("/detokenize", tokens=[float(token_id)] * (MAX_VALUES + 1))
    assert response.json() == {"prompt": "a" * (MAX_VALUES + 1)}


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_tokenize_rejects_text_over_the_limit(contrastive_server, field):
    value = LONG_TEXT if field == "prompt" else [{"role": "user", "content": LONG_TEXT}]
    error = assert_error_response(contrastive_server.post("/tokenize", **{field: value}))
    assert error["param"] == field
    assert "1048576 bytes" in error["message"]


def test_detokenize_rejects_output_over_the_limit(contrastive_server, oracle):
    tokens = oracle.tokenizer.encode("<|endoftext|>") * 100_000
    assert (
        "1048576 bytes"
        in assert_error_response(contrastive_server.post("/detokenize", tokens=tokens))["message"]
    )


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
def test_generation_rejects_text_over_the_limit_even_if_it_might_fit_the_context(
    contrastive_server, monkeypatch, path
):
    # Simulate a long context, in which the estimated token count would not reject the text first.
    monkeypatch.setattr(
        contrastive_server.llm.model.tokenizer.vocabulary, "estimate_min_tokens", lambda text: 0
    )
    messages = [{"role": "user", "content": LONG_TEXT}]
    error = assert_error_response(
        contrastive_server.post(path, prompt=LONG_TEXT, messages=messages)
    )
    assert "1048576 bytes" in error["message"]


def test_the_text_limit_is_8_bytes_per_token_of_a_long_context():
    check_text_size(8_000_000, 1_000_000, "prompt")
    with pytest.raises(RequestError, match="8000000 bytes"):
        check_text_size(8_000_001, 1_000_000, "prompt")
