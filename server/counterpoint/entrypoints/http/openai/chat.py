"""The request and response of `POST /v1/chat/completions`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, Field

from counterpoint.entrypoints.http.openai.explain import ExplainField, serialize_explanations
from counterpoint.entrypoints.http.openai.protocol import (
    GenerationRequest,
    ResponseBase,
    ResponseSerializer,
    clamp_logprob,
)
from counterpoint.errors import RequestError
from counterpoint.outputs import CompletionOutput
from counterpoint.params.base import MAX_LOGPROBS
from counterpoint.params.chat import ChatParams

if TYPE_CHECKING:  # they import transformers
    from counterpoint.frontend.choice_state import ChoiceState
    from counterpoint.frontend.input_processor import InputProcessor

CHAT_PATH = "/v1/chat/completions"
EXAMPLE: dict[str, Any] = {
    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
    "max_tokens": 40,
}


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    index: NotRequired[int]  # in a stream
    id: str
    type: Literal["function"]
    function: CalledFunction


class OptionalMessageFields(TypedDict):
    """The optional fields of a message or delta. Clients read either of the reasoning fields."""

    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class AssistantMessage(OptionalMessageFields):
    role: Literal["assistant"]
    content: str | None
    refusal: None


class ChatChoice(ExplainField):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatCompletion(ResponseBase):
    choices: list[ChatChoice]


class ChatSerializer(ResponseSerializer):
    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def serialize_choice(self, output: CompletionOutput) -> ChatChoice:
        return {
            "index": output.index,
            "message": {
                "role": "assistant",
                "content": output.text or (None if output.tool_calls else ""),
                "refusal": None,
                **_serialize_optional_fields(output, is_streamed=False),
            },
            "logprobs": _serialize_logprobs(output),
            "finish_reason": output.finish_reason,
            **serialize_explanations(output),
        }

    def serialize_delta(self, delta: CompletionOutput, is_first: bool) -> list[Mapping[str, Any]]:
        message = {"content": delta.text, **_serialize_optional_fields(delta, is_streamed=True)}
        choice = {
            "index": delta.index,
            "delta": {"role": "assistant", **message} if is_first else message,
            "logprobs": _serialize_logprobs(delta),
            "finish_reason": delta.finish_reason,
            **serialize_explanations(delta),
        }
        if is_first and delta.index and delta.logprobs:
            # For a choice with index > 0, OpenAI's SDK accumulates the first chunk's logprobs
            # twice, so send an empty chunk first.
            empty_choice: dict[str, Any] = {
                "index": delta.index,
                "delta": {},
                "logprobs": None,
                "finish_reason": None,
            }
            return [empty_choice, choice]
        return [choice]


class ChatRequest(ChatParams, GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})
    serializer: ClassVar[ResponseSerializer] = ChatSerializer()

    logprobs: bool = False
    """Return the expert's log-probability of each token."""

    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    """Also return this many most likely tokens at each position. Needs `logprobs`."""

    def create_choices(self, processor: "InputProcessor", tenant_salt: str) -> "list[ChoiceState]":
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        num_logprobs = self.top_logprobs if self.logprobs else None
        return processor.process_chat(
            self, self, num_logprobs, model_name=self.model, tenant_salt=tenant_salt
        )


def _serialize_optional_fields(
    output: CompletionOutput, *, is_streamed: bool
) -> OptionalMessageFields:
    fields: OptionalMessageFields = {}
    if output.reasoning:
        fields["reasoning"] = fields["reasoning_content"] = output.reasoning
    for call in output.tool_calls:
        function: CalledFunction = {"name": call.name, "arguments": call.arguments}
        tool_call: ToolCall = {"id": call.id, "type": "function", "function": function}
        if is_streamed:
            tool_call["index"] = call.index
        fields.setdefault("tool_calls", []).append(tool_call)
    return fields


def _serialize_logprobs(output: CompletionOutput) -> ChatLogprobs | None:
    if output.logprobs is None:
        return None
    content: list[ChosenLogprob] = [
        {
            **_serialize_logprob(entry.token, entry.logprob, entry.token_bytes),
            "top_logprobs": [
                _serialize_logprob(top.token, top.logprob, top.token_bytes)
                for top in entry.top_logprobs
            ],
        }
        for entry in output.logprobs
        if entry.logprob is not None
    ]
    return {"content": content, "refusal": None}


def _serialize_logprob(token: str, logprob: float, token_bytes: bytes) -> TokenLogprob:
    return {"token": token, "logprob": clamp_logprob(logprob), "bytes": list(token_bytes)}
