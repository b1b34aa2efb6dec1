"""Settings that come from the checkpoints: the EOS token ids and the context length."""

import pytest

from tests.api.harness import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    assert_error_response,
    run_server,
    save_model,
)
from tests.text.samples import create_llama_tokenizer
from tests.tiny import create_tiny_model

SECOND_EOS_ID, AMATEUR_CONTEXT_LENGTH = 70, 96


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    expert, amateur = map(tmp_path_factory.mktemp, ["expert", "amateur"])
    tokenizer = create_llama_tokenizer()
    save_model(expert, tokenizer, "llama", seed=0)
    (expert / "generation_config.json").write_text(f'{{"eos_token_id": [60, {SECOND_EOS_ID}]}}')
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": AMATEUR_CONTEXT_LENGTH}
    create_tiny_model("llama", 1, **sizes).save_pretrained(amateur)
    tokenizer.save_pretrained(amateur)
    with run_server("--expert", expert, "--amateur", amateur) as handle:
        yield handle


@pytest.mark.parametrize(
    ("fields", "num_tokens", "finish_reason"),
    [({}, 1, "stop"), ({"min_tokens": 3}, 4, "stop"), ({"ignore_eos": True}, 8, "length")],
)
def test_any_eos_id_stops_generation_unless_min_tokens_or_ignore_eos_applies(
    server, fields, num_tokens, finish_reason
):
    response = server.create_completion("a", 8, logit_bias={SECOND_EOS_ID: 100}, **fields)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (
        num_tokens,
        finish_reason,
    )


def test_the_model_with_the_shortest_context_sets_the_context_length(server):
    error = assert_error_response(
        server.post(COMPLETIONS_PATH, prompt=[5] * AMATEUR_CONTEXT_LENGTH, max_tokens=1)
    )
    assert f"maximum context length is {AMATEUR_CONTEXT_LENGTH} tokens" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"contrastive": {"terms": [{"model": "expert", "weight": -1}]}}, {"num_beams": 2}],
)
def test_the_default_max_tokens_of_chat_is_reduced_to_fit_a_small_kv_cache(server, fields):
    model_name, chat_fields = (
        server.llm.model.name,
        {"messages": [{"role": "user", "content": "a"}]},
    )
    with run_server(
        "--expert", model_name, "--amateur", model_name, "--kv-cache-tokens", 64
    ) as small_cache_server:
        response = small_cache_server.post(
            CHAT_PATH, max_tokens=None, ignore_eos=True, **chat_fields, **fields
        ).json()
    assert response["choices"][0]["finish_reason"] == "length"
    # A term or a second beam adds a sequence, so each sequence gets half of the KV cache.
    assert response["usage"]["total_tokens"] == (32 if fields else 64)
