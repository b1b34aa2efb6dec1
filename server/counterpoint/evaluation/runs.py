"""Runs a decoding method on the prompts as OpenAI requests, and caches the completed run."""

import hashlib
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, TypeAdapter, ValidationError
from tqdm import tqdm

from counterpoint.atomic_write import open_atomic
from counterpoint.concurrency import run_concurrently
from counterpoint.errors import CounterpointError, InputError
from counterpoint.evaluation.methods import RequestFields
from counterpoint.evaluation.prompts import Prompt

# Takes the path and body of an OpenAI request, and returns the body of the response. It raises
# `CounterpointError` if the request fails.
type Client = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class Sample:
    """The output for one prompt. The aliases are the keys in a cached run."""

    text: str
    num_tokens: Annotated[int, Field(alias="tokens")] = 0
    num_scored_tokens: Annotated[int, Field(alias="scored")] = 0  # tokens with a logprob
    logprob: float = 0.0  # the expert's log-probability, summed over the scored tokens


@dataclass(frozen=True)
class Run:
    """One method's outputs for all prompts, and the wall-clock time that they took."""

    samples: list[Sample]  # one per prompt
    seconds: PositiveFloat


@dataclass(frozen=True)
class MethodRunner:
    client: Client
    prompts: Sequence[Prompt]
    concurrency: int

    async def validate_method(self, method_name: str, fields: RequestFields) -> None:
        """Request one token, so that invalid `fields` raise before any method runs."""
        one_token_fields = fields | {"max_tokens": 1, "min_tokens": 0}
        await self._generate_sample(method_name, one_token_fields, self.prompts[0])

    async def run_method(self, method_name: str, fields: RequestFields) -> Run:
        samples: dict[int, Sample] = {}
        # Longest first, so that a prompt that exceeds the context length fails early.
        queue = iter(sorted(enumerate(self.prompts), key=lambda item: -len(item[1].text)))
        progress_bar = tqdm(
            desc=method_name, total=len(self.prompts), unit="prompt", leave=False, disable=None
        )

        async def consume_queue() -> None:
            for index, prompt in queue:
                request_fields = fields | {
                    "seed": hash((fields["seed"], index)),  # independent sampling per prompt
                    "cache_salt": method_name,  # no prefix cache hits from another method
                }
                samples[index] = await self._generate_sample(method_name, request_fields, prompt)
                progress_bar.update()

        start_time = time.perf_counter()
        with progress_bar:
            await run_concurrently(consume_queue() for _ in range(self.concurrency))
        return Run([samples[index] for index in sorted(samples)], time.perf_counter() - start_time)

    async def _generate_sample(
        self, method_name: str, fields: RequestFields, prompt: Prompt
    ) -> Sample:
        route, prompt_fields = prompt.build_request()
        try:
            body = await self.client(route, fields | prompt_fields)
        except CounterpointError as error:
            raise InputError(f"{prompt.location}, with {method_name}: {error}") from error
        [choice] = body["choices"]
        if prompt.messages:
            text = choice["message"]["content"] or ""
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        else:
            text, logprobs = choice["text"], choice["logprobs"]["token_logprobs"]
        return Sample(text, body["usage"]["completion_tokens"], len(logprobs), sum(logprobs))


class RunCache:
    """Stores each completed run in a file named by a digest of `base_key` and the run's fields."""

    def __init__(self, directory: Path, base_key: object, num_prompts: int) -> None:
        self._directory = directory
        self._base_key = repr(base_key)
        self._num_prompts = num_prompts
        self._run_adapter = TypeAdapter(Run)
        directory.mkdir(parents=True, exist_ok=True)

    def load_run(self, fields: RequestFields) -> Run | None:
        """Return the cached run. A corrupt file is a cache miss, and `save_run` replaces it."""
        try:
            run = self._run_adapter.validate_json(self._get_path(fields).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return run if len(run.samples) == self._num_prompts else None

    def save_run(self, fields: RequestFields, run: Run) -> None:
        with open_atomic(self._get_path(fields)) as file:
            file.write(json.dumps(self._run_adapter.dump_python(run, by_alias=True)).encode())

    def _get_path(self, fields: RequestFields) -> Path:
        digest = hashlib.sha256(json.dumps([self._base_key, fields], sort_keys=True).encode())
        return self._directory / f"{digest.hexdigest()[:16]}.json"
