"""Builds structured output grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llguidance import regex_to_lark

from counterpoint.errors import RequestError
from counterpoint.text.json_grammar import compile_json_schema
from counterpoint.text.json_schema import UnsupportedSchemaError
from counterpoint.text.json_values import JsonObject
from counterpoint.text.tool_prompt import TOOL_CALL_END, TOOL_CALL_START

THINK_START, THINK_END = "<think>", "</think>"

# Whether the output has no reasoning block, may start with one, or continues one that the prompt
# opened with `THINK_START`.
ReasoningMode = Literal["disabled", "optional", "started"]

_VERBOSE_FLAG = re.compile(r"(?<!\\)\(\?[imsRUu]*x")


def build_json_rule(
    schema: JsonObject, rule_prefix: str = "answer", param: str = "response_format"
) -> str:
    try:
        return compile_json_schema(schema, rule_prefix)
    except UnsupportedSchemaError as error:
        raise RequestError(f"{param} cannot be enforced: {error}.", param) from error


def build_regex_rule(pattern: str) -> str:
    # `regex_to_lark` would silently change the meaning of the pattern in these two cases.
    if _VERBOSE_FLAG.search(pattern) and "\n" in pattern:
        raise RequestError("regex cannot contain a newline with the x flag; use one line.", "regex")
    num_trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if num_trailing_backslashes % 2:
        raise RequestError("regex ends in an unescaped backslash.", "regex")
    return f"/{regex_to_lark(pattern, 'd')}/"  # "d" restricts \d to ASCII digits


def _build_arguments_rule(function_name: str, schema: JsonObject, rule_prefix: str) -> str:
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(
            f'The parameters of {function_name} should have the type "object".', "tools"
        )
    return build_json_rule({**schema, "type": "object"}, rule_prefix, "tools")


@dataclass(frozen=True)
class OutputConstraint:
    """The output format: reasoning, if `reasoning_mode` allows it, then an answer or tool calls."""

    answer_rule: str | None = None  # the body of a Lark rule; None allows any text
    tool_schemas: Mapping[str, JsonObject] = field(default_factory=dict)  # by function name
    require_tool_call: bool = False
    single_tool_call: bool = False
    reasoning_mode: ReasoningMode = "disabled"

    def build_grammar(self, added_token_ids: Mapping[str, int]) -> str:
        """Return the Lark grammar. It refers to a tag in `added_token_ids` by its token id."""

        def format_tag(tag: str) -> str:
            return f"<[{added_token_ids[tag]}]>" if tag in added_token_ids else json.dumps(tag)

        def build_text_rule(rule_name: str, end_tag: str) -> str:
            """Match any text up to and including the first `end_tag`."""
            modifier = "" if end_tag in added_token_ids else "[lazy]"
            return f"{rule_name}{modifier}: TEXT {format_tag(end_tag)}"

        rules = [r"TEXT: /(.|\n)*/", r"SEP: /\n{1,2}/"]
        reasoning = {
            "disabled": "",
            "optional": f"({format_tag(THINK_START)} reasoning SEP?)?",
            "started": "reasoning SEP?",
        }[self.reasoning_mode]
        if reasoning:
            rules.append(build_text_rule("reasoning", THINK_END))
        if self.answer_rule:
            rules.append(f"answer: {self.answer_rule}")

        call_rule_names = []
        for index, (function_name, schema) in enumerate(self.tool_schemas.items()):
            call_name, arguments_name = f"call_{index}", f"arguments_{index}"
            call_prefix = json.dumps(f'\n{{"name": {json.dumps(function_name)}, "arguments": ')
            call_suffix = f'"}}\\n" {format_tag(TOOL_CALL_END)}'
            arguments_rule = _build_arguments_rule(function_name, schema, arguments_name)
            rules.append(f"{call_name}: {call_prefix} {arguments_name} {call_suffix}")
            rules.append(f"{arguments_name}: {arguments_rule}")
            call_rule_names.append(call_name)
        any_call = f"({' | '.join(call_rule_names)})"
        tool_calls = f"{format_tag(TOOL_CALL_START)} {any_call}"
        if not self.single_tool_call:
            tool_calls += f' ("\\n" {tool_calls})*'

        if self.require_tool_call:
            body = tool_calls
        elif self.answer_rule:
            body = f"(answer | {tool_calls})" if self.tool_schemas else "answer"
        else:
            rules.append(build_text_rule("content", TOOL_CALL_START))
            text_and_call = f"content {any_call}"
            if self.single_tool_call:
                body = f"({text_and_call} | TEXT)"
            else:
                body = f"({text_and_call})* TEXT"
        return "\n".join([f"start: {reasoning} {body}", *rules])
