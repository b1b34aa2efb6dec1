"""The `tools` and `tool_choice` request fields."""

from typing import Annotated, Any, Literal

from pydantic import Field

from counterpoint.params.base import Schema

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class Function(Schema):
    name: FunctionName
    """Letters, digits and `_.:-`."""

    description: str | None = None
    """A description of the function, for the model."""

    parameters: dict[str, Any] | None = None
    """A JSON schema of its arguments. If omitted, it takes none."""

    strict: bool = False
    """Constrain its arguments to the schema even when `tool_choice` is `auto`.

    Under `auto`, this has no effect if the checkpoint has a `response_template`.
    """

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return self.parameters or {"additionalProperties": False}


class Tool(Schema):
    type: Literal["function"]
    """No other type is supported."""

    function: Function
    """The function that the model may call."""


class NamedFunction(Schema):
    name: FunctionName
    """The name of one of `tools`."""


class NamedToolChoice(Schema):
    type: Literal["function"]
    """No other type is supported."""

    function: NamedFunction
    """The function that the model must call, once."""


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice
