"""Builds the parts of an OpenAI response. It does not depend on how they are sent."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from counterpoint.entrypoints.http.openai.protocol import GenerationRequest, Usage
from counterpoint.frontend.async_llm import AsyncLLM
from counterpoint.frontend.threads import run_by_input_size
from counterpoint.outputs import CompletionOutput

if TYPE_CHECKING:  # it imports transformers
    from counterpoint.frontend.choice_state import ChoiceState


class ResponseBuilder:
    """Builds the response to one request. The caller submits `choices` to the `AsyncLLM`."""

    def __init__(
        self, request: GenerationRequest, choices: Sequence[ChoiceState], model_name: str
    ) -> None:
        self.request = request
        self.choices = choices
        self._serializer = request.serializer
        self._started_choice_indices: set[int] = set()
        # The fields that are the same in every chunk.
        self.common_fields = {
            "id": f"{self._serializer.id_prefix}-{uuid.uuid4().hex}",
            "object": (
                self._serializer.chunk_object_type
                if request.stream
                else self._serializer.object_type
            ),
            "created": int(time.time()),
            "model": model_name,
        }

    @classmethod
    async def from_request(
        cls, llm: AsyncLLM, request: GenerationRequest, num_body_bytes: int, tenant_salt: str = ""
    ) -> Self:
        """Validate and tokenize `request`. Raises `RequestError` if the engine cannot serve it."""
        create_choices = partial(request.create_choices, llm.input_processor, tenant_salt)
        choices = await run_by_input_size(num_body_bytes * request.num_choices, create_choices)
        return cls(request, choices, llm.model.resolve_name(request.model))

    async def serialize_finished_choices(self) -> AsyncIterator[Mapping[str, Any]]:
        for choice in self.choices:
            if choice.index:
                await asyncio.sleep(0)  # many long choices would block the event loop for seconds
            yield self._serializer.serialize_choice(choice.take_output())

    def serialize_deltas(self, choices: Iterable[ChoiceState]) -> list[Mapping[str, Any]]:
        """Return one serialized choice for each chunk to send."""
        chunk_choices = []
        for choice in choices:
            delta = choice.take_output()
            is_first = delta.index not in self._started_choice_indices
            self._started_choice_indices.add(delta.index)
            if is_first or _has_output(delta):
                chunk_choices += self._serializer.serialize_delta(delta, is_first)
        return chunk_choices

    def create_chunk(self, choices: list[Mapping[str, Any]]) -> dict[str, Any]:
        chunk = {**self.common_fields, "choices": choices}
        return chunk | {"usage": None} if self.request.stream_options.include_usage else chunk

    def create_final_object(self, choices: list[Mapping[str, Any]]) -> dict[str, Any]:
        """Return a whole response or, with no `choices`, the usage chunk of a stream."""
        return {**self.common_fields, "choices": choices, "usage": self._compute_usage()}

    def _compute_usage(self) -> Usage:
        # A prompt counts once, however many choices it has.
        first_choices = self.choices[:: self.request.n]
        num_prompt_tokens = sum(len(choice.request.prompt) for choice in first_choices)
        num_cached_tokens = sum(choice.num_cached_tokens for choice in first_choices)
        num_output_tokens = sum(choice.num_output_tokens for choice in self.choices)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }


def _has_output(delta: CompletionOutput) -> bool:
    """Return whether `delta` has anything to send. Its tokens' text may still be buffered."""
    has_message = delta.text or delta.reasoning or delta.tool_calls
    return bool(has_message or delta.logprobs or delta.explain or delta.finish_reason)
