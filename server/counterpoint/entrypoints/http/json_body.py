"""Parses a JSON request body, and checks its size and values before schema validation."""

import json
from typing import Any

from counterpoint.errors import BodyTooLargeError, RequestError
from counterpoint.params.validation import TOO_DEEP_MESSAGE, check_json_values

MAX_BODY_BYTES = 8 * 2**20


def check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise BodyTooLargeError(f"The body is over the limit of {MAX_BODY_BYTES} bytes; send less.")


def parse_json_body(raw_body: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw_body)  # for bytes, json.loads handles a byte-order mark
    except RecursionError:
        raise RequestError(TOO_DEEP_MESSAGE) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The body should be a JSON object.")
    check_json_values(body)
    return body
