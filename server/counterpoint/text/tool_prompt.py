"""Adds tool support, in the `<tool_call>` format, to chat templates that have none."""

import json
from collections.abc import Sequence

from counterpoint.text.json_values import JsonObject

TOOL_CALL_START, TOOL_CALL_END = "<tool_call>", "</tool_call>"

_TOOL_PROMPT = """\
You can call these functions:

<tools>
{functions}
</tools>

When one would help, call it like this, and its result will come back to you:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""

# The delimiters that `inject_tool_prompt` writes.
TOOL_DELIMITERS = frozenset(
    {TOOL_CALL_START, TOOL_CALL_END, "<tools>", "</tools>", "<tool_response>", "</tool_response>"}
)


def inject_tool_prompt(
    messages: Sequence[JsonObject], tools: Sequence[JsonObject], prompt_role: str
) -> list[JsonObject]:
    """Convert tool calls and results to text, and list `tools` in a first `prompt_role` message."""
    converted: list[JsonObject] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            # Merge consecutive results, because many templates require alternating roles.
            previous_results = converted.pop()["content"] if previous_role == "tool" else ""
            result = f"<tool_response>\n{content}\n</tool_response>"
            content = _join_non_empty("\n", previous_results, result)
            converted.append({"role": "user", "content": content})
        else:
            tool_calls = map(_format_tool_call, message.get("tool_calls", ()))
            content = _join_non_empty("\n", content, *tool_calls)
            fields = {key: value for key, value in message.items() if key != "tool_calls"}
            converted.append(fields | {"content": content})
        previous_role = role
    if tools:
        tool_prompt = _TOOL_PROMPT.format(functions="\n".join(map(_format_function, tools)))
        first_content = converted.pop(0)["content"] if converted[0]["role"] == prompt_role else ""
        content = _join_non_empty("\n\n", tool_prompt, first_content)
        converted.insert(0, {"role": prompt_role, "content": content})
    return converted


def _format_tool_call(call: JsonObject) -> str:
    return f"{TOOL_CALL_START}\n{_format_function(call)}\n{TOOL_CALL_END}"


def _format_function(tool_or_call: JsonObject) -> str:
    return json.dumps(tool_or_call["function"], ensure_ascii=False)


def _join_non_empty(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
