"""Converts exceptions to HTTP responses with OpenAI's error body."""

import json
from collections.abc import Mapping

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as StarletteHTTPException

from counterpoint.entrypoints.http.openai.errors import (
    ErrorResponse,
    create_error_body,
    get_status_and_body,
)
from counterpoint.errors import CounterpointError, QueueFullError, RequestTimeoutError
from counterpoint.params.validation import convert_validation_errors

RETRY_HEADERS = {"Retry-After": "1"}


def install_exception_handlers(app: FastAPI) -> None:
    for exception_type in CounterpointError, RequestValidationError, StarletteHTTPException:
        app.add_exception_handler(exception_type, _handle_exception)


def create_error_response(
    status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return _encode_response(status, create_error_body(status, message, code=code), headers)


async def _handle_exception(request: Request, error: Exception) -> Response:
    match error:
        case QueueFullError() | RequestTimeoutError():
            return _encode_response(*get_status_and_body(error), RETRY_HEADERS)
        case CounterpointError():
            return _encode_response(*get_status_and_body(error))
        case RequestValidationError():
            # FastAPI starts each location with "body".
            errors = [item | {"loc": item["loc"][1:]} for item in error.errors()]
            request_error = convert_validation_errors(errors, error.body)
            return _encode_response(*get_status_and_body(request_error))
        case HTTPException():
            return create_error_response(error.status_code, error.detail, headers=error.headers)
        case StarletteHTTPException():  # from the router: an unknown path or method
            message = f"{error.detail}: {request.method} {request.url.path}. See /docs."
            return create_error_response(error.status_code, message, headers=error.headers)
    raise error


def _encode_response(
    status: int, body: ErrorResponse, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, since a message may quote text that UTF-8 cannot encode.
    return Response(json.dumps(body), status, headers, "application/json")
