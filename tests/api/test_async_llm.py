"""`AsyncLLM`, and the functions that serve OpenAI request bodies in process."""

import asyncio
from contextlib import aclosing

import pytest

from counterpoint import AsyncLLM, SamplingParams
from counterpoint.entrypoints.http.json_body import MAX_BODY_BYTES
from counterpoint.entrypoints.http.openai.errors import get_status_and_body
from counterpoint.entrypoints.http.openai.in_process import create_response, stream_response
from counterpoint.errors import EngineUnavailableError, RequestError
from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, MESSAGES, PROMPT, parse_sse_events
from tests.api.test_validation import INVALID_REQUESTS

BODY = {"prompt": PROMPT, "messages": MESSAGES, "max_tokens": 4}

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def llm_kwargs(models_directory, oracle):
    models = {"expert": models_directory / "expert", "amateur": models_directory / "amateur"}
    return models | {"kv_cache_tokens": 8192, "speculation": "off", "served_name": "tiny/pair"}


@pytest.fixture(scope="module")
async def llm(llm_kwargs):
    async with AsyncLLM(**llm_kwargs) as llm:
        yield llm


async def join_text(outputs):
    return "".join([choice.text async for output in outputs for choice in output.outputs])


def remove_variable_fields(response):
    return {name: value for name, value in response.items() if name not in ("id", "created")}


async def test_generate_and_chat_yield_deltas(llm, oracle):
    params = SamplingParams(temperature=0, max_tokens=8)
    outputs = [output async for output in llm.generate(PROMPT, params)]
    token_ids = [token_id for output in outputs for token_id in output.outputs[0].token_ids]
    assert token_ids == oracle.generate_token_ids(oracle.tokenizer.encode(PROMPT), 8)
    assert "".join(output.outputs[0].text for output in outputs) == oracle.generate_text(PROMPT, 8)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    # The default `amateur_weight` of chat is 0.1.
    expected = oracle.generate_text(oracle.encode_chat(MESSAGES), 8, amateur_weight=0.1)
    assert await join_text(llm.chat(MESSAGES, params)) == expected


async def test_closing_the_generator_aborts_the_request(llm):
    params = SamplingParams(max_tokens=100, ignore_eos=True)
    async with aclosing(llm.generate("a", params)) as outputs:
        await anext(outputs)
    labels = {"reason": "abort"}
    assert llm.metrics.registry.get_sample_value("counterpoint_request_failure_total", labels) == 1


async def test_another_event_loop_is_rejected(llm):
    with pytest.raises(EngineUnavailableError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, join_text(llm.generate("a")))


def test_tasks_wait_for_queue_capacity_and_the_engine_closes_with_its_event_loop(
    llm_kwargs, oracle
):
    llm = AsyncLLM(**llm_kwargs, max_batch=1, max_queue=1)
    params = SamplingParams(temperature=0, max_tokens=2)

    async def generate_all():
        return await asyncio.gather(*(join_text(llm.generate(text, params)) for text in "abcdef"))

    assert asyncio.run(generate_all()) == [oracle.generate_text(text, 2) for text in "abcdef"]
    assert llm.is_closed


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
async def test_responses_and_chunks_equal_those_over_http(llm, contrastive_server, path):
    # With one token, the chunks do not depend on timing. Each salt is new, so no prompt is cached.
    body = BODY | {"seed": 0, "max_tokens": 1, "stream_options": {"include_usage": True}}
    body["cache_salt"] = f"{path} full"
    expected = contrastive_server.post(path, **body).json()
    response = await create_response(llm, path, body | {"stream": True})
    assert remove_variable_fields(response) == remove_variable_fields(expected)

    body["cache_salt"] = f"{path} streamed"
    expected_chunks = parse_sse_events(contrastive_server.post(path, stream=True, **body))
    chunks = [remove_variable_fields(chunk) async for chunk in stream_response(llm, path, body)]
    assert chunks == [remove_variable_fields(chunk) for chunk in expected_chunks]


async def test_errors_equal_those_over_http(llm, contrastive_server):
    other_requests = [
        (COMPLETIONS_PATH, {"model": "unknown"}),
        (COMPLETIONS_PATH, {"padding": "a" * MAX_BODY_BYTES}),
    ]
    for path, fields, *_ in INVALID_REQUESTS + other_requests:
        expected = contrastive_server.post(path, **BODY | fields)
        with pytest.raises(RequestError) as raised:
            await create_response(llm, path, BODY | fields)
        assert get_status_and_body(raised.value) == (expected.status_code, expected.json())


@pytest.mark.parametrize(
    ("path", "body", "expected_status"), [("/v1/embeddings", BODY, 404), (CHAT_PATH, ["a"], 400)]
)
async def test_an_unknown_path_or_a_body_that_is_not_an_object_fails(
    llm, path, body, expected_status
):
    with pytest.raises(RequestError) as raised:
        await create_response(llm, path, body)
    assert get_status_and_body(raised.value)[0] == expected_status
