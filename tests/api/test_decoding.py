"""Each decoding field reaches the engine with its documented meaning."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH, MESSAGES, PROMPT, assert_error_response

CONTRASTIVE_SETTINGS = [
    {},
    {"alpha": 0.5},
    {"alpha": 0},
    {"base_weight": 2.5},
    {"amateur_weight": 0.25},
    {"amateur_weight": 0},
    {"amateur_temperature": 2.0},
    {"amateur_context": "last_token"},
]


@pytest.mark.parametrize("contrast", CONTRASTIVE_SETTINGS, ids=str)
def test_greedy_text_equals_the_oracle_text(contrastive_server, oracle, contrast):
    assert contrastive_server.generate_text(contrastive=contrast) == oracle.generate_text(
        PROMPT, 8, **contrast
    )


def test_concurrent_requests_with_different_settings_equal_sequential_ones(contrastive_server):
    def generate_text(contrast):
        return contrastive_server.generate_text(
            contrastive=contrast, temperature=0.8, seed=3, max_tokens=24
        )

    with ThreadPoolExecutor(len(CONTRASTIVE_SETTINGS)) as pool:
        assert list(pool.map(generate_text, CONTRASTIVE_SETTINGS)) == [
            generate_text(contrast) for contrast in CONTRASTIVE_SETTINGS
        ]


@pytest.mark.parametrize("contrastive", [None, True])
def test_the_contrast_is_on_by_default(contrastive_server, oracle, contrastive):
    assert contrastive_server.generate_text(contrastive=contrastive) == oracle.generate_text(
        PROMPT, 8
    )


@pytest.mark.parametrize("fields", [{"contrastive": False}, {"model": "tiny/pair:expert"}])
def test_disabling_the_contrast_gives_the_experts_text(contrastive_server, oracle, fields):
    assert (
        contrastive_server.generate_text(**fields)
        == oracle.generate_text(PROMPT, 8, amateur_weight=0)
        != oracle.generate_text(PROMPT, 8)
    )


def test_disabling_the_contrast_disables_the_plausibility_threshold(contrastive_server):
    sampling_fields = {"temperature": 1, "seed": 0}
    unfiltered_text = contrastive_server.generate_text(
        contrastive={"alpha": 0, "amateur_weight": 0}, **sampling_fields
    )
    assert contrastive_server.generate_text(contrastive=False, **sampling_fields) == unfiltered_text
    assert (
        contrastive_server.generate_text(contrastive={"amateur_weight": 0}, **sampling_fields)
        != unfiltered_text
    )


def test_the_default_amateur_weight_for_chat_is_one_tenth(contrastive_server, oracle):
    [choice] = contrastive_server.post(CHAT_PATH, temperature=0, max_tokens=8).json()["choices"]
    message = choice["message"]
    assert message["content"] == oracle.generate_text(
        oracle.encode_chat(MESSAGES), 8, amateur_weight=0.1
    )


def test_the_request_overrides_the_servers_defaults(contrastive_server, oracle, monkeypatch):
    monkeypatch.setitem(vars(contrastive_server.llm.model), "default_alpha", 0.6)
    monkeypatch.setitem(vars(contrastive_server.llm.model), "default_amateur_weight", 0.2)
    assert contrastive_server.generate_text() == oracle.generate_text(
        PROMPT, 8, alpha=0.6, amateur_weight=0.2
    )
    assert contrastive_server.generate_text(contrastive={"alpha": 0}) == oracle.generate_text(
        PROMPT, 8, alpha=0, amateur_weight=0.2
    )


def test_a_server_without_an_amateur_uses_the_expert_and_rejects_a_contrast(expert_only_server):
    assert expert_only_server.generate_text(
        temperature=1, seed=0
    ) == expert_only_server.generate_text(temperature=1, seed=0, contrastive=False)
    for contrastive in True, {"amateur_weight": 1}:
        assert (
            "--amateur"
            in assert_error_response(
                expert_only_server.post(COMPLETIONS_PATH, contrastive=contrastive)
            )["message"]
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-40},
        {"temperature": 1e-300},
        {"top_p": 1e-9},
        {"top_p": 0},
        {"top_k": 1},
        {"min_p": 1},
        {"temperature_schedule": [[0, 0]]},
    ],
    ids=str,
)
def test_extreme_sampling_settings_equal_greedy_decoding(contrastive_server, oracle, fields):
    assert contrastive_server.generate_text(**{"temperature": 1, **fields}) == oracle.generate_text(
        PROMPT, 8
    )


def test_an_amateur_temperature_near_zero_does_not_overflow(contrastive_server, oracle):
    expected = oracle.generate_text(PROMPT, 8, amateur_temperature=1e-6)
    assert contrastive_server.generate_text(contrastive={"amateur_temperature": 1e-300}) == expected


@pytest.mark.parametrize("top_k", [0, -1, 2**31, 2**70])
def test_top_k_can_be_disabled(contrastive_server, top_k):
    assert contrastive_server.generate_text(
        temperature=1, seed=1, top_k=top_k
    ) == contrastive_server.generate_text(temperature=1, seed=1)


def test_a_schedule_changes_the_temperature_at_its_fraction_of_max_tokens(contrastive_server):
    def generate_tokens(**fields):
        response = contrastive_server.create_completion(
            max_tokens=100, seed=0, logprobs=0, ignore_eos=True, **fields
        )
        return response.choices[0].logprobs.tokens

    greedy, scheduled = generate_tokens(), generate_tokens(temperature_schedule=[[0, 0], [0.07, 2]])
    assert scheduled[:7] == greedy[:7]
    assert scheduled[7] != greedy[7]


def test_a_preset_supplies_only_the_omitted_fields(contrastive_server):
    def generate_text(**fields):
        return contrastive_server.generate_text(
            **{"temperature": None, "seed": 0, "max_tokens": 24, **fields}
        )

    assert (
        generate_text(preset="factual")
        == generate_text(temperature=0.3, top_p=0.85, top_k=20)
        != generate_text()
    )
    assert generate_text(preset="code", temperature=2) == generate_text(
        temperature=2, top_p=0.9, top_k=40
    )


@pytest.mark.parametrize("seed", [0, -1, 2**64])
def test_seeded_choices_differ_from_each_other_and_are_reproducible(contrastive_server, seed):
    def generate_texts():
        return [
            choice.text
            for choice in contrastive_server.create_completion(
                temperature=1, n=4, seed=seed
            ).choices
        ]

    assert len(set(generate_texts())) == 4
    assert generate_texts() == generate_texts()


def test_unseeded_samples_differ_even_within_a_request(contrastive_server):
    first, second = contrastive_server.create_completion([PROMPT, PROMPT], temperature=1).choices
    assert first.text != second.text


@pytest.mark.parametrize(
    ("penalty", "apply_penalty"),
    [
        (
            {"presence_penalty": -2},
            lambda logits, output_counts, is_seen: logits + 2 * (output_counts > 0),
        ),
        (
            {"frequency_penalty": -2},
            lambda logits, output_counts, is_seen: logits + 2 * output_counts,
        ),
        (
            {"repetition_penalty": 0.2},
            lambda logits, output_counts, is_seen: torch.where(
                is_seen, logits * 5.0 ** logits.sign(), logits
            ),
        ),
    ],
)
def test_penalties_change_the_experts_logits(contrastive_server, oracle, penalty, apply_penalty):
    token_ids = oracle.tokenizer.encode(PROMPT)
    start, vocab_size = len(token_ids), len(oracle.tokenizer)
    for _ in range(40):
        logits = oracle.expert(torch.tensor([token_ids]), logits_to_keep=1).logits[0, -1]
        output_counts = torch.bincount(
            torch.tensor(token_ids[start:], dtype=torch.long), minlength=vocab_size
        )
        is_seen = torch.bincount(torch.tensor(token_ids), minlength=vocab_size) > 0
        token_ids.append(int(apply_penalty(logits, output_counts, is_seen).argmax()))
    text = contrastive_server.generate_text(max_tokens=40, contrastive=False, **penalty)
    assert text == oracle.tokenizer.decode(token_ids[start:], True)
    assert text != contrastive_server.generate_text(max_tokens=40, contrastive=False)
