"""Structured output: random models generate only what the grammar allows."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field

from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, MESSAGES, PROMPT, parse_sse_events


class Size(BaseModel):
    metres: int = Field(ge=0, le=99)


class Animal(BaseModel):
    kind: Literal["cat", "🐕"]
    name: str = Field(max_length=5)
    size: Size | None


def test_the_official_client_parses_a_response_into_a_pydantic_model(long_context_server):
    response = long_context_server.client.chat.completions.parse(
        model=long_context_server.llm.model.name,
        messages=MESSAGES,
        response_format=Animal,
        n=4,
        seed=0,
    )
    assert [type(choice.message.parsed) for choice in response.choices] == [Animal] * 4
    assert len({choice.message.content for choice in response.choices}) > 1


def test_json_whitespace_is_bounded(long_context_server, oracle):
    whitespace_bias = {
        oracle.tokenizer.encode(whitespace)[0]: 100 for whitespace in (" ", "\n", "\t", "  ")
    }
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert (
        long_context_server.generate_text(
            response_format=response_format, logit_bias=whitespace_bias, max_tokens=20
        )
        == "[1, 1]"
    )


def test_the_json_object_format_generates_an_object(long_context_server, oracle):
    closing_bias = {oracle.tokenizer.encode(end)[0]: 50 for end in '"}'}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closing_bias, "seed": 0}
    [choice] = long_context_server.post(CHAT_PATH, max_tokens=60, **fields).json()["choices"]
    assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-c]{2}", "(é|🎉){2} \n", ""])
def test_the_text_matches_a_regex_with_and_without_streaming(long_context_server, pattern):
    fields = {"regex": pattern, "seed": 0, "max_tokens": 30}
    [choice] = long_context_server.post(COMPLETIONS_PATH, **fields).json()["choices"]
    assert re.fullmatch(pattern, choice["text"])
    assert choice["finish_reason"] == "stop"
    chunks = parse_sse_events(long_context_server.post(COMPLETIONS_PATH, stream=True, **fields))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]


def test_a_regex_is_enforced_with_sentencepiece(expert_only_server):
    assert re.fullmatch(" the [é-ü]", expert_only_server.generate_text("a", regex=" the [é-ü]"))


def test_the_grammar_mask_is_applied_before_the_plausibility_threshold(contrastive_server, oracle):
    digits = torch.tensor(oracle.tokenizer.encode("0123456789"))
    token_ids = oracle.tokenizer.encode(PROMPT)
    expert = oracle.compute_logprobs(token_ids)[-1, digits]
    score = expert - oracle.compute_logprobs(token_ids, oracle.amateur)[-1, digits]
    score[expert.exp() < 0.5 * expert.exp().max()] = -torch.inf
    assert contrastive_server.generate_text(regex=r"\d", contrastive={"alpha": 0.5}) == str(
        int(score.argmax())
    )


def test_concurrent_requests_with_different_grammars_equal_sequential_ones(long_context_server):
    def generate_text(pattern):
        return long_context_server.generate_text(regex=pattern, max_tokens=20)

    patterns = ["[a-z ]{40}", None, r"\d{12}", "[a-z ]{40}"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_text, patterns)) == [
            generate_text(pattern) for pattern in patterns
        ]


def test_a_chain_of_references_too_deep_for_the_default_stack_is_enforced(long_context_server):
    definitions = {
        str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1500)
    }
    schema = {"$ref": "#/$defs/0", "$defs": definitions | {"1500": {"type": "integer"}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "chain", "schema": schema}}
    response = long_context_server.post(CHAT_PATH, response_format=response_format, max_tokens=4)
    assert re.fullmatch(r"\[[][, ]*", response.json()["choices"][0]["message"]["content"])
