"""Maps domain errors to HTTP status codes and OpenAI's error body."""

from typing import TypedDict

from counterpoint.errors import (
    BodyTooLargeError,
    CounterpointError,
    EngineUnavailableError,
    QueueFullError,
    RequestError,
    RequestTimeoutError,
)


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: Error


def get_status_and_body(error: CounterpointError) -> tuple[int, ErrorResponse]:
    """Return the status code and the body for `error`."""
    param = code = None
    match error:
        case BodyTooLargeError():
            status = 413
        case RequestError():
            param, code = error.param, error.code
            status = 404 if code in ("model_not_found", "unknown_url") else 400
        case QueueFullError():
            status, code = 429, "queue_full"
        case EngineUnavailableError() | RequestTimeoutError():
            status = 503
        case _:
            status = 500
    return status, create_error_body(status, str(error), param, code)


def create_error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> ErrorResponse:
    client_error_type = "rate_limit_error" if status == 429 else "invalid_request_error"
    error_type = "server_error" if status >= 500 else client_error_type
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
