"""Validates JSON-like values, and reports a failure as a `RequestError` that names the field."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from counterpoint.errors import RequestError
from counterpoint.params.base import is_whole_float

MAX_DEPTH = 64
MAX_VALUES = 200_000  # each takes microseconds to validate; token ids are cheaper and not counted
TOO_DEEP_MESSAGE = f"The body is nested more than {MAX_DEPTH} levels deep; flatten it."

_SURROGATE = re.compile("[\ud800-\udfff]")

type FieldPath = tuple[str | int, ...]
type PydanticError = Mapping[str, Any]


def validate_fields[T: BaseModel](schema: type[T], fields: dict[str, Any]) -> T:
    """Convert `fields` to `schema`. Call `check_json_values` on them first."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise convert_validation_errors(error.errors(), fields) from None


def check_json_values(fields: dict[str, Any]) -> None:
    """Reject non-finite numbers, unpaired surrogates, deep nesting and too many values."""
    _check_value(fields, (), itertools.count())


def convert_validation_errors(errors: Sequence[PydanticError], fields: Any) -> RequestError:
    """Reduce pydantic's `errors` for the input `fields` to one error.

    A union has one error for each member. The error with the longest path is taken to be from the
    member that the client intended.
    """
    for error in errors:
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, RequestError):
            return cause
    paths = [_get_error_path(error, fields) for error in errors]
    deepest_path = max(paths, key=len)
    deepest_errors = [
        error for error, path in zip(errors, paths, strict=True) if path == deepest_path
    ]
    non_type_errors = [error for error in deepest_errors if not error["type"].endswith("_type")]
    param = _format_path(deepest_path)
    detail = _format_error_detail(non_type_errors or deepest_errors)
    return RequestError(f"{param or 'The body'} {detail}.", param or None)


def _check_value(value: Any, path: FieldPath, value_counter: Iterator[int]) -> None:
    if len(path) > MAX_DEPTH:
        raise RequestError(TOO_DEEP_MESSAGE, _format_path(path[:1]))
    if next(value_counter) > MAX_VALUES:
        param = _format_path(path[:1])
        raise RequestError(f"{param} takes the body past {MAX_VALUES} values; send fewer.", param)
    match value:
        case float() if not math.isfinite(value):
            param = _format_path(path)
            raise RequestError(f"{param} should be a finite number.", param)
        case str():
            _check_surrogates(value, path)
        case dict():
            for key, item in value.items():
                _check_surrogates(str(key), (*path, key))
                _check_value(item, (*path, key), value_counter)
        case list():
            for index, item in enumerate(value):
                # Integers are skipped, so that token ids do not count against `MAX_VALUES`.
                if not (isinstance(item, int) or is_whole_float(item)):
                    _check_value(item, (*path, index), value_counter)


def _check_surrogates(text: str, path: FieldPath) -> None:
    if _SURROGATE.search(text):
        param = _format_path(path)
        raise RequestError(f"{param} holds half a surrogate pair; send whole characters.", param)


def _format_path(path: FieldPath) -> str:
    """Format `path` as OpenAI does: `messages[0].content`."""
    segments = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return "".join(segments).removeprefix(".")


def _get_error_path(error: PydanticError, value: Any) -> FieldPath:
    """Return the location of `error` in `value`, without the labels of union members."""
    path = []
    location = error["loc"]
    is_missing = error["type"] == "missing"
    for key in location[:-1] if is_missing else location:
        is_dict_key = isinstance(value, dict) and key in value
        is_list_index = isinstance(value, list) and isinstance(key, int) and key < len(value)
        if is_dict_key or is_list_index:
            path.append(key)
            value = value[key]
    return (*path, *location[-1:]) if is_missing else tuple(path)


def _format_error_detail(errors: Sequence[PydanticError]) -> str:
    """Return the text that follows the field's name in the message."""
    match errors[0]["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden":
            return "is not a known field; check its spelling against /docs"
        case "value_error":
            return str(errors[0]["ctx"]["error"])
    return "should " + " or ".join(dict.fromkeys(map(_extract_requirement, errors)))


def _extract_requirement(error: PydanticError) -> str:
    """Return what follows "Input should" or "List should" in the message, in JSON's terms."""
    requirement: str = error["msg"].split("should ", 1)[-1]
    if requirement.startswith("be a valid dictionary"):
        return "be an object"
    return requirement.replace(" after validation", "")
