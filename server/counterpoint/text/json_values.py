"""A type and a traversal for parsed JSON."""

from collections.abc import Callable, Mapping
from typing import Any

type JsonObject = Mapping[str, Any]


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to every string in a JSON value, keys included."""
    match value:
        case str():
            return transform(value)
        case Mapping():
            return {transform(key): map_strings(item, transform) for key, item in value.items()}
        case list():
            return [map_strings(item, transform) for item in value]
    return value
