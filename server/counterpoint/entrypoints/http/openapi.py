"""Customizes `/openapi.json`."""

import json
from functools import cache
from typing import Any

from fastapi import FastAPI

from counterpoint.entrypoints.http.openai.errors import ErrorResponse

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Rejected; the message says what to change."},
    "5XX": {"model": ErrorResponse, "description": "The model failed, or is not ready."},
}

# Class name -> published name. Generated clients depend on the latter.
_PUBLISHED_SCHEMA_NAMES = {
    "ContrastiveParams": "Contrast",
    "DetokenizeResponse": "Text",
    "ErrorResponse": "ErrorReply",
    "MessageToolCall": "PastCall",
    "ModelCard": "Model",
    "NamedFunction": "Named",
    "NamedToolChoice": "NamedChoice",
    "PromptTokensDetails": "PromptDetails",
    "TermParams": "TermFields",
    "TokenizeResponse": "Tokens",
}


def pin_schema_names(app: FastAPI) -> None:
    """Apply `_PUBLISHED_SCHEMA_NAMES` to the OpenAPI document of `app`.

    pydantic names a schema after its class, and has no option to change that.
    """
    generate_document = app.openapi

    @cache
    def generate_pinned_document() -> Any:
        text = json.dumps(generate_document())
        for class_name, published_name in _PUBLISHED_SCHEMA_NAMES.items():
            text = text.replace(f'/schemas/{class_name}"', f'/schemas/{published_name}"')
        document = json.loads(text)
        schemas = document["components"]["schemas"]
        for class_name, published_name in _PUBLISHED_SCHEMA_NAMES.items():
            schemas[published_name] = schemas.pop(class_name) | {"title": published_name}
        return document

    app.openapi = generate_pinned_document  # type: ignore[method-assign]
