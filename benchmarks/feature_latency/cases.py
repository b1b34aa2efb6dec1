"""The requests of each case. Their prompts are disjoint from those of `benchmarks.run`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle
from random import Random
from typing import Any

from benchmarks.arithmetic_prompts import generate_problems
from benchmarks.workloads import NEW_TOKENS

RequestBody = dict[str, Any]

CONCURRENCY_LEVELS = (1, 4, 16, 128)
PROMPT_LENGTHS = (10, 1000, 4000)
REQUESTS_PER_FEATURE = 3  # sent sequentially
_ARRIVAL_WINDOW_SECONDS = 1.0

_ARRAY_SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 100}
_NEGATIVE_PROMPT_TERM = {
    "model": "expert",
    "weight": -0.5,
    "messages": [{"role": "user", "content": "Go on."}],
}
FEATURES: dict[str, RequestBody] = {
    "Chat, plain": {},
    "Chat, streamed": {"stream": True},
    "Contrast off": {"contrastive": False},
    "Sampling": {"temperature": 1},
    "Sampling, alpha 0, `top_p` 0.9": {"temperature": 1, "top_p": 0.9, "contrastive": {"alpha": 0}},
    "Three penalties": {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
    },
    "`n` 4, sampling": {"n": 4, "temperature": 1},
    "5 beams": {"num_beams": 5},
    "A negative prompt": {"contrastive": {"base_weight": 1.5, "terms": [_NEGATIVE_PROMPT_TERM]}},
    "A JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": _ARRAY_SCHEMA}},
        "ignore_eos": False,
    },
    "Top-5 logprobs": {"logprobs": True, "top_logprobs": 5},
    "`explain` 10": {"contrastive": {"explain": 10}},
}


@dataclass(frozen=True)
class ClientSchedule:
    """One client's requests, sent sequentially after an initial delay."""

    bodies: Sequence[RequestBody]
    delay_seconds: float = 0.0


@dataclass(frozen=True)
class BenchmarkCase:
    """The client schedules that are timed together, as one row of the results."""

    name: str
    clients: Sequence[ClientSchedule]
    warmup_bodies: Sequence[RequestBody] = ()  # not timed; they fill the prefix cache


class PromptSource:
    """Provides prompts. Generated ones are new on each call, so they miss the prefix cache."""

    def __init__(self, encode_text: Callable[[str], list[int]]) -> None:
        prompt_directory = files("counterpoint.evaluation") / "default_prompts"
        self.chat_prompts = (prompt_directory / "chat.txt").read_text().splitlines()
        self.text_prompts = (prompt_directory / "text.txt").read_text().splitlines()
        self._encode_text = encode_text
        self._problems = generate_problems(10**6, seed=9)

    def generate_prompt(self) -> str:
        return str(next(self._problems)["prompt"])

    def generate_token_ids(self, count: int) -> list[int]:
        token_ids: list[int] = []
        while len(token_ids) < count:
            token_ids += self._encode_text(self.generate_prompt() + "\n")
        return token_ids[:count]


def build_chat_body(*turns: str, **fields: Any) -> RequestBody:
    roles = cycle(("user", "assistant"))
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return _build_body(messages=messages, **fields)


def build_completion_body(prompt: str | list[int], **fields: Any) -> RequestBody:
    return _build_body(prompt=prompt, **fields)


def _build_body(**fields: Any) -> RequestBody:
    body = {"max_tokens": NEW_TOKENS, "temperature": 0, "seed": 0, "ignore_eos": True} | fields
    return body | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})


def build_cases(prompts: PromptSource) -> Iterator[BenchmarkCase]:
    yield from _build_feature_cases(prompts)
    yield from _build_concurrency_cases(prompts)
    yield from _build_long_prompt_cases(prompts)
    yield from _build_prefix_cache_cases(prompts)


def _build_feature_cases(prompts: PromptSource) -> Iterator[BenchmarkCase]:
    # These cases use the same prompts. A distinct cache_salt prevents prefix-cache hits among them.
    for name, fields in FEATURES.items():
        bodies = [
            build_chat_body(prompt, cache_salt=name, **fields)
            for prompt in prompts.chat_prompts[:REQUESTS_PER_FEATURE]
        ]
        yield BenchmarkCase(name, [ClientSchedule(bodies)])
    for name, stream in ("Completions, plain", False), ("Completions, streamed", True):
        bodies = [
            build_completion_body(prompt, cache_salt=name, stream=stream)
            for prompt in prompts.text_prompts[:REQUESTS_PER_FEATURE]
        ]
        yield BenchmarkCase(name, [ClientSchedule(bodies)])


def _build_concurrency_cases(prompts: PromptSource) -> Iterator[BenchmarkCase]:
    rng = Random(0)
    for num_clients in CONCURRENCY_LEVELS:
        output_lengths = [rng.randint(8, 2 * NEW_TOKENS - 8) for _ in range(num_clients)]
        delays = [0, *(rng.uniform(0, _ARRIVAL_WINDOW_SECONDS) for _ in range(num_clients - 1))]
        clients = []
        for output_length, delay in zip(output_lengths, delays, strict=True):
            body = build_chat_body(prompts.generate_prompt(), max_tokens=output_length, stream=True)
            clients.append(ClientSchedule([body], delay))
        noun = "clients" if num_clients > 1 else "client"
        yield BenchmarkCase(f"{num_clients} {noun}, ragged", clients)


def _build_long_prompt_cases(prompts: PromptSource) -> Iterator[BenchmarkCase]:
    for length in PROMPT_LENGTHS:
        body = build_completion_body(prompts.generate_token_ids(length))
        yield BenchmarkCase(f"A prompt of {length:,}", [ClientSchedule([body])])
    for length in PROMPT_LENGTHS[1:]:
        token_ids = prompts.generate_token_ids(length)
        body = build_completion_body(token_ids, max_tokens=0, echo=True, logprobs=1)
        yield BenchmarkCase(f"Scoring {length:,}", [ClientSchedule([body])])


def _build_prefix_cache_cases(prompts: PromptSource) -> Iterator[BenchmarkCase]:
    prefix_ids = prompts.generate_token_ids(1000)
    bodies = [build_completion_body(prefix_ids + prompts.generate_token_ids(30)) for _ in range(16)]
    yield BenchmarkCase(
        "16 clients, 1,000 shared",
        clients=[ClientSchedule([body]) for body in bodies],
        warmup_bodies=[build_completion_body(prefix_ids, max_tokens=8)],
    )
    turns = [prompts.generate_prompt() for _ in range(41)]  # 21 user and 20 assistant messages
    yield BenchmarkCase(
        "Turn 21 of a chat",
        clients=[ClientSchedule([build_chat_body(*turns)])],
        warmup_bodies=[build_chat_body(*turns[:-2], max_tokens=8)],
    )
