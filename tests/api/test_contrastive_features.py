"""Explanations, terms and beam search over HTTP."""

import math

import pytest
import torch

from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, MESSAGES, PROMPT, parse_sse_events


@pytest.mark.parametrize(
    ("path", "default_amateur_weight"), [(COMPLETIONS_PATH, 1), (CHAT_PATH, 0.1)]
)
def test_explanations_match_the_oracle(contrastive_server, oracle, path, default_amateur_weight):
    token_ids = (
        oracle.encode_chat(MESSAGES) if path == CHAT_PATH else oracle.tokenizer.encode(PROMPT)
    )
    output = oracle.generate_token_ids(token_ids, 4, amateur_weight=default_amateur_weight)
    response = contrastive_server.post(path, temperature=0, contrastive={"explain": 3})
    [choice] = response.json()["choices"]
    for position, (entry, token) in enumerate(zip(choice["explain"], output, strict=True)):
        expert = oracle.compute_logprobs(token_ids + output[:position])[-1]
        amateur = oracle.compute_logprobs(token_ids + output[:position], oracle.amateur)[-1]
        plausible = expert >= expert.max() + math.log(0.1)  # the default alpha
        top_candidates = (
            (expert - default_amateur_weight * amateur).masked_fill(~plausible, -torch.inf).topk(3)
        )
        assert entry["token"] == oracle.tokenizer.decode(token)
        assert entry["plausible"] == plausible.sum()
        assert entry["candidates"] == [
            {
                "token": oracle.tokenizer.decode(token_id),
                "expert": pytest.approx(float(expert[token_id]), abs=1e-3),
                "amateur": pytest.approx(float(amateur[token_id]), abs=1e-3),
                "score": pytest.approx(float(score), abs=1e-3),
                "probability": float(token_id == token),
            }
            for score, token_id in zip(*top_candidates, strict=True)
            if plausible[token_id]
        ]


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
def test_explain_changes_no_other_field_and_streams_the_same_entries(contrastive_server, path):
    fields = {"seed": 0, "max_tokens": 12, "echo": True, "stop": ["e t"]}
    [baseline_choice] = contrastive_server.post(path, **fields).json()["choices"]
    fields["contrastive"] = {"explain": 2}
    [explained_choice] = contrastive_server.post(path, **fields).json()["choices"]
    entries = explained_choice.pop("explain")
    assert explained_choice == baseline_choice
    chunks = parse_sse_events(contrastive_server.post(path, stream=True, **fields))
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["explain"]] == entries


def test_a_server_without_an_amateur_serves_terms_and_explains_them(expert_only_server):
    contrastive = {"alpha": 0, "terms": [{"model": "expert", "weight": -1}], "explain": 2}
    [choice] = expert_only_server.post(
        COMPLETIONS_PATH, prompt="a", contrastive=contrastive
    ).json()["choices"]
    for candidate in choice["explain"][0]["candidates"]:
        assert (candidate["score"], candidate["amateur"]) == (pytest.approx(0, abs=1e-4), None)


def test_term_messages_are_rendered_with_the_chat_template(contrastive_server, oracle):
    def generate_text(**term_prompt):
        return contrastive_server.generate_text(
            contrastive={"terms": [{"model": "expert", "weight": 2, **term_prompt}]}
        )

    assert (
        generate_text(messages=MESSAGES)
        == generate_text(prompt=oracle.encode_chat(MESSAGES))
        != generate_text()
    )


@pytest.mark.parametrize("length_penalty", [1, 0.5])
def test_beams_without_contrast_equal_transformers(contrastive_server, oracle, length_penalty):
    token_ids = oracle.tokenizer.encode(PROMPT)
    beam_fields = {"num_beams": 3, "length_penalty": length_penalty}
    expected_ids = oracle.expert.generate(
        torch.tensor([token_ids]),
        max_new_tokens=6,
        num_return_sequences=2,
        do_sample=False,
        **beam_fields,
    )
    response = contrastive_server.post(
        COMPLETIONS_PATH, max_tokens=6, n=2, contrastive=False, **beam_fields
    ).json()
    texts = oracle.tokenizer.batch_decode(
        expected_ids[:, len(token_ids) :], skip_special_tokens=True
    )
    assert [choice["text"] for choice in response["choices"]] == texts


def test_each_prompt_has_a_separate_beam_search(contrastive_server):
    def generate_texts(prompt):
        return [
            choice.text
            for choice in contrastive_server.create_completion(prompt, num_beams=3, n=2).choices
        ]

    assert generate_texts([PROMPT, "Once"]) == generate_texts(PROMPT) + generate_texts("Once")


def test_a_stop_string_truncates_the_best_beam_with_and_without_streaming(contrastive_server):
    full_text = contrastive_server.generate_text(num_beams=3)
    stop = full_text[8:12]
    assert contrastive_server.generate_text(num_beams=3, stop=stop) == full_text.partition(stop)[0]
    chunks = contrastive_server.create_completion(num_beams=3, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == full_text.partition(stop)[0]


def test_beams_report_the_experts_logprobs(contrastive_server, oracle):
    token_ids = oracle.tokenizer.encode(PROMPT)
    [choice] = contrastive_server.create_completion(
        num_beams=3, max_tokens=4, logprobs=0, echo=True
    ).choices
    assert len(choice.logprobs.tokens) == len(token_ids) + 4
    token_ids += oracle.tokenizer.encode(choice.logprobs.tokens[len(token_ids)])
    expected = oracle.compute_logprobs(token_ids)[range(len(token_ids) - 1), token_ids[1:]].tolist()
    assert choice.logprobs.token_logprobs[1 : len(token_ids)] == pytest.approx(expected, abs=1e-3)
