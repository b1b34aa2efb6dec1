"""The routes that generate nothing: models, tokenization and the OpenAPI document."""

import re

import openai
import pytest
from pydantic import TypeAdapter

from counterpoint.entrypoints.http.openai.chat import ChatCompletion, ChatRequest
from counterpoint.entrypoints.http.openai.completions import Completion
from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, MESSAGES, assert_error_response
from tests.text.samples import EDGE_CASE_TEXT
from tests.tiny import MAX_MODEL_LEN

# The names in the released OpenAPI document. Generated clients depend on them.
OPERATION_IDS = """
detokenize_detokenize_post health_health_get metrics_metrics_get ready_ready_get
tokenize_tokenize_post tokenizer_info_tokenizer_info_get
create_chat_completion_v1_chat_completions_post create_completion_v1_completions_post
list_models_v1_models_get retrieve_model_v1_models__model__get
"""
SCHEMA_NAMES = """
AssistantMessage CalledFunction CandidateEntry ChatChoice ChatCompletion ChatLogprobs
ChatRequest ChosenLogprob Completion CompletionChoice CompletionLogprobs CompletionRequest
Contrast DetokenizeRequest Error ErrorReply Function FunctionCall Health JsonSchema Message
Model ModelList Named NamedChoice PastCall PromptDetails ResponseFormat StreamOptions TermFields
Text TextPart TokenEntry TokenLogprob TokenizeRequest TokenizerInfo Tokens Tool ToolCall Usage
"""


def test_the_model_is_listed_with_and_without_contrast(contrastive_server):
    assert [model.id for model in contrastive_server.client.models.list()] == [
        "tiny/pair",
        "tiny/pair:expert",
    ]
    assert (
        contrastive_server.client.models.retrieve("tiny/pair:expert").max_model_len == MAX_MODEL_LEN
    )
    assert contrastive_server.http.get("/v1/models/tiny/pair").json()["id"] == "tiny/pair"
    with pytest.raises(openai.NotFoundError):
        contrastive_server.client.models.retrieve("tiny/other")


def test_tokenize_and_detokenize_round_trip(contrastive_server, oracle):
    text = EDGE_CASE_TEXT + "<|im_end|>"
    token_ids = oracle.tokenizer.encode(text)
    response = contrastive_server.post("/tokenize", prompt=text).json()
    assert response == {
        "tokens": token_ids,
        "count": len(token_ids),
        "max_model_len": MAX_MODEL_LEN,
    }
    assert contrastive_server.post("/detokenize", tokens=token_ids).json() == {"prompt": text}


def test_messages_are_tokenized_through_the_template(contrastive_server, oracle):
    response = contrastive_server.post("/tokenize", messages=MESSAGES)
    assert response.json()["tokens"] == oracle.encode_chat(MESSAGES)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
        ("/detokenize", {"tokens": [2**64]}, "tokens"),
    ],
)
def test_tokenize_and_detokenize_errors_name_the_invalid_field(
    contrastive_server, path, fields, param
):
    assert assert_error_response(contrastive_server.post(path, **fields))["param"] == param


def test_tokenizer_info_has_the_special_tokens_and_the_template(
    contrastive_server, expert_only_server, oracle
):
    names = "eos_token", "bos_token", "pad_token", "chat_template"
    expected = {name: getattr(oracle.tokenizer, name) for name in names}
    assert contrastive_server.http.get("/tokenizer_info").json() == expected
    assert expert_only_server.http.get("/tokenizer_info").json() == dict.fromkeys(names) | {
        "eos_token": "</s>"
    }


def test_openapi_describes_every_request_field_and_its_examples_work(contrastive_server):
    assert contrastive_server.http.get("/docs").status_code == 200
    document = contrastive_server.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    schema_reference_by_path = {
        path: route["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        for path, route in document["paths"].items()
        if "post" in route
    }
    assert len(schema_reference_by_path) == 4
    names = [reference.rpartition("/")[2] for reference in schema_reference_by_path.values()]
    nested_schemas = ChatRequest.model_json_schema()["$defs"]
    for schema in [*(schemas[name] for name in names), *nested_schemas.values()]:
        assert all(field.get("description") for field in schema["properties"].values())
    for path, name in zip(schema_reference_by_path, names, strict=True):
        assert (
            contrastive_server.http.post(path, json=schemas[name]["examples"][0]).status_code == 200
        )
    assert "HTTPValidationError" not in schemas


@pytest.mark.parametrize(
    ("path", "response_type", "fields"),
    [
        (COMPLETIONS_PATH, Completion, {"echo": True, "logprobs": 2}),
        (CHAT_PATH, ChatCompletion, {"logprobs": True, "top_logprobs": 2}),
    ],
)
def test_responses_match_their_openapi_schemas(contrastive_server, path, response_type, fields):
    response = contrastive_server.post(path, **fields).json()
    assert TypeAdapter(response_type).validate_python(response, strict=True) == response


def test_openapi_keeps_the_published_operation_ids_and_schema_names(contrastive_server):
    response = contrastive_server.http.get("/openapi.json")
    document = response.json()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert {operation["operationId"] for operation in operations} == set(OPERATION_IDS.split())
    assert document["components"]["schemas"].keys() == set(SCHEMA_NAMES.split())
    assert set(re.findall(r'"#/components/schemas/(\w+)"', response.text)) == set(
        SCHEMA_NAMES.split()
    )
