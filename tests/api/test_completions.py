"""`/v1/completions`: prompts, stopping, usage, echo and log-probabilities."""

import pytest

from tests.api.harness import COMPLETIONS_PATH, PROMPT, parse_sse_events, parse_strict_json
from tests.text.samples import EDGE_CASE_TEXT, get_hf_tokenizer

EOS_ID = 2


def test_a_response_has_openais_shape(contrastive_server, oracle):
    response = contrastive_server.create_completion(cache_salt="shape")
    assert (response.object, response.model, response.id[:5]) == (
        "text_completion",
        "tiny/pair",
        "cmpl-",
    )
    [choice] = response.choices
    assert (choice.index, choice.finish_reason, choice.logprobs) == (0, "length", None)
    num_tokens = len(oracle.tokenizer.encode(PROMPT))
    assert response.usage.to_dict() == {
        "prompt_tokens": num_tokens,
        "completion_tokens": 8,
        "total_tokens": num_tokens + 8,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_the_official_client_streams_the_same_text(contrastive_server, oracle):
    chunks = list(contrastive_server.create_completion(stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == oracle.generate_text(PROMPT, 8)
    assert len({chunk.id for chunk in chunks}) == 1


def test_max_tokens_defaults_to_16_or_to_a_larger_min_tokens(contrastive_server):
    assert contrastive_server.create_completion(max_tokens=None).usage.completion_tokens == 16
    assert (
        contrastive_server.create_completion(max_tokens=None, min_tokens=20).usage.completion_tokens
        == 20
    )


@pytest.mark.parametrize("as_ids", [False, True])
def test_choices_are_in_prompt_order_and_usage_counts_each_prompt_once(
    contrastive_server, oracle, as_ids
):
    texts = [PROMPT, "Once", "A B C"]
    token_ids = [oracle.tokenizer.encode(text) for text in texts]
    response = contrastive_server.create_completion(
        token_ids if as_ids else texts, max_tokens=3, n=2
    )
    assert [choice.index for choice in response.choices] == list(range(6))
    assert [choice.text for choice in response.choices] == [
        oracle.generate_text(text, 3) for text in texts for _ in range(2)
    ]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        sum(map(len, token_ids)),
        18,
    )


def test_a_list_of_ids_is_one_prompt(contrastive_server, oracle):
    assert contrastive_server.generate_text([500, 600, 700]) == oracle.generate_text(
        [500, 600, 700], 8
    )


def test_an_empty_prompt_starts_from_bos(contrastive_server, oracle):
    assert contrastive_server.generate_text("") == oracle.generate_text(
        [oracle.tokenizer.bos_token_id], 8
    )


def test_special_token_strings_in_a_prompt_are_encoded_as_special_tokens(contrastive_server):
    assert contrastive_server.create_completion("<|im_start|><|im_end|>").usage.prompt_tokens == 2


def test_a_repeated_prompt_is_cached_under_its_own_salt_only(contrastive_server):
    def count_cached_tokens(salt):
        usage = contrastive_server.create_completion(
            list(range(100, 140)), cache_salt=salt, n=2
        ).usage
        return usage.prompt_tokens_details.cached_tokens

    # A cache hit covers the two full 16-token blocks of the prompt.
    assert [
        count_cached_tokens("first"),
        count_cached_tokens("first"),
        count_cached_tokens("second"),
    ] == [0, 32, 0]


def test_sentencepiece_output_keeps_its_first_space(expert_only_server):
    token_id = get_hf_tokenizer("sentencepiece").convert_tokens_to_ids("▁the")
    assert expert_only_server.generate_text(max_tokens=2, logit_bias={token_id: 100}) == " the the"


@pytest.mark.parametrize(
    ("fields", "num_tokens", "finish_reason"),
    [({}, 1, "stop"), ({"min_tokens": 3}, 4, "stop"), ({"ignore_eos": True}, 8, "length")],
)
def test_eos_stops_generation_unless_min_tokens_or_ignore_eos_applies(
    contrastive_server, fields, num_tokens, finish_reason
):
    response = contrastive_server.create_completion(logit_bias={EOS_ID: 100}, **fields)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (
        num_tokens,
        finish_reason,
    )
    assert "<|im_end|>" not in response.choices[0].text


def test_a_stop_token_ends_the_text_and_is_excluded_from_it(contrastive_server, oracle):
    tokens = oracle.generate_token_ids(oracle.tokenizer.encode(PROMPT), 4)
    [choice] = contrastive_server.create_completion(stop_token_ids=[tokens[3]]).choices
    assert (choice.text, choice.finish_reason) == (oracle.tokenizer.decode(tokens[:3]), "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_truncates_the_text_and_the_usage(
    contrastive_server, oracle, stream
):
    two_token_text = oracle.generate_text(PROMPT, 2)
    three_token_text = oracle.generate_text(PROMPT, 3)
    stop = three_token_text[len(two_token_text) - 2 : len(two_token_text) + 1]
    response = contrastive_server.post(
        COMPLETIONS_PATH,
        temperature=0,
        max_tokens=100,
        stop=["\0a", "\0b", "\0c", "\0d", stop],
        stream=stream,
        stream_options={"include_usage": True},
    )
    responses = parse_sse_events(response) if stream else [response.json()]
    choices = [choice for response in responses for choice in response["choices"]]
    assert "".join(choice["text"] for choice in choices) == two_token_text[:-2]
    assert (choices[-1]["finish_reason"], responses[-1]["usage"]["completion_tokens"]) == (
        "stop",
        3,
    )


def test_logprobs_are_the_experts_before_logit_bias(contrastive_server, oracle):
    prompt = oracle.tokenizer.encode(PROMPT)
    logprobs = (
        contrastive_server.create_completion(max_tokens=2, logprobs=3, logit_bias={500: 100})
        .choices[0]
        .logprobs
    )
    expected = oracle.compute_logprobs([*prompt, 500])[-2:]
    assert logprobs.token_logprobs == pytest.approx(expected[:, 500].tolist(), abs=1e-4)
    for top, row in zip(logprobs.top_logprobs, expected, strict=True):
        tokens = [*row.topk(3).indices.tolist(), 500]
        assert list(top.values()) == pytest.approx(row[tokens].tolist(), abs=1e-4)
        for token_text, token in zip(top, tokens, strict=True):
            assert token_text == oracle.tokenizer.decode(token) or token_text.startswith("bytes:")


def test_logprobs_zero_still_gives_the_chosen_token(contrastive_server):
    logprobs = contrastive_server.create_completion(logprobs=0).choices[0].logprobs
    pairs = zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    assert logprobs.top_logprobs == [{token: value} for token, value in pairs]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_cached_or_not(contrastive_server, oracle, max_tokens):
    prompt = list(range(1000, 1040))
    token_ids = prompt + [EOS_ID] * max_tokens
    prompt_logprobs = oracle.compute_logprobs(token_ids)
    expected = [
        float(prompt_logprobs[position, token]) for position, token in enumerate(token_ids[1:])
    ]
    for _ in range(2):
        response = contrastive_server.create_completion(
            prompt, max_tokens, echo=True, logprobs=1, logit_bias={EOS_ID: 100}, n=2
        )
        for choice in response.choices:
            assert choice.text == oracle.tokenizer.decode(prompt)
            assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
            assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        assert response.usage.completion_tokens == 2 * max_tokens


def test_a_prompt_of_one_token_can_be_scored(contrastive_server):
    [choice] = contrastive_server.create_completion([7], 0, echo=True, logprobs=0).choices
    assert choice.logprobs.token_logprobs == [None]


def test_echo_repeats_the_prompt_as_it_was_sent(expert_only_server):
    assert expert_only_server.generate_text(
        EDGE_CASE_TEXT, echo=True
    ) == EDGE_CASE_TEXT + expert_only_server.generate_text(EDGE_CASE_TEXT)


@pytest.mark.parametrize("echo", [False, True])
def test_text_offsets_index_the_text(contrastive_server, echo):
    [choice] = contrastive_server.create_completion(logprobs=0, echo=echo).choices
    starts = choice.logprobs.text_offset
    ends = [*starts[1:], len(choice.text)]
    assert [
        choice.text[start:end] for start, end in zip(starts, ends, strict=True)
    ] == choice.logprobs.tokens


@pytest.mark.parametrize("seed", range(4))
def test_joined_chunks_equal_the_full_response_with_invalid_utf8(expert_only_server, seed):
    # Most of this model's tokens are single bytes.
    fields = {"prompt": "é", "seed": seed, "max_tokens": 80, "logprobs": 2, "echo": True, "n": 2}
    fields["stop"] = ["ab", "\n"]
    response = expert_only_server.post(COMPLETIONS_PATH, **fields)
    choices = parse_strict_json(response.text)["choices"]
    chunks = [
        event["choices"][0]
        for event in parse_sse_events(
            expert_only_server.post(COMPLETIONS_PATH, stream=True, **fields)
        )
    ]
    for choice in choices:
        choice_chunks = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in choice_chunks) == choice["text"]
        assert [chunk["finish_reason"] for chunk in choice_chunks[:-1]] == [None] * (
            len(choice_chunks) - 1
        )
        assert choice_chunks[-1]["finish_reason"] == choice["finish_reason"]
        for key in "tokens", "text_offset":
            streamed_items = [item for chunk in choice_chunks for item in chunk["logprobs"][key]]
            assert streamed_items == choice["logprobs"][key]
