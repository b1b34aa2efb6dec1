"""`/v1/chat/completions`: messages, streams and log-probabilities."""

import asyncio

import openai
import pytest

from counterpoint.text.chat_template import ChatTemplate
from tests.api.harness import CHAT_PATH, MESSAGES, parse_sse_events
from tests.tiny import MAX_MODEL_LEN

EOS_ID = 2


def create_chat_completion(server, messages=MESSAGES, **fields):
    fields = {"temperature": 0, "max_tokens": 8, **fields}
    return server.client.chat.completions.create(model="tiny/pair", messages=messages, **fields)


@pytest.fixture
def expected_content(oracle):
    return oracle.generate_text(oracle.encode_chat(MESSAGES), 8, amateur_weight=0.1)


def test_a_response_has_openais_shape(contrastive_server, oracle, expected_content):
    response = create_chat_completion(contrastive_server)
    assert (response.object, response.id[:9]) == ("chat.completion", "chatcmpl-")
    [choice] = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected_content)
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert response.usage.prompt_tokens == len(oracle.encode_chat(MESSAGES))


def test_the_async_client_assembles_a_stream(contrastive_server, expected_content):
    async def assemble_stream():
        async with (
            openai.AsyncOpenAI(base_url=f"{contrastive_server.url}/v1", api_key="unused") as client,
            client.chat.completions.stream(
                model="tiny/pair", messages=MESSAGES, temperature=0, max_tokens=8, n=2
            ) as stream,
        ):
            await stream.until_done()
            return stream.current_completion_snapshot

    assert [choice.message.content for choice in asyncio.run(assemble_stream()).choices] == [
        expected_content
    ] * 2


def test_a_stream_has_one_role_and_finish_reason_per_choice_and_ends_with_usage(contrastive_server):
    response = contrastive_server.post(
        CHAT_PATH, n=3, seed=0, stream=True, stream_options={"include_usage": True}
    )
    *chunks, usage_chunk = parse_sse_events(response)
    assert (usage_chunk["choices"], usage_chunk["usage"]["completion_tokens"]) == ([], 12)
    assert {(chunk["object"], chunk["usage"]) for chunk in chunks} == {
        ("chat.completion.chunk", None)
    }
    for index in range(3):
        choice_chunks = [
            choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index
        ]
        null_values = [None] * (len(choice_chunks) - 1)
        assert [choice["delta"].get("role") for choice in choice_chunks] == [
            "assistant",
            *null_values,
        ]
        assert [choice["finish_reason"] for choice in choice_chunks] == [*null_values, "length"]
        assert choice_chunks[0]["delta"]["content"]


def test_the_sdk_accumulates_each_choices_logprobs_once(contrastive_server):
    fields = {
        "model": contrastive_server.llm.model.name,
        "messages": MESSAGES,
        "seed": 0,
        "max_tokens": 4,
    }
    fields |= {"n": 3, "logprobs": True}
    with contrastive_server.client.chat.completions.stream(**fields) as stream:
        streamed_response = stream.until_done().current_completion_snapshot
    full_response = contrastive_server.client.chat.completions.create(**fields)
    actual, expected = (
        [
            (choice.message.role, choice.message.content, choice.logprobs.content)
            for choice in response.choices
        ]
        for response in (streamed_response, full_response)
    )
    assert actual == expected


def test_a_stream_has_no_usage_unless_requested(contrastive_server):
    assert all(
        "usage" not in chunk
        for chunk in parse_sse_events(contrastive_server.post(CHAT_PATH, stream=True))
    )


def test_text_parts_and_the_developer_role_equal_a_system_message_string(contrastive_server):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    expected = create_chat_completion(
        contrastive_server, [{"role": "system", "content": "Be\nbrief."}, *MESSAGES]
    )
    assert (
        create_chat_completion(
            contrastive_server, [{"role": "developer", "content": parts}, *MESSAGES]
        ).choices
        == expected.choices
    )


def test_a_response_can_be_sent_back_as_the_client_returned_it(contrastive_server):
    message = create_chat_completion(contrastive_server).choices[0].message.model_dump()
    assert (
        create_chat_completion(contrastive_server, [*MESSAGES, message, *MESSAGES])
        .choices[0]
        .finish_reason
        == "length"
    )


def test_a_control_token_in_a_message_reaches_the_model_as_text(contrastive_server, oracle):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    token_ids = contrastive_server.post("/tokenize", messages=messages).json()["tokens"]
    assert token_ids.count(EOS_ID) == oracle.encode_chat(MESSAGES).count(EOS_ID)
    [choice] = create_chat_completion(contrastive_server, messages).choices
    assert choice.message.content == oracle.generate_text(token_ids, 8, amateur_weight=0.1)


def test_template_variables_reach_the_template(contrastive_server, oracle, monkeypatch):
    template = ChatTemplate.from_tokenizer(
        contrastive_server.llm.model.tokenizer, "{{ prompt_text }}"
    )
    monkeypatch.setitem(vars(contrastive_server.llm.model), "chat_template", template)
    response = create_chat_completion(
        contrastive_server, extra_body={"chat_template_kwargs": {"prompt_text": "Once upon"}}
    )
    assert response.choices[0].message.content == oracle.generate_text(
        "Once upon", 8, amateur_weight=0.1
    )


def test_without_max_tokens_a_response_may_fill_the_context(contrastive_server):
    response = create_chat_completion(
        contrastive_server, max_tokens=None, extra_body={"ignore_eos": True}
    )
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (
        MAX_MODEL_LEN,
        "length",
    )


def test_max_completion_tokens_overrides_max_tokens(contrastive_server):
    assert (
        create_chat_completion(contrastive_server, max_completion_tokens=3).usage.completion_tokens
        == 3
    )


def test_logprobs_are_raw_expert_logprobs_when_contrast_is_enabled(contrastive_server, oracle):
    prompt = oracle.encode_chat(MESSAGES)
    output = oracle.generate_token_ids(prompt, 8, amateur_weight=0.1)
    expected_logprobs = oracle.compute_logprobs(prompt + output)[len(prompt) - 1 : -1]
    content = (
        create_chat_completion(contrastive_server, logprobs=True, top_logprobs=2)
        .choices[0]
        .logprobs.content
    )
    for entry, token, row in zip(content, output, expected_logprobs, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
        top_logprobs = [alternative.logprob for alternative in entry.top_logprobs]
        assert top_logprobs == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)


@pytest.mark.parametrize("stop", [[], ["éé"]])
def test_joined_bytes_rebuild_the_text(contrastive_server, oracle, stop):
    logit_bias = dict.fromkeys([EOS_ID, *oracle.tokenizer.encode("🎉é")], 100)
    fields = {"temperature": 2, "seed": 0, "max_tokens": 60, "logit_bias": logit_bias, "stop": stop}
    fields["extra_body"] = {"contrastive": False, "ignore_eos": True}
    [choice] = create_chat_completion(contrastive_server, logprobs=True, **fields).choices
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert data.decode(errors="replace") == choice.message.content
    chunks = [
        chunk.choices[0]
        for chunk in create_chat_completion(
            contrastive_server, logprobs=True, stream=True, **fields
        )
    ]
    assert "".join(chunk.delta.content for chunk in chunks) == choice.message.content
    assert (
        bytes(
            byte for choice in chunks for entry in choice.logprobs.content for byte in entry.bytes
        )
        == data
    )
