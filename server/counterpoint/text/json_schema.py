"""Traverses JSON schemas, and rewrites them to avoid numbers that llguidance would round.

llguidance stores a schema's numbers as float64, which is exact only for safe integers: those whose
magnitude is at most `MAX_SAFE_INTEGER`. Larger numbers are called unsafe here.
"""

import math
import operator
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, TypeGuard
from urllib.parse import unquote

from counterpoint.text.json_values import JsonObject

MAX_SAFE_INTEGER = 2**53 - 1
# With a larger `multipleOf`, llguidance's 32-bit remainder overflows and compilation may never end.
MAX_MULTIPLE_OF = 400_000_000
# The limit on subschema visits per document. It bounds the work on long chains of references.
MAX_VISITS = 200_000

BOUND_OPERATORS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_DEFINITION_KEYWORDS = {"$defs", "definitions"}
_MAPPING_KEYWORDS = {"properties", "patternProperties", *_DEFINITION_KEYWORDS}
_SUBSCHEMA_KEYWORDS = {"additionalProperties", "additionalItems", "items", "prefixItems"}
_SUBSCHEMA_KEYWORDS |= {"allOf", "anyOf", "oneOf"}


class UnsupportedSchemaError(Exception):
    """The schema cannot be enforced exactly."""


class SchemaDocument:
    """A root schema, against which its subschemas' references are resolved."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._num_visits = 0

    def resolve_reference(self, reference: Any) -> Any:
        """Return the target of a local JSON pointer, or None."""
        prefix, *segments = unquote(str(reference)).split("/")
        target: Any = self._root
        try:
            for segment in segments:
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return target if prefix == "#" else None

    def has_unsafe_number(self, schema: Any) -> bool:
        """Whether `schema`, or a schema that it nests or references, has an unsafe number."""
        pending, visited_ids = [schema], set()
        while pending:
            current = pending.pop()
            if not isinstance(current, dict) or id(current) in visited_ids:
                continue
            visited_ids.add(id(current))
            self._count_visit()
            _check_multiple_of(current)
            if is_unsafe([current.get(keyword) for keyword in ("const", "enum", *BOUND_OPERATORS)]):
                return True
            _map_subschemas(current, pending.append)
            pending.append(self.resolve_reference(current.get("$ref")))
        return False

    def bundle_safe_schema(self, schema: JsonObject) -> dict[str, Any]:
        """Return a standalone copy of `schema`, with its bounds narrowed to the safe range."""
        references: list[str] = []

        def rewrite_schema(subschema: Any) -> Any:
            if not isinstance(subschema, dict):
                return subschema
            self._count_visit()
            _check_multiple_of(subschema)
            omitted = {"$id", *_DEFINITION_KEYWORDS}
            copy = {key: value for key, value in subschema.items() if key not in omitted}
            if "$ref" in copy:
                if copy["$ref"] not in references:
                    references.append(copy["$ref"])
                copy["$ref"] = f"#/$defs/{references.index(copy['$ref'])}"
            return _map_subschemas(_clamp_bounds(copy), rewrite_schema)

        bundle = rewrite_schema(schema)
        definitions = {}
        for index, reference in enumerate(references):  # rewrite_schema appends to the list
            if (target := self.resolve_reference(reference)) is None:
                raise UnsupportedSchemaError(f"$ref {reference!r} is not a pointer into the schema")
            definitions[str(index)] = rewrite_schema(target)
        return {**bundle, "$defs": definitions}

    def _count_visit(self) -> None:
        self._num_visits += 1
        if self._num_visits > MAX_VISITS:
            raise UnsupportedSchemaError("the schema is too complex")


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def is_unsafe(value: Any) -> bool:
    """Whether a JSON value contains a number beyond `MAX_SAFE_INTEGER`."""
    if isinstance(value, dict):
        return any(map(is_unsafe, value.values()))
    if isinstance(value, list):
        return any(map(is_unsafe, value))
    return is_number(value) and abs(value) > MAX_SAFE_INTEGER


def iterate_bounds(schema: JsonObject) -> Iterator[tuple[str, float]]:
    """Yield each bound's keyword and value.

    Draft 4's `{"minimum": 1, "exclusiveMinimum": true}` is yielded as `("exclusiveMinimum", 1)`.
    """
    for keyword in BOUND_OPERATORS:
        if is_number(bound := schema.get(keyword)):
            exclusive_keyword = f"exclusive{keyword.title()}"
            yield exclusive_keyword if schema.get(exclusive_keyword) is True else keyword, bound


def get_integer_range(schema: JsonObject, max_magnitude: int) -> tuple[int, int]:
    """Return the lowest and highest integers within the bounds and within `max_magnitude`."""
    lowest, highest = -max_magnitude, max_magnitude
    for keyword, bound in iterate_bounds(schema):
        match keyword:
            case "minimum":
                lowest = max(lowest, math.ceil(bound))
            case "exclusiveMinimum":
                lowest = max(lowest, math.floor(bound) + 1)
            case "maximum":
                highest = min(highest, math.floor(bound))
            case "exclusiveMaximum":
                highest = min(highest, math.ceil(bound) - 1)
    return lowest, highest


def allows_safe_numbers(schema: JsonObject) -> bool:
    """Whether all values in the safe range satisfy every unsafe bound."""
    return all(
        BOUND_OPERATORS[keyword](0, bound)
        for keyword, bound in iterate_bounds(schema)
        if is_unsafe(bound)
    )


def _check_multiple_of(schema: JsonObject) -> None:
    if is_number(schema.get("multipleOf")):
        digits = format(Decimal(str(schema["multipleOf"])).normalize(), "f").replace(".", "")
        if int(digits) > MAX_MULTIPLE_OF:
            raise UnsupportedSchemaError(
                f"multipleOf, without its decimal point, must be at most {MAX_MULTIPLE_OF}"
            )


def _clamp_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    if is_unsafe([schema.get("const"), schema.get("enum")]) or not allows_safe_numbers(schema):
        raise UnsupportedSchemaError(
            f"an integer beyond {MAX_SAFE_INTEGER} can be required only through properties, "
            "additionalProperties, items, prefixItems, anyOf and $ref"
        )
    return schema | {
        keyword: MAX_SAFE_INTEGER if schema[keyword] > 0 else -MAX_SAFE_INTEGER
        for keyword in BOUND_OPERATORS
        if is_number(schema.get(keyword)) and is_unsafe(schema[keyword])
    }


def _map_subschemas(schema: JsonObject, transform: Callable[[Any], Any]) -> dict[str, Any]:
    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            mapped[keyword] = {name: transform(item) for name, item in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            is_list = isinstance(value, list)
            mapped[keyword] = list(map(transform, value)) if is_list else transform(value)
    return mapped
