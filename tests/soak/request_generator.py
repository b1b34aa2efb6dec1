"""Soak test requests: random valid combinations of all features, and fixed invalid ones."""

import json
from typing import NamedTuple

from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH

WORDS = "the", "and", "a", "cat", "then", "hand", "é", "麻", "that", "\n"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["the", "cat"]}, "n": {"type": "boolean"}},
    "required": ["a", "n"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}


class ValidRequest(NamedTuple):
    path: str
    body: dict


class InvalidRequest(NamedTuple):
    path: str
    content: bytes
    expected_status: int = 400


def generate_valid_requests(rng, count):
    """Return requests with shared prompt prefixes. Each sets `seed`, so its output is fixed."""
    prefixes = [_generate_text(rng, num_words) for num_words in (0, 0, 5, 12, 25, 60)]
    return [_generate_valid_request(rng, rng.choice(prefixes)) for _ in range(count)]


def _generate_text(rng, num_words):
    return " ".join(rng.choices(WORDS, k=num_words))


def _sample_fields(rng, probability, **value_options):
    """Include each field with the given `probability`, set to one of its values at random."""
    return {
        name: rng.choice(values)
        for name, values in value_options.items()
        if rng.random() < probability
    }


def _generate_valid_request(rng, prefix):
    use_beams = rng.random() < 0.12
    if use_beams:  # all of the beam sequences must fit the small KV cache
        prefix = prefix[:60]
    text = prefix + _generate_text(rng, rng.randint(1, 4))
    body = {"seed": rng.randrange(4), "max_tokens": rng.choice([0, 1, 2, 5, 9, 14, 20, 36])}
    body |= _sample_fields(
        rng,
        0.12,
        n=[2, 3],
        repetition_penalty=[0.7, 1.3],
        presence_penalty=[-1.5, 0.5],
        frequency_penalty=[-0.5, 1],
        logit_bias=[{"2": 3}, {"260": 4, "261": 4, "259": 4}],
        stop=["e", ["th", " a", "nd"]],
        stop_token_ids=[list(range(100, 120))],
        cache_salt=["one", "two"],
    )
    body["contrastive"] = rng.random() < 0.85 and _generate_contrastive_params(rng, text, use_beams)
    if use_beams:
        body |= {"num_beams": rng.choice([3, 4]), "length_penalty": rng.choice([0, 1, 2])}
    else:
        body["temperature"] = rng.choice([0, 0, 0.3, 1, 2])
        body |= _sample_fields(rng, 0.2, top_k=[1, 5], top_p=[0, 0.8], min_p=[0.2])
        body |= _sample_fields(rng, 0.1, temperature_schedule=[[[0, 1.5], [0.5, 0]]])

    is_chat = rng.random() < 0.35
    if use_beams or rng.random() < 0.8:
        body |= _sample_fields(rng, 0.2, ignore_eos=[True], min_tokens=[min(body["max_tokens"], 6)])
    elif is_chat and len(text) < 30 and rng.random() < 0.3:
        body |= {"tools": [TOOL], "tool_choice": "required", "contrastive": True}
    elif rng.random() < 0.5:
        body["regex"] = rng.choice([r"(the |cat )+", r"[a-z]{3,9}\d", "yes|no"])
    else:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}

    if is_chat:
        body |= rng.choice([{}, {}, {"logprobs": True, "top_logprobs": 2}])
        return ValidRequest(CHAT_PATH, body | {"messages": [{"role": "user", "content": text}]})
    prompt = [text, _generate_text(rng, 2)] if rng.random() < 0.1 else text
    body |= _sample_fields(rng, 0.25, echo=[True], logprobs=[0, 3])
    return ValidRequest(COMPLETIONS_PATH, body | {"prompt": prompt})


def _generate_contrastive_params(rng, text, use_beams):
    terms = [
        [{"model": "expert", "weight": -0.5, "prompt": text[-9:]}],
        [{"model": "amateur", "weight": 0.3, "prompt": "the cat"}],
    ]
    return _sample_fields(
        rng,
        0.25,
        alpha=[0, 0.5, 0.9, 1],
        base_weight=[1.5],
        amateur_weight=[0, 0.3, 2],
        amateur_temperature=[0.5],
        amateur_context=["last_token"],
        terms=terms,
        explain=[0 if use_beams else 3],
    )


def _create_invalid_request(expected_status=400, path=COMPLETIONS_PATH, **fields):
    return InvalidRequest(path, json.dumps({"prompt": "the"} | fields).encode(), expected_status)


INVALID_REQUESTS = [
    InvalidRequest(COMPLETIONS_PATH, b""),
    InvalidRequest(COMPLETIONS_PATH, b'{"prompt": "the'),
    InvalidRequest(COMPLETIONS_PATH, b"\xff\xfe\x00"),
    InvalidRequest(COMPLETIONS_PATH, b"[" * 5000),
    InvalidRequest(COMPLETIONS_PATH, b'{"prompt": "the", "temperature": 1e999}'),
    _create_invalid_request(404, model="other"),
    _create_invalid_request(404, "/v1/other"),
    _create_invalid_request(prompt=[]),
    _create_invalid_request(prompt=[[5], [10**6]]),
    _create_invalid_request(prompt="a\ud83d"),
    _create_invalid_request(prompt="the " * 2000, stream=True),
    _create_invalid_request(max_tokens=10**400),
    _create_invalid_request(temperature=float("nan")),
    _create_invalid_request(n=128),
    _create_invalid_request(stop=[""]),
    _create_invalid_request(logit_bias={"99999": 1}),
    _create_invalid_request(regex="("),
    _create_invalid_request(num_beams=16, max_tokens=200),
    _create_invalid_request(contrastive={"alpah": 0.1}),
    _create_invalid_request(contrastive={"amateur_temperature": 10**400}),
    _create_invalid_request(contrastive={"terms": [{"model": "other", "weight": 1}]}),
    _create_invalid_request(path=CHAT_PATH, messages=[]),
    _create_invalid_request(path=CHAT_PATH, messages=[{"role": "system", "content": "the"}]),
    _create_invalid_request(
        path=CHAT_PATH, messages=[{"role": "user", "content": [{"type": "image_url"}]}]
    ),
]
