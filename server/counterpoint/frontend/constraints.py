"""Derives a request's output constraint from `regex`, `response_format` and its tools."""

from counterpoint.errors import RequestError
from counterpoint.params.chat import ChatParams
from counterpoint.params.sampling import GenerationParams
from counterpoint.text.grammar import (
    OutputConstraint,
    ReasoningMode,
    build_json_rule,
    build_regex_rule,
)


def build_completion_constraint(params: GenerationParams) -> OutputConstraint:
    return OutputConstraint(_build_answer_rule(params))


def build_chat_constraint(
    chat_params: ChatParams,
    params: GenerationParams,
    reasoning_mode: ReasoningMode,
    *,
    has_response_template: bool,
) -> OutputConstraint:
    """Return the constraint on the assistant's answer and tool calls.

    With `has_response_template`, a `strict` function alone does not constrain tool calls, so that
    the model keeps its own tool call syntax.
    """
    answer_rule = _build_answer_rule(params)
    tool_choice = chat_params.tool_choice
    single_tool_call = not chat_params.parallel_tool_calls
    functions = [] if tool_choice == "none" else [tool.function for tool in chat_params.tools]
    if not isinstance(tool_choice, str):
        single_tool_call = True
        functions = [item for item in functions if item.name == tool_choice.function.name]

    if tool_choice not in ("none", "auto"):
        return OutputConstraint(
            tool_schemas={function.name: function.arguments_schema for function in functions},
            require_tool_call=True,
            single_tool_call=single_tool_call,
            reasoning_mode=reasoning_mode,
        )
    tool_schemas = {}
    has_strict_function = any(function.strict for function in functions)
    if answer_rule or (has_strict_function and not has_response_template):
        for function in functions:
            tool_schemas[function.name] = function.arguments_schema if function.strict else {}
    return OutputConstraint(
        answer_rule, tool_schemas, single_tool_call=single_tool_call, reasoning_mode=reasoning_mode
    )


def _build_answer_rule(params: GenerationParams) -> str | None:
    """Return the grammar rule for the answer's text, or None if it is unconstrained."""
    schema = params.response_format.required_schema if params.response_format else None
    if params.regex is None:
        return None if schema is None else build_json_rule(schema)
    if schema is not None:
        raise RequestError("regex cannot go with a response_format; choose one.", "regex")
    return build_regex_rule(params.regex)
