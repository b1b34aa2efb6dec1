"""Compiles a JSON schema to llguidance's Lark, keeping large integers exact.

A number is unsafe if its magnitude exceeds 2**53 - 1. llguidance's `%json` directive rounds unsafe
integers to float64, and cannot embed a Lark rule. Unsafe integers, and the objects, arrays and
unions that enclose them, are therefore written as Lark rules here; all else is left to `%json`.
"""

import json
from collections import deque
from typing import Any

from counterpoint.text.integer_regex import build_integer_regex
from counterpoint.text.json_schema import (
    BOUND_OPERATORS,
    SchemaDocument,
    UnsupportedSchemaError,
    allows_safe_numbers,
    get_integer_range,
    is_number,
    iterate_bounds,
)
from counterpoint.text.json_values import JsonObject

MAX_GRAMMAR_LENGTH = 100_000  # characters

# One optional space after a separator and none elsewhere, so whitespace cannot use up max_tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMMA, _COLON = "/, ?/", "/: ?/"
_KEY_REGEX = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # one encoding per key, as in json.dumps
_MAX_RANGE_MAGNITUDE = 10**39 - 1  # integer ranges are clamped to this; it covers 128-bit integers
_MAX_ITEMS = 1_000_000  # a `maxItems` of at least this is treated as unbounded

_PYTHON_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "null": (type(None),),
    "number": (int, float),
    "integer": (int,),
}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_NUMBER_KEYWORDS = {"multipleOf", *BOUND_OPERATORS}
_TYPED_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *_STRING_KEYWORDS,
    *_NUMBER_KEYWORDS,
}
# Every keyword that restricts a value. The others are annotations.
_CONSTRAINT_KEYWORDS = {
    *_TYPED_KEYWORDS,
    *("const", "enum", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("additionalItems", "uniqueItems", "contains", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties"),
}


def compile_json_schema(schema: JsonObject, rule_prefix: str) -> str:
    """Return the body of a Lark rule that matches `schema`.

    Any helper rules follow on separate lines, and their names start with `rule_prefix`.
    """
    document = SchemaDocument(schema)
    if not document.has_unsafe_number(schema):
        return _format_json_directive(schema)
    _check_length(len(json.dumps(schema)))
    try:
        return _GrammarBuilder(document, rule_prefix).build_grammar(schema)
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        raise UnsupportedSchemaError("a keyword's value has the wrong type") from error


class _GrammarBuilder:
    def __init__(self, document: SchemaDocument, rule_prefix: str) -> None:
        self._document = document
        self._rule_prefix = rule_prefix
        self._rule_bodies: dict[str, str] = {}
        self._rule_names_by_schema: dict[str, str] = {}
        self._pending_schemas: deque[tuple[str, Any]] = deque()

    def build_grammar(self, schema: JsonObject) -> str:
        start_rule = self._get_schema_rule(schema)
        total_length = 0
        while self._pending_schemas:
            name, subschema = self._pending_schemas.popleft()
            self._rule_bodies[name] = self._compile_schema(subschema)
            total_length += len(self._rule_bodies[name])
            _check_length(total_length)
        rules = [f"{name}: {body}" for name, body in self._rule_bodies.items()]
        return "\n".join([start_rule, *rules])

    def _add_rule(self, body: str, *, is_terminal: bool = False) -> str:
        name = f"{self._rule_prefix}_{len(self._rule_bodies)}"
        name = name.upper() if is_terminal else name
        self._rule_bodies[name] = body
        return name

    def _get_schema_rule(self, schema: Any) -> str:
        """Return the schema's rule name. Compilation is deferred, so that `$ref` may recurse."""
        if schema is False:
            raise UnsupportedSchemaError("a required value has the schema false")
        constraints = _get_constraints(schema)
        key = json.dumps(constraints)
        if key not in self._rule_names_by_schema:
            self._rule_names_by_schema[key] = self._add_rule("")
            self._pending_schemas.append((self._rule_names_by_schema[key], constraints))
        return self._rule_names_by_schema[key]

    def _compile_schema(self, schema: JsonObject) -> str:
        if not self._document.has_unsafe_number(schema):
            return self._compile_safe_schema(schema)
        if schema.keys() <= _TYPED_KEYWORDS and not isinstance(schema.get("items"), list):
            alternatives = [self._compile_type(schema, name) for name in _get_types(schema)]
        elif schema.keys() - {"type", "format", *BOUND_OPERATORS} in ({"const"}, {"enum"}):
            alternatives = _compile_literals(schema)
        elif branches := self._get_branches(schema):
            alternatives = [self._get_schema_rule(branch) for branch in branches]
        else:
            return self._compile_safe_schema(schema)
        if not any(alternatives):
            raise UnsupportedSchemaError(f"no value satisfies {json.dumps(schema)[:200]}")
        return " | ".join(filter(None, alternatives))

    def _compile_safe_schema(self, schema: JsonObject) -> str:
        return _format_json_directive(self._document.bundle_safe_schema(schema))

    def _get_branches(self, schema: JsonObject) -> list[JsonObject]:
        """Return schemas whose union equals `schema`, or [] if it cannot be split that way."""
        match [(keyword, value) for keyword, value in schema.items() if keyword != "type"]:
            case [("$ref", reference)]:
                branches = [self._document.resolve_reference(reference)]
            case [("anyOf", branches)] | [("allOf", [_] as branches)]:
                pass
            case [("oneOf", branches)] if _are_distinct_constants(branches):
                pass
            case _:
                return []
        if not all(isinstance(branch, dict) for branch in branches):
            return []
        if "type" not in schema:
            return list(branches)
        if any(branch.get("type", schema["type"]) != schema["type"] for branch in branches):
            return []
        return [{**branch, "type": schema["type"]} for branch in branches]

    def _compile_type(self, schema: JsonObject, type_name: str) -> str:
        match type_name:
            case "object":
                return self._compile_object(schema)
            case "array":
                return self._compile_array(schema)
            case "integer" | "number":
                return self._compile_number(schema, type_name)
        keywords = {key: value for key, value in schema.items() if key in _STRING_KEYWORDS}
        return self._get_schema_rule({**keywords, "type": type_name})

    def _compile_number(self, schema: JsonObject, type_name: str) -> str:
        alternatives = []
        lowest, highest = get_integer_range(schema, _MAX_RANGE_MAGNITUDE)
        if "multipleOf" not in schema and lowest <= highest:
            alternatives.append(f"/{build_integer_regex(lowest, highest)}/")
        if "multipleOf" in schema or (type_name == "number" and allows_safe_numbers(schema)):
            keywords = {key: value for key, value in schema.items() if key in _NUMBER_KEYWORDS}
            safe_body = self._compile_safe_schema({**keywords, "type": type_name})
            alternatives.append(self._add_rule(safe_body))
        return " | ".join(alternatives)

    def _compile_object(self, schema: JsonObject) -> str:
        required_names = schema.get("required", [])
        additional_schema = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}).items())
        for name in required_names:
            properties.setdefault(name, additional_schema)

        # Rules for the remaining members, built from last to first. `leading` applies at the start
        # of the object, and `trailing` after another member, where a comma is required.
        leading = trailing = '""'
        if additional_schema is not False:
            key_pattern = _KEY_REGEX
            if properties:
                key_pattern += f" & ~({' | '.join(map(_format_literal, properties))})"
            key = self._add_rule(key_pattern, is_terminal=True)
            member = f"{key} {_COLON} {self._get_schema_rule(additional_schema)}"
            trailing = self._add_rule(f"({_COMMA} {member})*")
            leading = self._add_rule(f"({member} {trailing})?")
        for name, subschema in reversed(properties.items()):
            is_required = name in required_names
            if subschema is False and not is_required:
                continue
            member = f"{_format_literal(name)} {_COLON} {self._get_schema_rule(subschema)}"
            leading = self._add_rule(f"{member} {trailing}{'' if is_required else f' | {leading}'}")
            trailing = self._add_rule(f"({_COMMA} {member}){'' if is_required else '?'} {trailing}")
        return f'"{{" {leading} "}}"'

    def _compile_array(self, schema: JsonObject) -> str:
        item_schema, prefix_schemas = schema.get("items", True), schema.get("prefixItems", [])
        min_items = int(schema.get("minItems", 0))
        max_items = int(min(schema.get("maxItems", _MAX_ITEMS), _MAX_ITEMS))
        if item_schema is False:
            max_items = min(max_items, len(prefix_schemas))
        if min_items > max_items:
            return ""
        prefix_schemas = (prefix_schemas or [item_schema])[:max_items]

        items = '""'
        if (max_repeats := max_items - len(prefix_schemas)) > 0:
            min_repeats = max(0, min_items - len(prefix_schemas))
            repeats = f"{{{min_repeats},{max_repeats if max_items < _MAX_ITEMS else ''}}}"
            items = f"({_COMMA} {self._get_schema_rule(item_schema)}){repeats}"
        for index, subschema in reversed(list(enumerate(prefix_schemas))):
            item = f"{_COMMA if index else ''} {self._get_schema_rule(subschema)}"
            items = self._add_rule(f"({item} {items}){'' if index < min_items else '?'}")
        return f'"[" {items} "]"'


def _check_length(num_characters: int) -> None:
    """Reject a length over `MAX_GRAMMAR_LENGTH`.

    A grammar can be longer than its schema, because each `%json` rule copies the `$defs` it uses.
    """
    if num_characters > MAX_GRAMMAR_LENGTH:
        raise UnsupportedSchemaError(
            f"its grammar is over the limit of {MAX_GRAMMAR_LENGTH} characters"
        )


def _compile_literals(schema: JsonObject) -> list[str]:
    """Return the values of `const` or `enum` that satisfy the schema's type and bounds."""
    allowed_types = {type_ for name in _get_types(schema) for type_ in _PYTHON_TYPES[name]}
    literals = []
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        bounds = iterate_bounds(schema) if is_number(value) else ()
        is_in_range = all(BOUND_OPERATORS[keyword](value, bound) for keyword, bound in bounds)
        if is_in_range and type(value) in allowed_types:
            literals += [_format_literal(value), _format_literal(value, (",", ":"))]
    return list(dict.fromkeys(literals))


def _are_distinct_constants(branches: Any) -> bool:
    constants = [branch.get("const") for branch in branches if isinstance(branch, dict)]
    return all(map(is_number, constants)) and len(set(constants)) == len(branches)


def _get_constraints(schema: Any) -> JsonObject:
    items = () if schema is True else schema.items()
    return {keyword: value for keyword, value in items if keyword in _CONSTRAINT_KEYWORDS}


def _get_types(schema: JsonObject) -> list[str]:
    types = schema.get("type", list(_PYTHON_TYPES))
    return types if isinstance(types, list) else [types]


def _format_literal(value: Any, separators: tuple[str, str] = (", ", ": ")) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=separators)
    return json.dumps(text, ensure_ascii=False)


def _format_json_directive(schema: JsonObject) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})
