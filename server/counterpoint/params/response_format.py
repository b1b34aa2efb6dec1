"""The `response_format` request field."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from counterpoint.params.base import Schema


class JsonSchema(Schema):
    """The schema is always enforced, so OpenAI's `name` and `strict` change nothing."""

    schema_: dict[str, Any] = Field(alias="schema")
    """A JSON schema. One with a keyword that cannot be enforced is rejected."""


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    """Any text, any JSON object, or JSON that matches `json_schema`."""

    json_schema: JsonSchema | None = None
    """Required if `type` is `json_schema`. It is not added to the prompt, so describe the
    output there."""

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('should have a json_schema, as in {"schema": {"type": "object"}}')
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None
