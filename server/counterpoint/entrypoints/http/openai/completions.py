"""The request and response of `POST /v1/completions`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypedDict, cast

from pydantic import ConfigDict, Field, model_validator

from counterpoint.entrypoints.http.openai.explain import ExplainField, serialize_explanations
from counterpoint.entrypoints.http.openai.protocol import (
    GenerationRequest,
    ResponseBase,
    ResponseSerializer,
    clamp_logprob,
)
from counterpoint.outputs import CompletionOutput, TokenLogprobs
from counterpoint.params.base import TokenIds, reject_unsupported_fields
from counterpoint.params.sampling import CompletionParams

if TYPE_CHECKING:  # they import transformers
    from counterpoint.frontend.choice_state import ChoiceState
    from counterpoint.frontend.input_processor import InputProcessor

COMPLETIONS_PATH = "/v1/completions"
_FAIL_FAST = Field(fail_fast=True)

EXAMPLE: dict[str, Any] = {
    "prompt": "The best way to learn a new language is",
    "max_tokens": 40,
    "temperature": 0,
}


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ExplainField):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Completion(ResponseBase):
    choices: list[CompletionChoice]


class CompletionSerializer(ResponseSerializer):
    id_prefix = "cmpl"
    object_type = chunk_object_type = "text_completion"

    def serialize_choice(self, output: CompletionOutput) -> CompletionChoice:
        return {
            "index": output.index,
            "text": output.text,
            "logprobs": None if output.logprobs is None else _serialize_logprobs(output.logprobs),
            "finish_reason": output.finish_reason,
            **serialize_explanations(output),
        }

    def serialize_delta(self, delta: CompletionOutput, is_first: bool) -> list[Mapping[str, Any]]:
        return [self.serialize_choice(delta)]


class CompletionRequest(CompletionParams, GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})
    serializer: ClassVar[ResponseSerializer] = CompletionSerializer()

    prompt: (
        str | TokenIds | Annotated[list[str], _FAIL_FAST] | Annotated[list[TokenIds], _FAIL_FAST]
    )
    """Text, token ids, or a list of either. Special tokens in text are parsed as such.
    Empty text starts from the BOS token."""

    @model_validator(mode="before")
    @classmethod
    def _reject_tools(cls, data: Any) -> Any:
        return reject_unsupported_fields(data, {"tools": [[]], "tool_choice": ["none", "auto"]})

    @property
    def prompts(self) -> list[str] | list[list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if not self.prompt or isinstance(self.prompt[0], int):
            return [cast(list[int], self.prompt)]
        return self.prompt

    @property
    def num_choices(self) -> int:
        return self.n * len(self.prompts)

    def create_choices(self, processor: InputProcessor, tenant_salt: str) -> list[ChoiceState]:
        return processor.process_prompts(
            self.prompts, self, model_name=self.model, tenant_salt=tenant_salt
        )


def _serialize_logprobs(entries: list[TokenLogprobs]) -> CompletionLogprobs:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [
            None if entry.logprob is None else clamp_logprob(entry.logprob) for entry in entries
        ],
        "top_logprobs": [_serialize_top_logprobs(entry) for entry in entries],
        "text_offset": [entry.text_offset for entry in entries],
    }


def _serialize_top_logprobs(entry: TokenLogprobs) -> dict[str, float] | None:
    """Return the logprobs of the top tokens and of the sampled token, keyed by token text.

    Of two tokens with the same text, the more likely is kept.
    """
    if entry.logprob is None:
        return None
    logprobs_by_token: dict[str, float] = {}
    for alternative in entry.top_logprobs:
        logprobs_by_token.setdefault(alternative.token, clamp_logprob(alternative.logprob))
    logprobs_by_token.setdefault(entry.token, clamp_logprob(entry.logprob))
    return logprobs_by_token
