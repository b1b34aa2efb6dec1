"""Schemas with integers that float64 cannot represent are enforced exactly."""

import json
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterpoint.errors import RequestError
from counterpoint.text.grammar import OutputConstraint, build_json_rule
from counterpoint.text.grammar_compiler import GrammarCompiler
from counterpoint.text.integer_regex import build_integer_regex
from counterpoint.text.tokenizer import Tokenizer
from tests.text.samples import create_llama_tokenizer

ID = 1234567890123456789
ROUNDED_ID = int(float(ID))
CONST_SCHEMA = {"const": ID}
INT64_SCHEMA = {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}
OBJECT_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "number"}, "id": CONST_SCHEMA, "é🎉": {"$ref": "#/$defs/text"}},
    "required": ["id"],
    "$defs": {"text": {"type": "string", "maxLength": 1}},
}
LINKED_LIST_SCHEMA = {
    "type": "object",
    "properties": {"id": CONST_SCHEMA, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "additionalProperties": False,
}


@cache
def create_compiler():
    tokenizer = Tokenizer(create_llama_tokenizer(add_prefix_space=False))
    return tokenizer, GrammarCompiler(tokenizer, [tokenizer.eos_id])


def is_accepted(constraint, text):
    tokenizer, compiler = create_compiler()
    matcher = compiler.compile(
        constraint.build_grammar(tokenizer.added_token_ids), "response_format"
    )
    for token_id in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_id]:
        if not matcher.compute_logit_bias()[token_id]:
            return False
        matcher.consume_token(token_id)
    return True


@pytest.mark.parametrize(
    ("schema", "valid_values", "invalid_values"),
    [
        (CONST_SCHEMA, [ID], [ROUNDED_ID]),
        ({"const": {"a": [-ID, 1]}}, [{"a": [-ID, 1]}], [{"a": [-ROUNDED_ID, 1]}]),
        ({"enum": [ID, 2**70 + 1, "a", None]}, [ID, 2**70 + 1, "a", None], [ROUNDED_ID, 2**70]),
        ({"enum": [1, ID, ID + 1, "a"], "type": "integer", "maximum": ID}, [1, ID], [ID + 1, "a"]),
        ({"oneOf": [CONST_SCHEMA, {"const": ID + 1}]}, [ID, ID + 1], [ROUNDED_ID]),
        (INT64_SCHEMA, [-(2**63), 0, ID, 2**63 - 1], [-(2**63) - 1, 2**63, 1.5]),
        (INT64_SCHEMA | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
        (
            INT64_SCHEMA | {"minimum": ID, "maximum": ID + 1},
            [ID, ID + 1],
            [ID - 1, ID + 2, ROUNDED_ID],
        ),
        ({"type": "integer", "exclusiveMaximum": 10**18}, [-5, 10**18 - 1], [10**18]),
        ({"type": ["integer", "null"], "exclusiveMinimum": ID}, [ID + 1, None], [ID, "a"]),
        ({"type": "number", "minimum": 0.5, "maximum": 1e308}, [0.5, 12.25, ID], [0, 0.25]),
        (INT64_SCHEMA | {"multipleOf": 5}, [-5, 10], [11]),
        ({"allOf": [INT64_SCHEMA, {"minimum": 3}]}, [3], [2, 2**63]),
        (
            OBJECT_SCHEMA,
            [{"id": ID}, {"a": 1.5, "id": ID, "é🎉": "x"}, {"id": ID, "idx": [1], "b": 2}],
            [{}, {"a": 1}, {"id": ROUNDED_ID}, {"id": ID, "é🎉": "xx"}, {"id": ID, "a": "x"}],
        ),
        (
            LINKED_LIST_SCHEMA,
            [{}, {"next": {"id": ID, "next": None}}],
            [{"next": {"id": 1}}, {"b": 1}],
        ),
        (
            {"type": "object", "additionalProperties": INT64_SCHEMA},
            [{}, {"a": ID, "b": 1}],
            [{"a": ""}],
        ),
        ({"type": "array", "items": INT64_SCHEMA}, [[], [ID], [1, 12, ID]], [[2**63]]),
        (
            {"items": CONST_SCHEMA, "minItems": 2, "maxItems": 3},
            [[ID] * 2, [ID] * 3],
            [[ID], [ID] * 4],
        ),
        (
            {"prefixItems": [True, CONST_SCHEMA], "items": False},
            [[1], [1, ID]],
            [[1, 1], [1, ID, 1]],
        ),
    ],
)
def test_a_schema_accepts_exactly_its_values(schema, valid_values, invalid_values):
    constraint = OutputConstraint(build_json_rule(schema))
    accepted_values = [
        value
        for value in valid_values + invalid_values
        if is_accepted(constraint, json.dumps(value, ensure_ascii=False))
    ]
    assert accepted_values == valid_values


def test_tool_arguments_keep_large_integers():
    ref_schema = {
        "$ref": "#/$defs/arguments",
        "$defs": {"arguments": {"properties": {"id": INT64_SCHEMA}}},
    }
    constraint = OutputConstraint(
        build_json_rule(CONST_SCHEMA), {"f": OBJECT_SCHEMA, "g": ref_schema}
    )

    def is_call_accepted(name, value):
        call = json.dumps({"name": name, "arguments": {"id": value}})
        return is_accepted(constraint, f"<tool_call>\n{call}\n</tool_call>")

    assert (is_call_accepted("f", ID), is_call_accepted("f", ROUNDED_ID)) == (True, False)
    assert (is_call_accepted("g", 2**63 - 1), is_call_accepted("g", 2**63)) == (True, False)


@pytest.mark.parametrize(
    ("schema", "expected_cause"),
    [
        ({"patternProperties": {"^a": CONST_SCHEMA}}, "an integer beyond"),
        (INT64_SCHEMA | {"minimum": ID, "maximum": ID - 1}, "no value satisfies"),
        ({"type": "integer", "multipleOf": 10**9}, "multipleOf"),
        ({"enum": [ID] * 10_000}, "100000 characters"),
        ({"items": INT64_SCHEMA, "uniqueItems": True}, "uniqueItems"),
        ({"items": INT64_SCHEMA, "properties": 1}, "wrong type"),
        ({"items": INT64_SCHEMA, "minItems": "a"}, "wrong type"),
    ],
)
def test_a_schema_that_cannot_be_enforced_exactly_is_rejected(schema, expected_cause):
    with pytest.raises(RequestError, match=expected_cause) as caught:
        is_accepted(OutputConstraint(build_json_rule(schema)), "")
    assert caught.value.param == "response_format"


@given(st.integers(), st.integers(), st.integers())
def test_an_integer_regex_matches_exactly_its_range(first_bound, second_bound, random_value):
    lowest, highest = sorted([first_bound, second_bound])
    regex = re.compile(build_integer_regex(lowest, highest))
    for value in lowest - 1, lowest, (lowest + highest) // 2, highest, highest + 1, random_value:
        assert bool(regex.fullmatch(str(value))) == (lowest <= value <= highest)
    assert not regex.fullmatch(f"0{highest}")
