"""The request fields that are inputs of the chat template."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from counterpoint.errors import RequestError
from counterpoint.params.base import Schema, reject_unsupported_fields
from counterpoint.params.tools import Tool, ToolChoice


class TextPart(Schema):
    type: Literal["text"]
    """Images, audio and files are not supported."""

    text: str
    """The part's text."""


class FunctionCall(Schema):
    name: str
    """The function that was called."""

    arguments: str
    """Its arguments, as JSON text."""


class MessageToolCall(Schema):
    id: str
    """The id that the result's `tool_call_id` refers to."""

    function: FunctionCall
    """The call, as it was returned."""

    def to_template_input(self) -> dict[str, Any]:
        """Return the call with its arguments parsed from JSON. Invalid JSON is passed as text."""
        function = self.function.model_dump()
        with suppress(ValueError):
            function["arguments"] = from_json(self.function.arguments, allow_inf_nan=False)
        return {"id": self.id, "type": "function", "function": function}


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """`developer` becomes `system`, unless the chat template supports it."""

    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    """Text, or parts that are joined by line breaks. A control token's name stays plain text.
    Only the assistant's may be left out."""

    name: str | None = None
    """The speaker's name, for templates that show it."""

    tool_calls: list[MessageToolCall] = Field(default=[], fail_fast=True)
    """The calls in an assistant's message."""

    tool_call_id: str | None = None
    """The call that a tool's message answers."""

    reasoning: str | None = None
    """The assistant's reasoning, for templates that show it."""

    reasoning_content: str | None = None
    """Another name for `reasoning`."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_fields(cls, data: Any) -> Any:
        return reject_unsupported_fields(data, {"function_call": []}, "messages[].")

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("should have content")
        return self

    def to_template_input(self) -> dict[str, Any]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        optional_fields = {
            "name": self.name,
            "tool_calls": [call.to_template_input() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        present_fields = {name: value for name, value in optional_fields.items() if value}
        return {"role": self.role, "content": text, **present_fields}


Messages = Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]


class ChatTemplateParams(Schema):
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Variables for the chat template, such as `enable_thinking`."""

    tools: list[Tool] = Field(default=[], max_length=128, fail_fast=True)
    """Functions that the model may call."""

    tool_choice: ToolChoice = "auto"
    """`auto` lets the model decide, and `none` hides the tools. `required`, or one function by
    name, is enforced."""

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise RequestError("tools should each have a unique name.", "tools")
        choice = self.tool_choice
        if choice == "required" and not names:
            raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
        if not isinstance(choice, str) and choice.function.name not in names:
            raise RequestError("tool_choice should name one of the tools.", "tool_choice")
        return self

    @property
    def visible_tools(self) -> list[dict[str, Any]]:
        """The tools that the chat template receives."""
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_unset=True) for tool in tools]


class ChatParams(ChatTemplateParams):
    """A conversation and its tools."""

    messages: Messages
    """The conversation so far."""

    parallel_tool_calls: bool = True
    """`false` allows at most one call in a message."""
