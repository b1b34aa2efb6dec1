"""The request and response fields that completions and chat share."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

from pydantic import model_validator

from counterpoint.outputs import CompletionOutput
from counterpoint.params.base import Schema, reject_unsupported_fields
from counterpoint.params.sampling import GenerationParams

if TYPE_CHECKING:  # they import transformers
    from counterpoint.frontend.choice_state import ChoiceState
    from counterpoint.frontend.input_processor import InputProcessor

# Each unsupported field, with the values that are accepted because they have no effect. Null is
# always accepted.
_NOOP_VALUES: dict[str, list[Any]] = {
    "audio": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["none"],
    "suffix": [""],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Other servers' names for a grammar. Ignoring them would leave the text unconstrained.
    "grammar": [""],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "structured_outputs": [],
}


class ResponseSerializer:
    """The base class for an endpoint's id prefix, object types and choice serialization."""

    id_prefix: ClassVar[str]
    object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    @abstractmethod
    def serialize_choice(self, output: CompletionOutput) -> Mapping[str, Any]:
        """Return a choice of a response that is not streamed."""

    @abstractmethod
    def serialize_delta(self, delta: CompletionOutput, is_first: bool) -> list[Mapping[str, Any]]:
        """Return one choice for each chunk to send. `is_first` marks a choice's first delta."""


class StreamOptions(Schema):
    include_usage: bool = False
    """End the stream with a chunk that has the usage and no choices."""


class ModelRequest(Schema):
    model: str | None = None
    """An id from `/v1/models`: `NAME` (the default), or `NAME:expert` to disable the contrast."""


class GenerationRequest(GenerationParams, ModelRequest):
    """The base class of the completions and chat bodies."""

    serializer: ClassVar[ResponseSerializer]

    stream: bool = False
    """Send the text as it is generated, in server-sent events."""

    stream_options: StreamOptions = StreamOptions()
    """Applies if `stream` is set."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_fields(cls, data: dict[str, Any]) -> Any:
        # `best_of` has no effect if it equals `n`, because every generated choice is returned.
        return reject_unsupported_fields(data, _NOOP_VALUES | {"best_of": [1, data.get("n")]})

    @property
    def num_choices(self) -> int:
        return self.n

    @abstractmethod
    def create_choices(self, processor: InputProcessor, tenant_salt: str) -> list[ChoiceState]:
        """Pass this request to the method of `processor` that handles its endpoint."""


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class ResponseBase(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


def clamp_logprob(logprob: float) -> float:
    """Return a finite value, since JSON has no infinity. As in OpenAI's API, -inf becomes -9999."""
    return min(max(-9999.0, logprob), sys.float_info.max)
